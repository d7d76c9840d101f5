"""Translates GBNF, the EBNF of llama.cpp and xgrammar, to Lark.

llguidance's own converter refuses much that vLLM's users send, such as a line that starts with
`|`, and always leaves the root to the parser.
"""

import contextlib
import graphlib
import re

from tokenmill_frontend.constraints.lark import quote

_RULE_HEAD = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""
    (?P<blank>\s+|\#.*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\] | (?P<any>\.)
    | (?P<operator>[()|*+?]|\{[\d, ]+\}) | (?P<stray>.)
    """,
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}


def is_gbnf(grammar: str) -> bool:
    return _RULE_HEAD.search(grammar) is not None


def to_lark(grammar: str) -> str:
    """Return the grammar as Lark, or raise a `ValueError` that says what is wrong with it."""
    rules = _read_rules(grammar)
    uses = {name: {t["name"] for t in body if t["name"]} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    # A terminal is matched as a regex: fast, and exact inside itself, whereas between terminals
    # the lexer is greedy. So every rule without recursion, even the root, becomes a terminal.
    regular = _without_recursion(uses)
    names = {name: f"{'R' if name in regular else 'r'}{n}" for n, name in enumerate(rules)}
    lines = [
        f"{names[name]}: {' '.join(_translate(token, names) for token in body)}"
        for name, body in rules.items()
    ]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(grammar: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    body = None
    for token in _TOKEN.finditer(grammar):
        if token["head"] in rules:
            raise ValueError(f"the rule {token['head']!r} is defined twice")
        if token["head"]:
            body = rules[token["head"]] = []
        elif not token["blank"]:
            if token["stray"] or body is None:
                line = grammar.count("\n", 0, token.start()) + 1
                raise ValueError(f"unexpected {token.group()[:20]!r} on line {line}")
            body.append(token)
    return rules


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):  # It still yields all that no cycle blocks.
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _translate(token: re.Match[str], names: dict[str, str]) -> str:
    match token.lastgroup:
        case "name":
            return names[token["name"]]
        case "string":
            return quote("".join(map(_unescape, _CHARACTER.findall(token["string"]))))
        case "set":
            members = _CHARACTER.findall(token["set"])
            spelled = (m if m in ("^", "-") else rf"\x{{{ord(_unescape(m)):x}}}" for m in members)
            return f"/[{''.join(spelled)}]/"
        case "any":
            return "/(?s:.)/"
    return token.group()


def _unescape(character: str) -> str:
    if len(character) > 2:
        code = int(character[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"{character} is not a character")
        return chr(code)
    if len(character) == 2 and character[1].isalnum():
        if character[1] not in _ESCAPES:
            raise ValueError(f"{character} is not an escape")
        return _ESCAPES[character[1]]
    return character[-1]
