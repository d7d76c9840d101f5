"""Each model family's format, read whole and a character at a time."""

import itertools
import json
import re
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill_config.settings import FrontendConfig
from tokenmill_frontend.grammar import Constraint, GrammarCompiler
from tokenmill_frontend.parsers import (
    Content,
    NamedTool,
    Reasoning,
    ToolCallArguments,
    ToolCallStart,
    plan_reply,
)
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
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time"}},
]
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


def fold(reply_plan, pieces):
    parser, folded = reply_plan.new_parser(), Folded()
    for event in [event for piece in pieces for event in parser.feed(piece)] + parser.finish():
        match event:
            case ToolCallStart(index, name):
                assert index == len(folded.calls)
                folded.calls.append((name, ""))
                continue
            case ToolCallArguments(index, text):
                assert index == len(folded.calls) - 1
                name, arguments = folded.calls[index]
                folded.calls[index] = (name, arguments + text)
            case Content(text):
                folded.content += text
            case Reasoning(text):
                folded.reasoning += text
        assert text.encode()
    folded.cut_off = parser.cut_off
    return folded


def read(text, *parsers, **request):
    reply_plan = plan(*parsers, **request)
    whole = fold(reply_plan, [text])
    assert fold(reply_plan, text) == whole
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
            Folded("</tool_call>", [("get_weather", '{"hours": [1}')], cut_off=True),
        ),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "get_weather", '
            '"parameters": {"city": "Oslo"}}; {"name": "get_time", "parameters": {}}',
            Folded("", [OSLO, TIME]),
        ),
        (
            "llama3_json",
            'Here: {"name": "get_weather", "arguments": {"city": "Oslo"}} More?',
            Folded("Here: More?", [OSLO]),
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
        ("llama3_json", "<|python_tag|>print({1: 2})"),
        ("mistral", "[TOOL_CALLS] is a token."),
        ("mistral", "[TOOL_CALLS][1, 2]"),
        ("pythonic", "[1, 2] and [len(x)] and [a link](b)"),
        ("pythonic", "[get_weather('Oslo')]"),
        ("pythonic", "[get_weather(days=1 + 1)]"),
        ("pythonic", "[get_weather(city=str(1))]"),
        ("pythonic", "[get_weather(days=1, days=2)]"),
        ("pythonic", "[get_weather(days=1e999, city=b'')]"),
        pytest.param("pythonic", f"[get_weather(a={'[' * 3000}{']' * 3000})]", id="deep"),
        pytest.param("pythonic", f"[get_weather(a={'-' * 9000}1)]", id="chained"),
        ("qwen3_coder", "<tool_call> opens a call, as does <function=name>."),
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


@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"pythonic"}))
def test_arguments_stream_before_the_call_ends(writer):
    text = WRITERS[writer](TWO_CALLS)
    start, *pieces = plan(writer.split()[0]).new_parser().feed(text[: text.index("lo")])
    assert start == ToolCallStart(0, "get_weather")
    assert "".join(piece.text for piece in pieces) == '{"city": "Os'


@pytest.mark.parametrize("parser", [None, *TOOL_PARSERS])
def test_ordinary_text_streams_at_once(parser):
    assert plan(parser).new_parser().feed(" Hello") == [Content(" Hello")]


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
def test_a_continued_message_goes_on_in_the_channel_left_open(parser, header, continued, thinks):
    prompt = f"What is <think>?{PROMPT}{header}{continued}"
    folded = read(" so.</think>Yes.", None, parser, prompt=prompt, continued=continued)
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


def test_the_plan_names_the_markers_that_must_stay_in_the_text():
    assert plan().markers == set()
    assert plan("mistral", tool_choice="none").markers == set()
    assert plan("mistral").markers == {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}
    assert plan("llama3_json", "qwen3").markers == {"<|python_tag|>", "<think>", "</think>"}


def test_call_ids_differ_and_suit_mistral_templates():
    assert plan("hermes").call_id(b"a") != plan("hermes").call_id(b"b")
    call_id = plan("mistral").call_id(b"a")
    assert len(call_id) == 9 and call_id.isalnum()


@pytest.mark.parametrize(
    ("request_", "param", "cause"),
    [
        ({"tools": TOOLS}, "tool_choice", "--enable-auto-tool-choice"),
        ({"tools": TOOLS, "tool_choice": "auto"}, "tool_choice", "--tool-call-parser"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": NamedTool("auto")}, "tool_choice", "'auto', which is not"),
        ({"tools": TOOLS * 2}, "tools", "Two tools are named 'get_weather'"),
        ({"tools": [{"type": "web_search"}]}, "tools", "not a function"),
        ({"tools": [{"function": {"name": ""}}]}, "tools", "needs a name"),
        ({"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools", "JSON schema"),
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
    *"{}[]()<>\"'\\,:;= \n1é😀",
]
garbage = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text() | garbage,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(garbage, inner, max_size=3),
    max_leaves=5,
)
# qwen3_coder has no way to escape its own tags.
unambiguous = st.fixed_dictionaries(
    {},
    optional={
        "city": st.text() | garbage,
        "days": st.integers(),
        "metric": st.booleans(),
        "hours": st.lists(values, max_size=3),
    },
).filter(lambda arguments: not re.search("</?parameter|</function", str(arguments)))
calls = st.lists(st.tuples(st.just("get_weather"), unambiguous), min_size=1, max_size=3)


def cut(data, text):
    points = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(points), len(text)])]


@pytest.mark.parametrize("writer", WRITERS)
@given(calls=calls, data=st.data())
def test_any_written_calls_are_read_back_however_they_are_cut(writer, calls, data):
    parser, text = writer.split()[0], WRITERS[writer](calls)
    folded = read(text, parser)
    assert [(name, json.loads(arguments)) for name, arguments in folded.calls] == calls
    assert (folded.content, folded.cut_off) == ("", False)
    assert fold(plan(parser), cut(data, text)) == folded


@pytest.mark.parametrize(
    ("writer", "reasoning"),
    [*((writer, None) for writer in WRITERS), ("hermes", "qwen3"), ("hermes", "deepseek_r1")],
)
@given(data=st.data())
def test_damaged_text_reads_the_same_however_it_is_cut(writer, reasoning, data):
    text = WRITERS[writer]([("get_weather", {"city": "Oslo", "hours": [1]}), ("get_time", {})])
    text = f"<think>Hm.</think>\n\n{text}" if reasoning else text
    edits = st.tuples(st.integers(0, len(text)), st.sampled_from([0, 1, 9, 999]), garbage)
    for start, removed, inserted in data.draw(st.lists(edits, min_size=1, max_size=3)):
        text = text[:start] + inserted + text[start + removed :]
    parsers = writer.split()[0], reasoning
    assert fold(plan(*parsers), cut(data, text)) == read(text, *parsers)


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
