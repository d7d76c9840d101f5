"""Ways to sort all strings, or all numbers, into buckets by a few of their characters."""

import string
from functools import cache

from tokenmill_frontend.constraints.json_schema.numbers import SHORT_NUMBER
from tokenmill_frontend.constraints.json_schema.pattern_syntax import escape
from tokenmill_frontend.constraints.json_schema.patterns import CHARACTER
from tokenmill_frontend.constraints.json_schema.terminals import Terminals

COUNT = 58
"""This leaves bits for `null`, `true`, `false` and the items that lack the value compared."""
WAYS = {"string": 2, "number": 3}

# The lexer follows all ways at once, and has a state for each combination of their buckets.
_ENDINGS = 14
_LENGTHS = 4
_CYRILLIC, _CJK = range(0x430, 0x450), range(0x4E00, 0xA000)
_FRACTION = r"(\.[0-9]+)?"


def of(terminals: Terminals, kind: str, way: int) -> list[str]:
    """Return a terminal for each bucket. Equal values share one, however they are spelled."""
    way %= WAYS[kind]
    if kind == "string":
        return [terminals.regex(f'"{regex}"') for regex in _strings(way)]
    short = terminals.regex(SHORT_NUMBER)
    return [terminals.both(short, terminals.regex(regex)) for regex in _numbers(way)]


@cache
def _strings(way: int) -> list[str]:
    """Sort by the first character, or by the last together with the length."""
    if way == 0:
        regexes = [f"{first}{CHARACTER}*" for first in _characters(COUNT)]
    else:
        heads = [f"{CHARACTER}{{{n}}}({CHARACTER}{{{_LENGTHS}}})*" for n in range(_LENGTHS)]
        regexes = [head + last for head in heads for last in _characters(_ENDINGS)]
    return [*regexes[:-1], f"({regexes[-1]})?"]


def _characters(count: int) -> list[str]:
    """Divide all characters into `count` classes."""
    classes = [""] * (count - 1)
    letters = string.digits + string.ascii_letters + "".join(map(chr, _CYRILLIC))
    for index, letter in enumerate(letters):
        classes[index % len(classes)] += escape(ord(letter))
    size = -(-len(_CJK) // len(classes))
    for index in range(len(classes)):
        part = _CJK[index * size : (index + 1) * size]
        classes[index] += f"{escape(part[0])}-{escape(part[-1])}"
    spread = "".join(f"{escape(part[0])}-{escape(part[-1])}" for part in (_CYRILLIC, _CJK))
    other = CHARACTER.replace("[^", f"[^0-9a-zA-Z{spread}", 1)
    return [f"[{members}]" for members in classes] + [other]


@cache
def _numbers(way: int) -> list[str]:
    """Sort by the two digits before the point, by the first two, or by the two after the point."""
    found: list[list[str]] = [[] for _ in range(COUNT)]
    for pair in range(100):
        # Under 100 the first two ways see the same digits, so they must not fold them alike.
        bucket = (pair + way * (pair // COUNT)) % COUNT
        options = found[bucket]
        if way == 0:
            options.append(f"-?([0-9]*{pair:02}|{pair}){_FRACTION}")
        elif way == 1:
            digits = f"{pair}{'[0-9]*' * (pair > 9)}{_FRACTION}"
            options.append(digits)
            found[-bucket].append(f"-{digits}")
        else:
            options.append(rf"-?[0-9]+\.{pair:02}[0-9]*")
            if pair % 10 == 0:
                options.append(rf"-?[0-9]+(\.{pair // 10}){'' if pair else '?'}")
    return ["|".join(options) for options in found]
