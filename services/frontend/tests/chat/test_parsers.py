"""Each model family's format, read whole and a character at a time."""

import itertools
import json
import re
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill_config import FrontendConfig
from tokenmill_frontend.chat.conversation import NamedTool, Tool
from tokenmill_frontend.chat.events import Reasoning, Text, ToolCallArguments, ToolCallStart
from tokenmill_frontend.chat.parsers.plan import plan_reply
from tokenmill_frontend.chat.parsers.scanner import Scanner
from tokenmill_frontend.constraints.compiler import Constraint, GrammarCompiler
from tokenmill_protocol.validation import InvalidRequest

PROMPT = "<|im_start|>assistant\n"
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "hours": {"type": "array"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "level": {"enum": [1, 2]},
        "loop": {"$ref": "#/properties/loop"},
        "anything": {},
    },
    "$defs": {"Place": {"type": "object"}},
}
TOOLS = [Tool("get_weather", WEATHER), Tool("get_time")]
OSLO = ("get_weather", '{"city": "Oslo"}')
TIME = ("get_time", "{}")
TOOL_PARSERS = ["hermes", "llama3_json", "mistral", "pythonic", "qwen3_coder"]


@dataclass
class Folded:
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    reasoning: str = ""
    cut_off: bool = False


def plan(parser=None, reasoning=None, **request):
    config = FrontendConfig(
        enable_auto_tool_choice=parser is not None,
        tool_call_parser=parser,
        reasoning_parser=reasoning,
    )
    request = {"prompt": PROMPT, "tools": TOOLS if parser else []} | request
    # No test here needs a grammar, so none may load a tokenizer.
    return plan_reply(config, GrammarCompiler(None), **request)


def fold(reply_plan, pieces, cut=None):
    parser, folded = reply_plan.new_parser(), Folded()
    events = [event for piece in pieces for event in parser.feed(piece)]
    for event in events + parser.finish(cut):
        match event:
            case ToolCallStart(index, name):
                assert index == len(folded.calls)
                folded.calls.append((name, ""))
                continue
            case ToolCallArguments(index, text):
                assert index == len(folded.calls) - 1
                name, arguments = folded.calls[index]
                folded.calls[index] = (name, arguments + text)
            case Text(text):
                folded.content += text
            case Reasoning(text):
                folded.reasoning += text
        assert text.encode()
    folded.cut_off = parser.cut_off
    for _, arguments in folded.calls[:-1] if cut == "length" else folded.calls:
        assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict)
    return folded


def read(text, *parsers, cut=None, **request):
    reply_plan = plan(*parsers, **request)
    whole = fold(reply_plan, [text], cut)
    assert fold(reply_plan, text, cut) == whole
    return whole


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def as_xml(name, arguments):
    body = "".join(
        f"<parameter={key}>\n{json.dumps(value) if isinstance(value, dict | list) else value}\n"
        "</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


WRITERS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{as_json(*c)}\n</tool_call>" for c in calls),
    "llama3_json": lambda calls: "; ".join(as_json(*c, "parameters") for c in calls),
    "llama3_json listed": lambda calls: f"[{', '.join(as_json(*c, 'parameters') for c in calls)}]",
    "mistral": lambda calls: f"[TOOL_CALLS] [{', '.join(as_json(*c) for c in calls)}]",
    "mistral named": lambda calls: "".join(
        f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in calls
    ),
    "pythonic": lambda calls: f"[{', '.join(as_python(*c) for c in calls)}]",
    "qwen3_coder": lambda calls: "\n".join(as_xml(*c) for c in calls),
}
TWO_CALLS = [("get_weather", {"city": "Oslo"}), ("get_time", {})]


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        (
            "hermes",
            'Let me look.\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n'
            '</tool_call>\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>\n',
            Folded("Let me look.", [OSLO, TIME]),
        ),
        (
            "hermes",
            '<tool_call>{"arguments": {"city": "Oslo"}, "name": "get_weather"}</tool_call> Done.',
            Folded(" Done.", [OSLO]),
        ),
        (
            "hermes",
            r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"Oslo\"}"}',
            Folded("", [OSLO]),
        ),
        (
            "hermes",
            '<tool_call>{"name": "get_time"}</tool_call>'
            '<tool_call>{"name": "get_time", "arguments": null}</tool_call>',
            Folded("", [TIME, TIME]),
        ),
        (
            "hermes",
            r'<tool_call>{"name": "echo", "arguments": {"a": "}\"</tool_call>\\"}}</tool_call>',
            Folded("", [("echo", r'{"a": "}\"</tool_call>\\"}')]),
        ),
        (
            "hermes",
            '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}\n</tool_call>',
            Folded("", [OSLO]),
        ),
        (
            "hermes",
            '<tool_call>{"name": "get_weather", "arguments": {"hours": [1}</tool_call>',
            Folded("", [("get_weather", '{"hours": [1]}')]),
        ),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "get_weather", '
            '"parameters": {"city": "Oslo"}}; {"name": "get_time", "parameters": {}}',
            Folded("", [OSLO, TIME]),
        ),
        (
            "llama3_json",
            '{"name": "get_weather", "arguments": {"city": "Oslo"}} More?',
            Folded(" More?", [OSLO]),
        ),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}, '
            '"id": "a1b2c3d4e"}, {"name": "get_time", "arguments": {}}]',
            Folded("", [OSLO, TIME]),
        ),
        (
            "mistral",
            'Sure.[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_time{}'
            "[TOOL_CALLS]get_time[CALL_ID]a1b2c3d4e[ARGS]{}",
            Folded("Sure.", [OSLO, TIME, TIME]),
        ),
        ("pythonic", "[get_weather(city='Oslo'),\n get_time(),]", Folded("", [OSLO, TIME])),
        ("pythonic", 'See [1]. [get_weather(city="Oslo")]', Folded("See [1].", [OSLO])),
        (
            "pythonic",
            r"""[get_weather(a='''it's "(" ''', b=(-1.5, None, true), c={'k': ''}, """
            r"""d='\d\ud83d')]""",
            Folded(
                calls=[
                    (
                        "get_weather",
                        r"""{"a": "it's \"(\" ", "b": [-1.5, null, true], "c": {"k": ""}, """
                        r'"d": "\\d\ud83d"}',
                    )
                ]
            ),
        ),
        (
            "qwen3_coder",
            "I will look.\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n"
            "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n"
            "</function>\n</tool_call>",
            Folded("I will look.", [OSLO, TIME]),
        ),
        (
            "qwen3_coder",
            "<function=get_weather><parameter=city>Oslo</parameter></function>\n</tool_call>",
            Folded("", [OSLO]),
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n<parameter=days>\n2\n"
            "</function>\n</tool_call>",
            Folded("", [("get_weather", '{"city": "Oslo", "days": 2}')]),
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\n</parameter>\n</tool_call>",
            Folded("", [("get_weather", '{"city": ""}')]),
        ),
    ],
)
def test_calls_are_read_as_each_family_writes_them(parser, text, expected):
    assert read(text, parser) == expected


JSON_WRAPPERS = {
    "hermes": '<tool_call>\n{"name": "get_weather", "arguments": %s}\n</tool_call>',
    "llama3_json": '{"name": "get_weather", "parameters": %s}',
    "mistral": '[TOOL_CALLS][{"name": "get_weather", "arguments": %s}]',
    "mistral named": "[TOOL_CALLS]get_weather[ARGS]%s",
}


def only_call(folded):
    ((name, arguments),) = folded.calls
    assert (name, folded.content) == ("get_weather", "")
    return arguments


@pytest.mark.parametrize("writer", JSON_WRAPPERS)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": "one\ntwo\t\x00"}', {"a": "one\ntwo\t\x00"}),
        (r'{"a": "\d+\.C:\users\x it\'s \u00e9"}', {"a": r"\d+\.C:\users\x it's é"}),
        (r"""{'a': 'say "hi"\x21', 'b': 'it's'}""", {"a": 'say "hi"!', "b": "it's"}),
        ('{"a": [1, 2,], "b": {"c": 3,},}', {"a": [1, 2], "b": {"c": 3}}),
        ('{"a": 1 "b": "x"\n"c": ["y" "z"],, }', {"a": 1, "b": "x", "c": ["y", "z"]}),
        ("{a: True, b: None, c: (1, 2)}", {"a": True, "b": None, "c": [1, 2]}),
        ('{"a": 07, "b": +.5, "c": 1_000, "d": NaN}', {"a": 7, "b": 0.5, "c": 1000, "d": "NaN"}),
        ('{"a": New York, "b": max(1, 2), "c": }', {"a": "New York", "b": "max(1, 2)", "c": None}),
        ('{"a": 1, // one, "b"\n "b": "x" /* y */, "c": 2 # z\n}', {"a": 1, "b": "x", "c": 2}),
        ('{"a": "get("k", "d")", "b": "5" wide"}', {"a": 'get("k", "d")', "b": '5" wide'}),
        ('{"a": "{"b": "c", "d": ["e"]}"}', {"a": '{"b": "c", "d": ["e"]}'}),
        ('{"a": "s.split(",") + "" + d["k"]"}', {"a": 's.split(",") + "" + d["k"]'}),
        ('{"a": [1, 2}, "b": 3}', {"a": [1, 2], "b": 3}),
        ('{{"a": 1}}', {"a": 1}),
        (r'"{\"a\": \"x\ny\",}"', {"a": "x\ny"}),
        (json.dumps(json.dumps(json.dumps({"a": 1}))), {"a": 1}),
        ('"{"a": "b"}"', {"a": "b"}),
        ('[{"a": 1}]', {"a": 1}),
        *((empty, {}) for empty in ("null", "None", "[]", '""', '"null"')),
    ],
)
def test_arguments_that_are_not_quite_a_json_object_become_one(writer, written, meant):
    folded = read(JSON_WRAPPERS[writer] % written, writer.split()[0])
    assert (json.loads(only_call(folded)), folded.cut_off) == (meant, False)


@pytest.mark.parametrize("writer", JSON_WRAPPERS)
@pytest.mark.parametrize("written", ['["Oslo"]', '"Oslo"', "5", '[{"a": 1}, {"a": 2}]'])
def test_arguments_without_names_make_no_call_and_are_not_lost(writer, written):
    text = JSON_WRAPPERS[writer] % written
    assert read(text, writer.split()[0]) == Folded(text)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "<tool_call>{'name': 'get_weather', 'arguments': {'city': 'Oslo'},}"),
        ("hermes", '<tool_call>{{"name": "get_weather", "arguments": {"city": "Oslo"}}}'),
        ("hermes", '<tool_call>[{name: "get_weather", args: {city: "Oslo"}}]</tool_call>'),
        ("hermes", f"<tool_call>{as_json(*TWO_CALLS[0])}}}\n</tool_call>"),
        ("hermes", f"<tool_call>{as_json(*TWO_CALLS[0])[:-2]}"),
        ("hermes", f"<tool_call>{as_json(*TWO_CALLS[0])[:-2]}\n</tool_call>"),
        (
            "hermes",
            '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo}}\n</tool_call>',
        ),
        ("llama3_json", f'{{"type": "function", "function": {as_json(*TWO_CALLS[0])}}}'),
        ("mistral", f"[TOOL_CALLS]{as_json(*TWO_CALLS[0])}"),
        ("mistral", f"[TOOL_CALLS][{as_json(*TWO_CALLS[0])[:-2]}]"),
        ("pythonic", "[get_weather(city='Oslo'"),
        ("pythonic", "[get_weather(city='Oslo']"),
        ("pythonic", "<|python_start|>[get_weather(city='Oslo')]<|python_end|>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>",
        ),
        ("qwen3_coder", "<tool_call><function=get_weather><parameter=city>Oslo</function>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</tool_call>",
        ),
        ("qwen3_coder", '<tool_call><function=get_weather>{"city": "Oslo"}</function></tool_call>'),
        ("qwen3_coder", WRITERS["hermes"](TWO_CALLS[:1])),
    ],
)
def test_a_call_with_slips_in_its_syntax_is_read(parser, text):
    folded = read(text, parser)
    assert (json.loads(only_call(folded)), folded.cut_off) == ({"city": "Oslo"}, False)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('from="a", class=1, max-age=2', {"from": "a", "class": 1, "max-age": 2}),
        ('a="one\ntwo", b="\x00"', {"a": "one\ntwo", "b": "\x00"}),
        ("a=07, b=TRUE, c=+1, d=0x10,", {"a": 7, "b": True, "c": 1, "d": 16}),
        (
            r"a='C:\users', b=r'\n\'', c='\101\U0001F600'",
            {"a": r"C:\users", "b": r"\n\'", "c": "A😀"},
        ),
        ('a=\'it\'s\', b="say "hi""', {"a": "it's", "b": 'say "hi"'}),
        ('a=("x"\n "y"), b=(1,), c=(), d={1: 2}', {"a": "xy", "b": [1], "c": [], "d": {"1": 2}}),
    ],
)
def test_pythonic_reads_what_python_would_refuse(written, meant):
    assert json.loads(only_call(read(f"[get_weather({written})]", "pythonic"))) == meant


EXAMPLE = as_xml("get_weather", {"city": "Bergen", "days": 2})


@pytest.mark.parametrize(
    "value",
    [
        "A call ends with\n</function>\nand no more.",
        "</function>\n</tool_call>",
        "</function>\nUse <parameter=name> for values.\n<parameter=name>",
        "<parameter=undeclared>\nx\n<parameter=city>",
        'return "</parameter>"\n</tool_call> ends it',
        "it ends with </parameter>",
        "<parameter=days>\n3\n</parameter>\nsets the days.",
        "Two:\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\nThat is all.",
        EXAMPLE,
        f"One:\n{EXAMPLE}\n{EXAMPLE}\nTwo:\n{EXAMPLE.replace(chr(10), '')}\nThat is all.",
    ],
)
@pytest.mark.parametrize("after", ["", "\nDone."])
def test_qwen3_coder_keeps_a_value_that_quotes_its_tags(value, after):
    calls = [("get_weather", {"city": value, "days": 1}), ("get_weather", {"city": value})] * 2
    folded = read(WRITERS["qwen3_coder"](calls) + after, "qwen3_coder")
    assert folded == Folded(after, [(name, json.dumps(arguments)) for name, arguments in calls])


@pytest.mark.parametrize("slip", [("\n</parameter>", ""), ("</tool_call>", "</tool_call>\nNext.")])
def test_qwen3_coder_keeps_a_value_however_many_doubtful_ones_came_before(slip, monkeypatch):
    value, reads = "a\n</function>\nb", []
    until = Scanner.until
    monkeypatch.setattr(Scanner, "until", lambda *given: reads.append(1) or until(*given))
    text = as_xml(*TWO_CALLS[0]).replace(*slip) * 200 + as_xml("get_weather", {"city": value})
    folded = fold(plan("qwen3_coder"), [text])
    assert folded.calls == [OSLO] * 200 + [("get_weather", json.dumps({"city": value}))]
    assert len(reads) < 200 * 10


def of(schema):
    return {"properties": {"a": schema}}


INTEGER = of({"type": "integer"})


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *(({word: [{}, INTEGER]}, "5", 5) for word in ("oneOf", "anyOf", "allOf")),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"anyOf": [INTEGER]}}}, "5", 5),
        (of({"$ref": "#/x/0"}) | {"x": [{"type": "string"}]}, "5", "5"),
        ({"additionalProperties": {"type": "integer"}}, "5", 5),
        *((INTEGER, word, 7) for word in ("07", "+7", " 7 ", "7.0", '"7"')),
        *((of({"type": name}), "5", 5) for name in ("int", "INTEGER", "uint8", "Optional[int]")),
        *((of({"type": name}), "5", "5") for name in ("str", "String", "str, optional")),
        *((of({"type": "bool"}), word, True) for word in ("TRUE", "1")),
        (of({"type": "float"}), ".5", 0.5),
        (of({"type": "List[str]"}), "[a, 'b',]", ["a", "b"]),
        (of({"type": "dict"}), '{"b": "x\ny", "c": True', {"b": "x\ny", "c": True}),
        (of({"type": "string", "nullable": True}), "null", None),
        (INTEGER, "null", None),
        (INTEGER, "2026-01-15", "2026-01-15"),
        *((of({}), word, word) for word in ("007", "NONE", "[draft] one", "[draft]", "(1)")),
    ],
)
def test_qwen3_coder_finds_the_type_however_it_is_declared_and_written(schema, written, value):
    tools = [Tool("get_weather", schema)]
    folded = read(as_xml("get_weather", {"a": written}), "qwen3_coder", tools=tools)
    assert only_call(folded) == json.dumps({"a": value})


@pytest.mark.parametrize(("by", "value"), [("zip", "10115"), ("id", 10115)])
def test_qwen3_coder_types_a_value_by_the_branch_that_a_tag_chose(by, value):
    branches = [
        {"properties": {"by": {"const": tag}, "a": {"type": kind}}}
        for tag, kind in (("zip", "string"), ("id", "integer"))
    ]
    tools = [Tool("get_weather", {"oneOf": branches})]
    folded = read(as_xml("get_weather", {"by": by, "a": value}), "qwen3_coder", tools=tools)
    assert json.loads(only_call(folded)) == {"by": by, "a": value}


UNMARKED = {
    "llama3_json": WRITERS["llama3_json"](TWO_CALLS),
    "llama3_json listed": WRITERS["llama3_json listed"](TWO_CALLS),
    "pythonic": WRITERS["pythonic"](TWO_CALLS),
    "qwen3_coder": re.sub("</?tool_call>", "", WRITERS["qwen3_coder"](TWO_CALLS)).strip(),
}


@pytest.mark.parametrize("writer", UNMARKED)
@pytest.mark.parametrize(
    "prose",
    [
        *("Write %s to call.", "Like so:\n%s\nIs that clear?", 'It is {"example":\n%s}', "`%s`"),
        *("Send: %s and wait.", "Here is an example of a call:\n\n%s", "Call it, e.g. %s"),
        *("I have tools.\n**Example:**\n%s", "A call looks like this: %s"),
    ],
)
def test_an_unmarked_call_inside_prose_is_an_example(writer, prose):
    text = prose % UNMARKED[writer]
    assert read(text, writer.split()[0]) == Folded(text)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("prose", ["Write `%s` to call.", "Like so:\n```\n%s\n```"])
def test_a_call_that_prose_quotes_as_code_is_an_example(writer, prose):
    text, parser = prose % WRITERS[writer](TWO_CALLS), writer.split()[0]
    assert read(text, parser) == Folded(text)
    folded = read(f"{text}\n{WRITERS[writer](TWO_CALLS[:1])}", parser)
    assert folded == Folded(text, [OSLO])


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        *(("I will look. ", ""), ("Hm</think>", ""), ("One ` moment:\n", "\n")),
        *(("```json\n", "\n```"), ("Sure: ", ""), ("I will fetch example.com: ", "")),
        ("Some are cold, for example Oslo. Let me check:\n", ""),
    ],
)
def test_calls_that_end_the_reply_are_made(writer, before, after):
    folded = read(before + WRITERS[writer](TWO_CALLS) + after, writer.split()[0])
    assert folded == Folded(before.rstrip() + after.rstrip(), [OSLO, TIME])


@pytest.mark.parametrize("writer", ["hermes", "mistral", "qwen3_coder"])
@pytest.mark.parametrize("before", ["A ` is missing.", "```\na`\n```"])
def test_a_stray_backtick_hides_no_call_in_a_later_line(writer, before):
    folded = read(f"{before}\n{WRITERS[writer](TWO_CALLS)}\nDone.", writer)
    assert folded == Folded(f"{before}\nDone.", [OSLO, TIME])


@pytest.mark.parametrize("label", ['"id": 12', '"id": null', '"index": 0', '"call_id": "a"'])
def test_a_label_on_a_call_loses_no_call(label):
    first, second = as_json(*TWO_CALLS[0]), as_json(*TWO_CALLS[1])
    text = f"[TOOL_CALLS][{first[:-1]}, {label}}}, {{{label}, {second[1:]}]"
    assert read(text, "mistral") == Folded("", [OSLO, TIME])


def test_pythonic_reads_pythons_escapes_in_a_key():
    folded = read(r"""[get_weather(place={"it's\x41": 1})]""", "pythonic")
    assert folded.calls == [("get_weather", '{"place": {"it\'sA": 1}}')]


def test_pythonic_reads_named_characters():
    folded = read(r'[get_weather(city="\N{BULLET} \N{no such} C:\New \N{")]', "pythonic")
    assert json.loads(only_call(folded)) == {"city": r"• \N{no such} C:\New \N{"}


def test_a_continued_sentence_does_not_end_in_an_unmarked_call():
    text = f"{UNMARKED['llama3_json']} for that."
    assert read(text, "llama3_json", continued="You would write ") == Folded(text)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("city", "123", "123"),
        ("city", "null", "null"),
        ("city", '  a "b"\n\n', '  a "b"\n\n'),
        ("city", "see </parameter> and </function>", "see </parameter> and </function>"),
        ("days", "3", 3),
        ("days", "three", "three"),
        ("days", "NaN", "NaN"),
        ("metric", "True", True),
        ("metric", "false", False),
        ("hours", "[1, 'a']", [1, "a"]),
        ("zip", "10115", "10115"),
        ("zip", "None", None),
        ("place", '{"lat": 1.5}', {"lat": 1.5}),
        ("level", "2", 2),
        ("loop", "2", 2),
        ("anything", "[2]", [2]),
        ("undeclared", "2", "2"),
    ],
)
def test_qwen3_coder_types_a_value_by_the_schema(key, written, value):
    folded = read(as_xml("get_weather", {key: written}), "qwen3_coder")
    assert folded == Folded("", [("get_weather", json.dumps({key: value}))])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. "),
        ("hermes", '<tool_call>{"name": 5}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": }, "name": "get_time"}</tool_call>'),
        ("hermes", "a < b <tool_ca"),
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_json", '{"name": "get_time", "description": "Tells the time"}'),
        ("llama3_json", 'For example: {"name": "get_time", "parameters": {}}'),
        ("llama3_json", "<|python_tag|>print({1: 2})"),
        ("mistral", "[TOOL_CALLS] is a token."),
        ("mistral", "[TOOL_CALLS][1, 2]"),
        ("pythonic", "[1, 2] and [len(x)] and [a link](b)"),
        ("pythonic", "[get_weather('Oslo')]"),
        ("pythonic", "[get_weather(days=1 + 1)]"),
        ("pythonic", "[get_weather(city=str(1))]"),
        ("pythonic", "[get_weather(city='Os' + 'lo')]"),
        ("pythonic", "[get_weather(days=1, days=2)]"),
        ("pythonic", "[get_weather(days=1e999, city=b'')]"),
        pytest.param("pythonic", f"[get_weather(a={'[' * 3000}{']' * 3000})]", id="deep"),
        pytest.param("pythonic", f"[get_weather(a={'-' * 9000}1)]", id="chained"),
        ("qwen3_coder", "<tool_call> opens a call, as does <function=name>."),
        ("qwen3_coder", "<function=get_time> opens a call."),
    ],
)
def test_text_that_only_resembles_a_call_is_content(parser, text):
    assert read(text, parser) == Folded(text)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_call_cut_off_in_its_arguments_is_reported(writer):
    text = WRITERS[writer](TWO_CALLS)
    for end in range(text.index("city"), text.index("Oslo") + len("Oslo")):
        folded = read(text[:end], writer.split()[0])
        assert folded.cut_off
    assert "Osl" in folded.content + "".join(arguments for _, arguments in folded.calls)


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("before", ["", "Let me look.\n"])
def test_calls_that_are_cut_at_any_point_leave_no_syntax_in_the_content(writer, before):
    arguments = {"city": 'Os"\nlo', "days": 12, "hours": [True, {"a": None}]}
    calls = [("get_weather", arguments), ("get_time", {})]
    text, parser = WRITERS[writer](calls), writer.split()[0]
    for end in range(len(text) + 1):
        folded = read(before + text[:end], parser, cut="length")
        assert folded.content.strip() == before.strip()
        assert [name for name, _ in folded.calls] == ["get_weather", "get_time"][
            : len(folded.calls)
        ]
        if end >= text.index("Os") + 2:
            assert folded.calls[0][1].startswith('{"city": "Os')
            stopped = read(before + text[:end], parser, cut="stop")
            assert stopped.content.strip() == before.strip()
            assert stopped.cut_off or json.loads(stopped.calls[0][1]) == arguments


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("llama3_json", '{"name": "Ad'),
        ("llama3_json", '{"answer'),
        ("llama3_json", "A set is {"),
        ("pythonic", "[Oslo"),
        ("hermes", "a <b"),
    ],
)
def test_an_answer_that_is_cut_by_length_keeps_its_end(parser, text):
    assert read(text, parser, cut="length") == Folded(text)


@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"pythonic"}))
def test_arguments_stream_before_the_call_ends(writer):
    text = WRITERS[writer](TWO_CALLS)
    start, *pieces = plan(writer.split()[0]).new_parser().feed(text[: text.index("lo")])
    assert start == ToolCallStart(0, "get_weather")
    assert "".join(piece.text for piece in pieces) == '{"city": "Os'


@pytest.mark.parametrize("parser", [None, *TOOL_PARSERS])
def test_ordinary_text_streams_at_once(parser):
    assert plan(parser).new_parser().feed(" Hello") == [Text(" Hello")]


@pytest.mark.parametrize("writer", WRITERS)
def test_only_the_first_call_is_kept_when_calls_may_not_be_parallel(writer):
    text = WRITERS[writer](TWO_CALLS)
    assert read(text, writer.split()[0], parallel_tool_calls=False) == Folded("", [OSLO])


def test_tool_choice_none_leaves_calls_in_the_content():
    text = WRITERS["hermes"](TWO_CALLS)
    assert read(text, "hermes", tool_choice="none") == Folded(text)


@pytest.mark.parametrize(
    ("parser", "ending", "text", "reasoning", "content"),
    [
        ("qwen3", "", "<think>\nHm.\n</think>\n\nYes.", "\nHm.\n", "Yes."),
        ("qwen3", "", " Yes, </think> is a tag.", "", " Yes, </think> is a tag."),
        ("qwen3", "", "<think>Hm </thi", "Hm </thi", ""),
        ("qwen3", "", "<thin", "", "<thin"),
        ("qwen3", "<think>\n", "Hm.</think>\n\n\n  Yes </think>", "Hm.", "\n  Yes </think>"),
        ("qwen3", "<think>\n\n</think>\n\n", "<think> is a tag.", "", "<think> is a tag."),
        ("deepseek_r1", "<think>\n", "Hm.\n</think>\n\nYes.", "Hm.\n", "Yes."),
        ("deepseek_r1", "", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("deepseek_r1", "", " Hm.</think>Yes.", " Hm.", "Yes."),
        ("deepseek_r1", "", "Hm, cut o", "Hm, cut o", ""),
        ("deepseek_r1", "</think>", "Yes.", "", "Yes."),
    ],
)
def test_the_end_of_the_prompt_says_where_thinking_starts(parser, ending, text, reasoning, content):
    folded = read(text, None, parser, prompt=f"What is <think>?{PROMPT}{ending}")
    assert folded == Folded(content, reasoning=reasoning)


@pytest.mark.parametrize("parser", ["deepseek_r1", "qwen3"])
@pytest.mark.parametrize(
    ("header", "continued", "thinks"),
    [
        ("", "The answer is", False),
        ("", "The tag is <think>", False),
        ("", "<think>Hm.</think>\n\nThe tag <think> is", False),
        ("", "<think>\n\n</think>\n\n", False),
        ("<think>\n", "Hm.</think>The answer is", False),
        ("", "<think>Let me", True),
        ("", "\n<think>\nThe tag <think> is", True),
        ("", "<think>\n\n</think>\n\n<think>Let me", True),
        ("<think>\n", "Let me", True),
        ("<think>\n", "", True),
    ],
)
@pytest.mark.parametrize("role", [f"<|im_end|>\n{PROMPT}", "[/INST]", "\nAssistant: "])
def test_a_continued_message_goes_on_in_the_channel_left_open(
    parser, role, header, continued, thinks
):
    turn = role + header + continued
    folded = read(" so.</think>Yes.", None, parser, prompt=f"What is <think>{turn}", continued=turn)
    assert folded == (Folded("Yes.", reasoning=" so.") if thinks else Folded(" so.</think>Yes."))


@pytest.mark.parametrize("parser", [None, *TOOL_PARSERS])
def test_tools_that_the_server_describes_are_called_in_hermes_format(parser):
    text = WRITERS["hermes"](TWO_CALLS)
    assert read(text, parser, tools=TOOLS, described_tools=True) == Folded("", [OSLO, TIME])


def test_qwen3_xml_is_another_name_for_qwen3_coder():
    assert read(WRITERS["qwen3_coder"](TWO_CALLS), "qwen3_xml") == Folded("", [OSLO, TIME])


def test_a_call_that_is_only_thought_about_is_not_made():
    thought, answer = WRITERS["hermes"](TWO_CALLS[1:]), WRITERS["hermes"](TWO_CALLS[:1])
    folded = read(f"<think>{thought}</think>\n\n{answer}", "hermes", "qwen3")
    assert folded == Folded("", [OSLO], reasoning=thought)


def test_a_call_ends_a_thought_that_is_never_closed():
    text = f"Hm.{WRITERS['qwen3_coder'](TWO_CALLS)}"
    folded = read(text, "qwen3_coder", "qwen3", prompt=f"{PROMPT}<think>\n")
    assert folded == Folded("", [OSLO, TIME], reasoning="Hm.")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("ending", ["", "</think>", "\n</think>\n\n ", " Done.</think>"])
def test_a_call_in_a_thought_is_made_if_no_answer_follows(writer, ending):
    folded = read(f"<think>So {WRITERS[writer](TWO_CALLS)}{ending}", writer.split()[0], "qwen3")
    assert folded == Folded("", [OSLO, TIME], "So Done." if "Done" in ending else "So")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("ending", "cut", "content"),
    [("</think>\n\nNo.", None, "No."), ("</think>", "length", ""), (" But wait", "length", "")],
)
def test_a_call_in_a_thought_is_not_made_if_more_may_follow(writer, ending, cut, content):
    thought = f"So\n{WRITERS[writer](TWO_CALLS)}\n"
    folded = read(f"<think>{thought}{ending}", writer.split()[0], "qwen3", cut=cut)
    assert folded == Folded(content, reasoning=thought + ending.partition("</think>")[0])


def test_a_thought_that_mentions_a_marker_goes_on_streaming():
    text = "Use <tool_call> tags"
    events = plan("hermes", "deepseek_r1").new_parser().feed(text)
    assert "".join(event.text for event in events) == text
    assert read(text, "hermes", "deepseek_r1") == Folded(reasoning=text)


def test_the_plan_names_the_markers_that_must_stay_in_the_text():
    assert plan().markers == set()
    assert plan("mistral", tool_choice="none").markers == set()
    assert plan("mistral").markers == {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}
    assert plan("llama3_json", "qwen3").markers == {"<|python_tag|>", "<think>", "</think>"}


def test_call_ids_differ_and_suit_mistral_templates():
    assert plan("hermes").call_id(b"a", "call_") != plan("hermes").call_id(b"b", "call_")
    call_id = plan("mistral").call_id(b"a", "call_")
    assert len(call_id) == 9 and call_id.isalnum()


@pytest.mark.parametrize(
    ("request_", "param", "cause"),
    [
        ({"tools": TOOLS}, "tool_choice", "--enable-auto-tool-choice"),
        ({"tools": TOOLS, "tool_choice": "auto"}, "tool_choice", "--tool-call-parser"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": NamedTool("auto")}, "tool_choice", "'auto', which is not"),
        ({"tools": TOOLS * 2}, "tools", "Two tools are named 'get_weather'"),
        ({"tools": [Tool("")]}, "tools", "needs a name"),
        (
            {
                "tools": TOOLS,
                "tool_choice": "required",
                "constraint": Constraint("r", "regex", "a"),
            },
            "r",
            "cannot be combined",
        ),
    ],
)
def test_a_request_that_cannot_be_served_is_refused(request_, param, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        plan(**request_)
    assert refusal.value.field == param


FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "<think>", "</think>"],
    *["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"],
    *[
        "<function=",
        "</function>",
        "<parameter=",
        "</parameter>",
        "get_time",
        "get_weather",
        "city",
        "null",
    ],
    *['{"name": ', '"get_time"', '"arguments": ', '"id": ', '"""', "\\ud83d"],
    *["`", "```", "// ", "r'", "\\u", "\x00", "[get_time(", "<parameter=days>"],
    *"{}[]()<>\"'\\,:;= \n1é😀",
]
garbage = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text() | garbage,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(garbage, inner, max_size=3),
    max_leaves=5,
)
# qwen3_coder cannot tell a value from one that ends early, if it holds these.
unambiguous = st.fixed_dictionaries(
    {},
    optional={
        "city": st.text() | garbage,
        "days": st.integers(),
        "metric": st.booleans(),
        "hours": st.lists(values, max_size=3),
    },
).filter(lambda arguments: not re.search("</?parameter", str(arguments)))
calls = st.lists(st.tuples(st.just("get_weather"), unambiguous), min_size=1, max_size=3)


def cut(data, text):
    points = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(points), len(text)])]


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
@given(calls=calls, data=st.data())
def test_any_written_calls_are_read_back_however_they_are_cut(writer, calls, data):
    parser, text = writer.split()[0], WRITERS[writer](calls)
    folded = read(text, parser)
    assert [(name, json.loads(arguments)) for name, arguments in folded.calls] == calls
    assert (folded.content, folded.cut_off) == ("", False)
    assert fold(plan(parser), cut(data, text)) == folded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "reasoning"),
    [
        *((writer, None) for writer in WRITERS),
        ("hermes", "qwen3"),
        ("hermes", "deepseek_r1"),
        ("pythonic", "deepseek_r1"),
    ],
)
@given(ending=st.sampled_from([None, "stop", "length"]), data=st.data())
def test_damaged_text_reads_the_same_however_it_is_cut(writer, reasoning, ending, data):
    text = WRITERS[writer]([("get_weather", {"city": "Oslo", "hours": [1]}), ("get_time", {})])
    text = f"<think>Hm.</think>\n\n{text}" if reasoning else text
    edits = st.tuples(st.integers(0, len(text)), st.sampled_from([0, 1, 9, 999]), garbage)
    for start, removed, inserted in data.draw(st.lists(edits, min_size=1, max_size=3)):
        text = text[:start] + inserted + text[start + removed :]
    parsers = writer.split()[0], reasoning
    assert fold(plan(*parsers), cut(data, text), ending) == read(text, *parsers, cut=ending)


@pytest.mark.parametrize("writer", JSON_WRAPPERS)
@given(
    arguments=st.dictionaries(garbage, values, max_size=3),
    layout=st.sampled_from(
        [{}, {"indent": 2, "ensure_ascii": False}, {"separators": (" ,", " :")}]
    ),
)
def test_valid_json_passes_unchanged(writer, arguments, layout):
    written = json.dumps(arguments, **layout)
    assert only_call(read(JSON_WRAPPERS[writer] % written, writer.split()[0])) == written


@pytest.mark.parametrize("parser", TOOL_PARSERS)
@given(text=garbage, data=st.data())
def test_garbage_with_no_call_in_it_comes_out_unchanged(parser, text, data):
    folded = read(text, parser)
    assert folded.calls or folded.content == text
    assert fold(plan(parser), cut(data, text)) == folded


@pytest.mark.parametrize("parser", ["deepseek_r1", "qwen3"])
@given(thought=garbage.filter(lambda text: "</think>" not in text), answer=garbage, data=st.data())
def test_any_thought_and_answer_are_told_apart(parser, thought, answer, data):
    text = f"<think>{thought}</think>\n\n{answer}"
    assert fold(plan(None, parser), cut(data, text)) == Folded(answer, reasoning=thought)
