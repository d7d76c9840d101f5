"""Writes the grammar of a schema."""

import json
from fractions import Fraction

from tokenmill_frontend.constraints.json_schema import arrays, numbers, objects
from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.formula import Formula
from tokenmill_frontend.constraints.json_schema.reader import Reader
from tokenmill_frontend.constraints.json_schema.rules import Rules, Symbols
from tokenmill_frontend.constraints.json_schema.scalars import MAX_LISTED_NUMBERS, Scalars, how_many
from tokenmill_frontend.constraints.json_schema.shapes import Array, Number, Object, Shape
from tokenmill_frontend.constraints.json_schema.solver import Solver
from tokenmill_frontend.constraints.json_schema.terminals import Terminals

MAX_DEPTH = 1500
"""Of values inside one another, before one repeats. llguidance recurses through them."""


class Translator:
    """Writes schemas as rules of one grammar, where they share what they have in common.

    Raises `SchemaError`. A hostile schema can take any time, so the caller sets a limit.
    """

    def __init__(self) -> None:
        terminals = Terminals()
        self._rules, self._scalars = Rules(terminals), Scalars(terminals)
        self._starts: list[str] = []

    def add(self, schema: object, compact: bool, closed: bool) -> str:
        """Name the schema's rule."""
        self._rules.compact = compact
        writer = Writer(self._rules, self._scalars)
        self._starts.append(writer.rule(Reader(schema, self._scalars, closed).read(schema)))
        writer.finish()
        return self._starts[-1]

    def definitions(self) -> str:
        if (lines := self._rules.to_lark(self._starts)) is None:
            raise SchemaError(
                "no value was found that satisfies it; check for demands that conflict"
            )
        return lines


class Writer:
    """Gives each formula of one schema a rule."""

    def __init__(self, rules: Rules, scalars: Scalars) -> None:
        self.rules = rules
        self.scalars = scalars
        self.solver = Solver(scalars)
        self._names: dict[Formula, str] = {}
        self._pending: list[tuple[Formula, int]] = []
        self._depth = 0

    def rule(self, formula: Formula) -> str:
        if formula not in self._names:
            self._names[formula] = self.rules.reserve()
            self._pending.append((formula, self._depth + 1))
        return self._names[formula]

    def finish(self) -> None:
        while self._pending:
            formula, self._depth = self._pending.pop()
            if self._depth > MAX_DEPTH:
                raise SchemaError(
                    f"its references lead more than {MAX_DEPTH} levels deep; flatten it"
                )
            written = [s for shape in self.solver.shapes(formula) for s in self.write(shape)]
            # As one terminal, scalars cost the parser one alternative.
            scalars = [
                symbols[0] for symbols in written if len(symbols) == 1 and symbols[0][0] == "T"
            ]
            others = [symbols for symbols in written if len(symbols) > 1 or symbols[0][0] != "T"]
            if scalars:
                others.append((self.rules.terminals.either(scalars),))
            self.rules.define(self._names[formula], others)

    def write(self, shape: Shape) -> list[Symbols]:
        if isinstance(shape, Object):
            return objects.write(self, shape)
        if isinstance(shape, Array):
            return arrays.write(self, shape)
        if isinstance(shape, Number) and (symbol := _multiples(shape)):
            return [(symbol,)]
        name = self.scalars.terminal(shape)
        return [(name,)] if name else []


def _multiples(shape: Number) -> str | None:
    """Leave the multiples of a step such as 7 to llguidance, which alone can track a remainder."""
    step = shape.step
    if not step or shape.values or shape.excluded or shape.not_steps or numbers.is_regular(shape):
        return None
    # Far bounds are pulled in, to where llguidance's doubles are exact.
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
