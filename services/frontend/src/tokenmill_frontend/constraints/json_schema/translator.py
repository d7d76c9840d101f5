"""The entry point of the translation: schemas in, Lark rules out."""

import json
from fractions import Fraction

from tokenmill_frontend.constraints.json_schema import arrays, numbers, objects, unique_items
from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.reader import Reader
from tokenmill_frontend.constraints.json_schema.rules import Rules, Symbols
from tokenmill_frontend.constraints.json_schema.scalars import MAX_LISTED_NUMBERS, Scalars, how_many
from tokenmill_frontend.constraints.json_schema.shapes import Array, Number, Object, Shape
from tokenmill_frontend.constraints.json_schema.terminals import Terminals
from tokenmill_frontend.constraints.json_schema.writer import Writer


class Translator:
    """Writes schemas as rules of one grammar, where they share what they have in common.

    Raises `SchemaError`. A hostile schema can take any time, so the caller sets a limit.
    """

    def __init__(self) -> None:
        terminals = Terminals()
        self._rules, self._scalars = Rules(terminals), Scalars(terminals)
        self._starts: list[str] = []

    def add(self, schema: object, compact: bool, closed: bool) -> str:
        """Translate a schema, and return the name of its rule."""
        self._rules.compact = compact
        writer = _ShapeWriter(self._rules, self._scalars)
        self._starts.append(writer.rule(Reader(schema, self._scalars, closed).read(schema)))
        writer.finish()
        return self._starts[-1]

    def definitions(self) -> str:
        """Return the Lark that defines the rules of all the schemas so far."""
        if (lines := self._rules.to_lark(self._starts)) is None:
            raise SchemaError(
                "no value was found that satisfies it; check for demands that conflict"
            )
        return lines


class _ShapeWriter(Writer):
    """Passes each shape to the module that writes its type."""

    def write(self, shape: Shape) -> list[Symbols]:
        if isinstance(shape, Object):
            return objects.write(self, shape)
        if isinstance(shape, Array):
            unique = shape.unique and shape.most not in (0, 1)
            return unique_items.write(self, shape) if unique else arrays.write(self, shape)
        if isinstance(shape, Number) and (symbol := _multiples(shape)):
            return [(symbol,)]
        name = self.scalars.terminal(shape)
        return [(name,)] if name else []


def _multiples(shape: Number) -> str | None:
    """Leave the multiples of a step such as 7 to llguidance, which alone can track a remainder."""
    step = shape.step
    if not step or shape.values or shape.excluded or shape.not_steps or numbers.is_regular(shape):
        return None
    # Clamp the bounds to the range in which llguidance's doubles are exact.
    reach = int(Fraction(10**15, 10 ** len(str(step.denominator - 1))) / step)
    first, last = numbers.steps_within(shape, step)
    first = -reach if first is None else max(first, -reach)
    last = reach if last is None else min(last, reach)
    if how_many(shape) <= MAX_LISTED_NUMBERS or first >= last or step.numerator >= 2**24:
        return None
    convert = int if step.denominator == 1 else float
    schema = {
        "type": "integer" if step.denominator == 1 else "number",
        "multipleOf": convert(step),
        "minimum": convert(first * step),
        "maximum": convert(last * step),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"
