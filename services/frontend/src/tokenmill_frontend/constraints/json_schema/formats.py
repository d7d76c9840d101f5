"""The values of `format` that are enforced. Others are annotations, as the specification says."""

from tokenmill_frontend.constraints.json_schema.formula import ANYTHING, Disputed, Formula
from tokenmill_frontend.constraints.json_schema.scalars import Scalars
from tokenmill_frontend.constraints.json_schema.shapes import Pattern, String, if_of_its_type

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
# No leap second: it is real on few days, and most parsers refuse it on all.
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_MINUTE})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    if most == 0:
        return ""
    return f"({_GROUP}(:{_GROUP}){{{max(0, least - 1)},{most - 1}}}){'' if least else '?'}"


_IPV6 = "|".join(
    [_groups(8, 8), f"::([fF]{{4}}:)?{_IPV4}"]
    + [f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_DOMAIN_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_DOMAIN_LABEL}\.)+{_DOMAIN_LABEL}"


def _uri(letters: str, relative: bool) -> str:
    def run(more: str) -> str:
        return f"([{letters}0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    authority = rf"//({run(':')}*@)?(\[({_IPV6})\]|{run('')}*)(:[0-9]*)?(/{run(':@/')}*)?"
    path = f"{run(':@')}{run(':@/')}*"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|/?({path})?)"
    if relative:
        start += f"|{authority}|/({path})?|({run('@')}+(/{run(':@/')}*)?)?"
    return rf"({start})(\?{run(':@/?')}*)?(#{run(':@/?')}*)?"


def _regex(depth: int) -> str:
    """Match the regexes that all dialects accept, with groups nested so deep."""
    escape = r"\\[dDsSwWnrt.*+?()[\]{}|^$/\\]"
    members = rf"\[\^?([^[\]\\^-]|a-[fz]|A-[FZ]|[01]-9|{escape}|\\-)+-?\]"
    atom = rf"[^.*+?()[\]{{}}|^$\\]|\.|{escape}|{members}"
    if depth:
        atom += rf"|\((\?:)?{_regex(depth - 1)}\)"
    count = r"[*+?]|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\}|\{[2-9],[1-9][0-9]{1,2}\}"
    return rf"([|^$]|({atom})(({count})\??)?)*"


def _uuid(version: int | None = None) -> str:
    middle = f"{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}" if version else f"{_HEX}{{4}}-{_HEX}{{4}}"
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{middle}-{_HEX}{{12}}"


_ASCII, _UNICODE = "a-zA-Z", r"a-zA-Z\u00a1-\ud7ff"
_POINTER = "(/([^~/]|~[01])*)*"
_TEMPLATE = r"([!#$&(-;=?-\[\]_a-z~]|%[0-9a-fA-F]{2}|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*"
_ANY = r"[\s\S]*"

# For each, the strings that every validator accepts, and a superset of those that any does.
_FORMATS = {
    "date": (_DATE, r"\d{4}-\d\d-\d\d"),
    "time": (_TIME, rf"\d\d?:{_ANY}"),
    "date-time": (f"{_DATE}[Tt]{_TIME}", rf"\d{{4}}-\d\d-\d\d[\s\S]{_ANY}"),
    "duration": (f"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|[0-9]+W)", f"[+-]?P{_ANY}"),
    "email": (_EMAIL, f"{_ANY}@{_ANY}"),
    "idn-email": (_EMAIL, f"{_ANY}@{_ANY}"),
    "hostname": (rf"(?=[\s\S]{{1,253}}$){_HOSTNAME}", r"[\w.-]+"),
    "idn-hostname": (rf"(?=[\s\S]{{1,253}}$){_HOSTNAME}", _ANY),
    "regex": (_regex(2), _ANY),
    "uri-template": (_TEMPLATE, _ANY),
    "ipv4": (_IPV4, r"\d+(\.\d+){3}"),
    "ipv6": (_IPV6, f"[0-9a-fA-F]*:{_ANY}"),
    "uri": (_uri(_ASCII, relative=False), f"[a-zA-Z][a-zA-Z0-9+.-]*:{_ANY}"),
    "iri": (_uri(_UNICODE, relative=False), f"[a-zA-Z][a-zA-Z0-9+.-]*:{_ANY}"),
    "uri-reference": (_uri(_ASCII, relative=True), _ANY),
    "iri-reference": (_uri(_UNICODE, relative=True), _ANY),
    "json-pointer": (_POINTER, f"(/{_ANY})?"),
    "relative-json-pointer": (f"(0|[1-9][0-9]*)(#|{_POINTER})", rf"\d{_ANY}"),
    "uuid": (_uuid(), "(urn:uuid:)?[0-9a-fA-F{}-]{32,}"),
    # pydantic's own.
    "base64": ("([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", _ANY),
    "ipvanyaddress": (f"{_IPV4}|{_IPV6}", _ANY),
    **{f"uuid{version}": (_uuid(version), _ANY) for version in range(1, 9)},
}
_LOCAL_TIME = rf"{_MINUTE}(:[0-5][0-9](\.[0-9]+)?)?([Zz]|[+-]{_MINUTE})?"
# zod writes these formats beside patterns that rule out the zone or the seconds of RFC 3339.
_ISO_8601 = {"time": _LOCAL_TIME, "date-time": f"{_DATE}[Tt ]{_LOCAL_TIME}"}


def formula(name: object, beside: String, scalars: Scalars) -> Formula:
    """Return the set for a format, given what else its schema demands of a string."""
    if not isinstance(name, str) or name not in _FORMATS:
        return ANYTHING
    narrow, wide = map(_matching, _FORMATS[name])
    if name in _ISO_8601 and beside.patterns and not scalars.simplify(narrow.intersect(beside)):
        narrow = _matching(_ISO_8601[name])
    return Disputed(if_of_its_type(narrow), if_of_its_type(wide))


def _matching(regex: str) -> String:
    return String(patterns=(Pattern(f"^({regex})$"),))
