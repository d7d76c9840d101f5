"""Writes terminals for the numbers in a range.

Readers round a number with a fraction to a double, so bounds are first moved inward to doubles.
Otherwise `0.99999999999999999` would pass for less than 1.
"""

import math
import sys
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from tokenmill_frontend.constraints.json_schema.shapes import Bound, Number, exact
from tokenmill_frontend.constraints.json_schema.terminals import Terminals

ANY_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?([0-9][0-9]?|[0-2][0-9][0-9]))?"
SHORT_NUMBER = r"-?([0-9]+|[0-9]{1,9}\.[0-9]{1,6})"
"""Numbers that differ from one another as doubles too."""

_FRACTION = r"(\.[0-9]+)?"
_MAX_ENDINGS = 200
_DIGITS = 20
"""The significant digits that are kept of a bound: enough for a 64-bit integer."""
_MAX_EXPONENT = 308
_LARGEST = exact(sys.float_info.max)
# A model that wants to write 0 where it may not would otherwise write 323 zeros.
_NEAREST_TO_ZERO = Fraction(1, 10**12)

Range = tuple[Fraction, Fraction | None]
"""A range of magnitudes, with both ends included."""


def terminal(terminals: Terminals, shape: Number) -> str | None:
    """Return the terminal for a shape that `is_regular`, or None if it is plainly empty."""
    if shape == Number():
        return terminals.regex(ANY_NUMBER)
    names = [name for low, high in _gaps(shape) for name in _signed(terminals, shape, low, high)]
    if not names:
        return None
    parts = [terminals.either(names)]
    if shape.step and shape.step != 1:
        parts.append(terminals.regex(f"-?({_multiples(shape.step)})"))
    if shape.not_steps:
        parts += [terminals.regex(SHORT_NUMBER), terminals.regex(r"-?[0-9]+\.0*[1-9][0-9]*")]
    return terminals.both(*parts)


def is_regular(shape: Number) -> bool:
    """Whether a short regex can tell a multiple by its last digits."""
    return shape.not_steps in ((), (1,)) and (not shape.step or bool(_multiples(shape.step)))


def steps_within(shape: Number, step: Fraction) -> tuple[int | None, int | None]:
    """Return the first and last whole number of steps that is within a shape's bounds."""

    def first(bound: Bound) -> int:
        steps = bound.value / step
        return math.floor(steps) + 1 if bound.exclusive else math.ceil(steps)

    return shape.low and first(shape.low), shape.high and -first(shape.high.mirrored())


def _gaps(shape: Number) -> Iterator[tuple[Bound | None, Bound | None]]:
    """Cut the range at each excluded value."""
    low = shape.low
    for value in sorted(map(exact, shape.excluded)):
        if Number(low=low, high=shape.high).admits(value):
            yield low, Bound(value, exclusive=True)
            low = Bound(value, exclusive=True)
    yield low, shape.high


def _signed(
    terminals: Terminals, shape: Number, low: Bound | None, high: Bound | None
) -> Iterator[str]:
    whole = shape.step is not None and shape.step.denominator == 1
    sides = ("", low, high), ("-", high and high.mirrored(), low and low.mirrored())
    for sign, near, far in sides:
        near = max(near or Bound(Fraction(0)), Bound(Fraction(0), exclusive=sign == "-"))
        if whole:
            first, last = steps_within(Number(low=near, high=far), Fraction(1))
            span = Fraction(first or 0), None if last is None else Fraction(last)
            names = _plain(terminals, span, fraction=False)
        else:
            names = _real(terminals, near, far, exponents=not shape.step)
        for name in names:
            yield terminals.combine(f"{terminals.texts([sign])} {name}") if sign else name


def _real(terminals: Terminals, near: Bound, far: Bound | None, exponents: bool) -> list[str]:
    if near.value > _LARGEST or (far and far.value < 0):
        return []
    least = _double_within(near)
    most = None if far is None else -_double_within(far.mirrored())
    low, high = exact(least), None if most is None else exact(most)
    if math.isinf(least) or (high is not None and low > high):
        return []
    names: list[str] = []
    # In a range such as 0 to 1, a model that began `5` would be forced on to `5e-1`.
    ordinary = low <= 1 and (high is None or high >= 10)
    if exponents and (ordinary or low > 10**20 or (high is not None and high < 1e-6)):
        names += _scientific(terminals, low, high)
    elif exponents and low < 1 and high is not None:
        # A model that may begin `1` must be able to go on, or `1e-5` would come out as 1.
        for digits in _plain(terminals, (Fraction(1), high), fraction=True):
            begun = terminals.combine(f"{digits} {terminals.regex('[eE][-+0-9]+')}")
            names += [terminals.both(name, begun) for name in _scientific(terminals, low, high)]
    if near.value == 0 and near.exclusive:
        low = max(low, _NEAREST_TO_ZERO * min(1, high or 1))
    # Digits with no point are read exactly, and then compared with the double itself.
    if least > 2**53:
        low = max(low, Fraction(least))
    if most is not None and most > 2**53:
        high = min(exact(most), Fraction(most))
    return names + _plain(terminals, (low, high), fraction=True)


def _double_within(low: Bound) -> float:
    """Return the least double that meets a lower bound."""
    double = float(max(low.value, -_LARGEST))
    value = Fraction(double) if abs(double) > 2**53 else exact(double)
    if (value, False) < low:
        return min(math.nextafter(double, math.inf), sys.float_info.max)
    return double


def _scientific(terminals: Terminals, low: Fraction, high: Fraction | None) -> Iterator[str]:
    low, high = max(low, Fraction(1, 10**307)), _LARGEST if high is None else high
    if low > high:
        return
    first, last = (_decimal(end, ROUND_FLOOR).adjusted() for end in (low, high))
    one_digit = terminals.regex(f"[1-9]{_FRACTION}")
    for power in dict.fromkeys((first, last)):
        scale = Fraction(10) ** power
        for name in _plain(terminals, (low / scale, high / scale), fraction=True):
            exponent = terminals.regex(f"[eE]{'-' if power < 0 else '[+]?'}0?{abs(power)}")
            yield terminals.combine(f"{terminals.both(name, one_digit)} {exponent}")
    for sign, least, most in (("[+]?", first + 1, last - 1), ("-", max(1, 1 - last), -first - 1)):
        for name in _plain(terminals, (Fraction(max(0, least)), Fraction(most)), fraction=False):
            yield terminals.combine(f"{one_digit} {terminals.regex(f'[eE]{sign}0?')} {name}")


def _plain(terminals: Terminals, span: Range, fraction: bool) -> list[str]:
    low = _decimal(span[0], ROUND_CEILING)
    if span[1] is None:
        return [terminals.regex(_at_least(low, fraction))]
    high = _decimal(span[1], ROUND_FLOOR)
    if low > high:
        return []
    name = terminals.regex(_at_most(high, fraction))
    return [terminals.both(terminals.regex(_at_least(low, fraction)), name) if low else name]


def _decimal(value: Fraction, rounding: str) -> Decimal:
    return Context(_DIGITS, rounding).divide(value.numerator, value.denominator)


def _at_least(bound: Decimal, fraction: bool) -> str:
    whole, digits = _split(bound)
    if not digits:
        return f"({_whole_at_least(whole)}){_FRACTION * fraction}"
    zeros = len(digits) - len(digits.lstrip("0"))
    tails = [f"0{{0,{zeros - 1}}}[1-9]"] if zeros else []
    tails += [f"{head}[{digit + 1}-9]" for head, digit in _heads(digits, zeros) if digit < 9]
    tails.append(digits)
    # A model that was kept from the bound itself tends to go on with zeros for ever.
    tail = f"({'|'.join(tails)})[0-9]{{0,{_DIGITS}}}"
    return rf"({_whole_at_least(whole + 1)}){_FRACTION}|{whole}\.{tail}"


def _at_most(bound: Decimal, fraction: bool) -> str:
    whole, digits = _split(bound)
    below = f"({_whole_at_most(whole - 1)}){_FRACTION * fraction}|" if whole else ""
    if not fraction:
        return f"{below}{whole}"
    zeros = len(digits) - len(digits.lstrip("0"))
    tails = ["0+", f"{digits}0*"] if digits else ["0+"]
    for head, digit in _heads(digits, zeros):
        tails += [f"{head}[0-{digit - 1}][0-9]*"] if digit else []
        tails += [head] if head else []
    return rf"{below}{whole}(\.({'|'.join(tails)}))?"


def _whole_at_least(bound: int) -> str:
    digits = str(bound)
    kept = digits.rstrip("0") or "0"
    options = [f"[1-9][0-9]{{{len(digits)},}}", f"{kept}[0-9]{{{len(digits) - len(kept)}}}"]
    for head, digit in _heads(kept):
        if digit < 9:
            options.append(f"{head}[{digit + 1}-9][0-9]{{{len(digits) - len(head) - 1}}}")
    return "|".join(options)


def _whole_at_most(bound: int) -> str:
    digits = str(bound)
    kept = digits[0] + digits[1:].rstrip("9")
    options = ["0", f"{kept}[0-9]{{{len(digits) - len(kept)}}}"]
    if len(digits) > 1:
        options.append(f"[1-9][0-9]{{0,{len(digits) - 2}}}")
    for head, digit in _heads(kept):
        if digit > (lowest := 0 if head else 1):
            options.append(f"{head}[{lowest}-{digit - 1}][0-9]{{{len(digits) - len(head) - 1}}}")
    return "|".join(options)


def _heads(digits: str, start: int = 0) -> Iterator[tuple[str, int]]:
    return ((digits[:index], int(digits[index])) for index in range(start, len(digits)))


def _split(bound: Decimal) -> tuple[int, str]:
    whole, _, digits = f"{bound:f}".partition(".")
    return int(whole), digits.rstrip("0")


@lru_cache(256)
def _multiples(step: Fraction) -> str:
    """Return a regex for the multiples of a step, or nothing if it would be long."""
    for places in range(1, _MAX_EXPONENT):
        unit = 10**places
        if step.denominator == 1 and unit % step == 0:
            if unit // step > _MAX_ENDINGS:
                break
            multiples = range(0, unit, int(step))
            endings = "|".join(f"{multiple:0{places}}" for multiple in multiples)
            return f"{'|'.join(map(str, multiples))}|[0-9]+({endings})"
        if step == Fraction(1, unit):
            return rf"[0-9]+(\.[0-9]{{1,{places}}})?"
        if step.numerator == 1 < step.denominator <= _MAX_ENDINGS and unit % step.denominator == 0:
            multiples = range(0, unit, unit // step.denominator)
            endings = "|".join(f"{m:0{places}}".rstrip("0") or "0" for m in multiples)
            return rf"[0-9]+(\.({endings})0{{0,{places}}})?"
    return ""
