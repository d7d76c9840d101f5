"""Grammars, enforced by llguidance over a real tokenizer as the worker enforces them."""

import contextlib
import copy
import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenmill_config import FrontendConfig
from tokenmill_frontend.chat.conversation import NamedTool, Tool
from tokenmill_frontend.chat.events import Reasoning, Text, ToolCallArguments, ToolCallStart
from tokenmill_frontend.chat.parsers.plan import plan_reply
from tokenmill_frontend.constraints import process_pool
from tokenmill_frontend.constraints.byte_vocabulary import ByteVocabulary, describe_vocabulary
from tokenmill_frontend.constraints.compiler import Constraint, GrammarCompiler
from tokenmill_frontend.constraints.json_schema.objects import MAX_OPTIONAL_KEYS
from tokenmill_frontend.constraints.lark import MAX_RULES_AND_GROUPS
from tokenmill_protocol.grammars import MASK_LIMITS
from tokenmill_protocol.validation import InvalidRequest

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 2},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{5}$"}, {"type": "null"}]},
    },
    "required": ["name", "age"],
    "$defs": {"Pet": {"enum": ["cat", "dög", 3]}},
}
ORDER = {
    "properties": {"pet": {"$ref": "#/$defs/Pet"}},
    "required": ["pet"],
    "$defs": {"Pet": {"type": "boolean"}},
}
SCHEMAS = {"add_person": PERSON, 'order "é"': ORDER, "get_time": {}}
TOOLS = [Tool(name, schema) for name, schema in SCHEMAS.items()]


class Model:
    """A tokenizer, and a model that writes at random whatever a grammar allows."""

    def __init__(self, path):
        self.compiler = GrammarCompiler(tokenizers.Tokenizer.from_file(str(path)))
        self.tokenizer = LLTokenizer(path.read_text(encoding="utf-8"))
        self.ending = self.tokenizer.eos_token
        self.likely = [self.ending, *(self.tokenizer.tokenize_str(c)[0] for c in '"]},: \n')]

    def compile(self, kind, value=None):
        return self.compiler.compile(Constraint("format", kind, value))

    def plan(self, reasoning=None, prompt="", **request):
        config = FrontendConfig(reasoning_parser=reasoning)
        return plan_reply(config, self.compiler, prompt=prompt, **request)

    def allows(self, grammar, *pieces):
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        tokens = [token for piece in pieces for token in self.tokenizer.tokenize_str(piece)]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def write(self, grammar, seed, start=""):
        rng = random.Random(seed)
        matcher = LLMatcher(self.tokenizer, grammar, limits=LLParserLimits(**MASK_LIMITS))
        tokens = self.tokenizer.tokenize_str(start)
        assert matcher.consume_tokens(tokens)
        for _ in range(1000):
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            assert not matcher.is_error(), matcher.get_error()
            likely = [token for token in self.likely if mask[token]]
            token = int(rng.choice(likely if likely and rng.random() < 0.5 else mask.nonzero()[0]))
            if token == self.ending:
                return self.tokenizer.decode_bytes(tokens).decode()
            tokens.append(token)
            assert matcher.consume_token(token)
        raise AssertionError(f"It does not end: {self.tokenizer.decode_str(tokens)}")


@pytest.fixture(scope="module")
def tokenizer_json():
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@pytest.fixture(scope="module")
def model(tokenizer_json):
    return Model(tokenizer_json)


@pytest.fixture(scope="module")
def model_with_think_tokens(tokenizer_json, tmp_path_factory):
    """The tags are added tokens but not special ones, as in Qwen3 and DeepSeek-R1."""
    spec = json.loads(tokenizer_json.read_text(encoding="utf-8"))
    for token, tag in enumerate(["<think>", "</think>"], len(spec["model"]["vocab"])):
        added = {"id": token, "content": tag, "special": False}
        spec["added_tokens"].append(spec["added_tokens"][0] | added)
    path = tmp_path_factory.mktemp("thinker") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return Model(path)


@pytest.fixture(params=["model", "model_with_think_tokens"])
def thinker(request):
    return request.getfixturevalue(request.param)


def parse(plan, text, cut=None):
    parser = plan.new_parser()
    events = parser.feed(text) + parser.finish(cut)
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[event.index][1] += event.text
    thought, content = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (Reasoning, Text)
    )
    return thought, content, calls, parser.cut_off


def chain(links, nesting):
    """A schema whose references lead through one another."""
    definitions = {f"d{links}": {}}
    for index in range(links):
        schema = {"$ref": f"#/$defs/d{index + 1}"}
        for _ in range(nesting):
            schema = {"additionalProperties": schema}
        definitions[f"d{index}"] = schema
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def rules(count, name="r"):
    lines = [f'{name}{index}: "x" {name}{index + 1}' for index in range(count)]
    return "\n".join([f"start: {name}0", *lines, f'{name}{count}: "y"'])


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"type": "array", "items": {"type": "number", "exclusiveMinimum": 1}, "minItems": 2},
        {"properties": {"next": {"$ref": "#"}}, "type": "object"},
        {"allOf": [ORDER | {"$id": "urn:order", "type": "object"}, {"required": ["more"]}]},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "array", "uniqueItems": False, "items": {"const": "\n😀"}},
        {"type": "object", "propertyNames": {"type": "string"}},
        {"type": "string", "format": "ipv4"},
        {"type": "string", "pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])(?=.*\W).{8,12}$"},
        {"type": "array", "uniqueItems": True, "items": {"type": "string", "maxLength": 3}},
    ],
)
def test_random_output_validates_against_its_schema(model, schema):
    grammar = model.compile("json", schema)
    for seed in range(8):
        value = json.loads(model.write(grammar, seed))
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def test_a_schema_may_be_text_and_is_left_unchanged(model):
    text = json.dumps(PERSON)
    assert model.compile("json", text) == model.compile("json", PERSON)
    assert json.dumps(PERSON) == text


def test_json_object_is_any_object(model):
    grammar = model.compile("json_object")
    assert model.allows(grammar, '{"a": [1, {"b": null}]}')
    assert not model.allows(grammar, "[1]")
    assert all(isinstance(json.loads(model.write(grammar, seed)), dict) for seed in range(5))


def test_whitespace_is_one_space_after_a_colon_or_comma_at_most(model):
    grammar = model.compile("json", PERSON | {"x-guidance": {"whitespace_pattern": r"\s+"}})
    text = '{"name":"Ada","age":36}'
    assert model.allows(grammar, text)
    assert model.allows(grammar, '{"name": "Ada", "age": 36}')
    for position in (0, 1, 7, 8, 13, 14, 20, 22, 23):
        for space in ("  ", "\n", "\t"):
            assert not model.allows(grammar, text[:position] + space + text[position:])


def test_an_object_takes_no_invented_keys_unless_its_schema_asks(model):
    text = '{"pet": true, "more": 1}'
    assert not model.allows(model.compile("json", ORDER), text)
    assert model.allows(model.compile("json", ORDER | {"additionalProperties": True}), text)
    assert model.allows(model.compile("json", ORDER | {"required": ["pet", "more"]}), text)


@pytest.mark.parametrize("regex", [r"\w{1,5}@\w{2}\.com\n", r"^\d{3}/(a|é\"){2}$", r"(?i)yes|no"])
def test_random_output_matches_its_regex(model, regex):
    grammar = model.compile("regex", regex)
    assert all(re.fullmatch(regex, model.write(grammar, seed)) for seed in range(8))


def test_a_choice_is_exactly_one_of_the_strings(model):
    choices = ["a", "a b", "", 'é😀"\\\n\x7f', ".*"]
    grammar = model.compile("choice", choices)
    assert all(model.allows(grammar, choice) for choice in choices)
    assert {model.write(grammar, seed) for seed in range(40)} == set(choices)


def test_thousands_of_choices_are_accepted(model):
    assert model.allows(model.compile("choice", [f"n{n}" for n in range(5000)]), "n4999")


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ('?start: "n=" NUMBER\n%import common.NUMBER', "n=1.5", "n="),
        ('start: "a ::= " %json {"type": "null"}', "a ::= null", "null"),
        (
            '\n  root ::= "SELECT " col-name  # one\n\n  col-name ::= "a"\n    | "b#"\n',
            "SELECT b#",
            "SELECT c",
        ),
        ('root ::= "(" root* ")" | start\nstart ::= [a-c]', "(a(b)())", "(a"),
        (r'root ::= "\u00e9\x41\"\t" [\u4e00-\u9fff/\]\-]{2} [^a] .', 'éA"\t中]b\n', 'éA"\t中]a\n'),
        ('root ::= digits "1" ( | "!")\ndigits ::= [0-9]+', "211", "12"),
        ("root ::= [a^-]+", "a^-", "b"),
    ],
)
def test_lark_and_gbnf_grammars_mean_what_they_say(model, grammar, allowed, refused):
    compiled = model.compile("grammar", grammar)
    assert model.allows(compiled, allowed)
    assert not model.allows(compiled, refused)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", "{", "not valid JSON"),
        ("json", [], "written as an object"),
        ("json", {"type": "text"}, "Invalid type: text"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 2}, "no value was found"),
        ("json", {"oneOf": [{}, {}]}, "no value was found"),
        ("json", {"required": "a"}, "required must be a list of strings"),
        ("json", {"minLength": -1}, "minLength must be a whole number"),
        ("json", {"properties": {"a": "string"}}, "must be an object or a boolean"),
        ("json", {"pattern": r"(a)\1"}, "backreference"),
        ("json", {"pattern": "(a"}, "unclosed group"),
        ("json", {"pattern": "(?<!ab)c"}, "more than one character"),
        ("json", {"pattern": "(" * 50_000}, "too deep"),
        ("json", {"pattern": "a?" * 20_000}, "optional items in a row"),
        ("json", {"const": "\ud83d"}, "surrogate"),
        ("json", {"$ref": "other.json"}, "another document"),
        ("json", {"$ref": "#/$defs/absent"}, "absent"),
        ("json", {"$ref": "#"}, "leads back to itself"),
        ("json", {"description": "x" * 1_000_000}, "limit is 1000000"),
        ("json", '{"items":' * 100 + "{}" + "}" * 100, "more than 100 levels"),
        ("json", "[" * 100_000, "more than 100 levels"),
        ("json", chain(5000, 1), "more than 1500 levels"),
        ("json", {"properties": dict.fromkeys(map(str, range(1501)), True)}, "1501 optional"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(" * 5000, "unclosed group"),
        ("regex", "(?=a)", "look-around"),
        ("regex", r"[^\s\S]", "no text satisfies it"),
        ("regex", "\ud83d", "surrogate"),
        ("regex", "", "not empty"),
        ("regex", "a?" * 20_000, "optional items in a row"),
        ("regex", "(a|)" * 40_000, "too long to compile"),
        ("choice", [], "one or more strings"),
        ("choice", ["a", 1], "one or more strings"),
        ("grammar", "start: a\na: other", 'line 2, column 4: unknown name: "other"'),
        ("grammar", 'start: start "a"', "no text satisfies it"),
        ("grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "no value"),
        ("grammar", "root ::= " + '"a"? ' * 3000, "optional items in a row"),
        ("grammar", rules(20_000), "more than 1500 rules"),
        ("grammar", "root ::= other", "'other' is not defined"),
        ("grammar", 'main ::= "a"', "'root' is not defined"),
        ("grammar", 'root ::= "a"\nroot ::= "b"', "defined twice"),
        ("grammar", 'root ::= "a"\nb ::= "b', "on line 2"),
        ("grammar", r"root ::= [\d]", "not an escape"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(model, kind, value, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        model.compile(kind, value)
    assert refusal.value.field == "format"
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", chain(400, 1)),
        ("json", chain(13, 90)),
        ("grammar", rules(MAX_RULES_AND_GROUPS - 2)),
        ("grammar", rules(MAX_RULES_AND_GROUPS - 2, "R")),
    ],
    ids=["references", "nested references", "rules", "terminals"],
)
def test_the_deepest_grammars_within_the_limits_fit_the_stack_of_a_thread(model, kind, value):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.compile, kind, value).result()


def test_the_widest_object_within_the_limits_can_be_written(model):
    schema = {"type": "object", "properties": {f"k{n}": {} for n in range(MAX_OPTIONAL_KEYS)}}
    grammar = model.compile("json", schema | {"additionalProperties": True})
    assert json.loads(model.write(grammar, 0, start='{"k0": 1,'))["k0"] == 1


def test_checks_index_only_bytes_and_the_special_tokens_that_a_worker_sees(tokenizer_json):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_json))
    tokenizer.add_tokens(["<think>", "<a b>", "[THINK]", "<open", "plainword"])
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    real, described = LLTokenizer(tokenizer.to_str(), slices=[]), describe_vocabulary(tokenizer)
    specials = {real.decode_str([t]): t for t in range(real.vocab_size) if real.is_special_token(t)}
    assert described.specials == specials
    vocabulary = ByteVocabulary(described)
    assert len(vocabulary.tokens) == real.vocab_size
    assert sum(map(bool, vocabulary.tokens)) == 257 + len(specials)


def test_a_grammar_may_name_the_models_special_tokens_and_no_others(model):
    assert model.compile("grammar", 'start: "a" <|im_start|> <[49151]>')
    for token, cause in (("<absent>", "unknown special token"), ("<[49152]>", "too large")):
        with pytest.raises(InvalidRequest, match=cause):
            model.compile("grammar", f"start: {token}")


def test_llguidance_is_not_imported_until_a_grammar_is_needed():
    script = (
        "import sys, tokenmill_frontend.chat.parsers.plan as parsers;"
        "parsers.GrammarCompiler(None); assert 'llguidance' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("request_", "names", "several"),
    [
        ({"tool_choice": "required"}, set(SCHEMAS), True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, set(SCHEMAS), False),
        *(({"tool_choice": NamedTool(name)}, {name}, False) for name in SCHEMAS),
    ],
)
def test_forced_calls_are_valid_with_no_parser_and_a_random_model(model, request_, names, several):
    plan = model.plan(tools=TOOLS, **request_)
    called, counts = set(), set()
    for seed in range(20):
        thought, content, calls, cut_off = parse(plan, model.write(plan.grammar, seed))
        assert (thought, content, cut_off) == ("", "", False)
        counts.add(len(calls))
        for name, arguments in calls:
            called.add(name)
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            assert name != "get_time" or arguments == "{}"
    assert called == names
    assert min(counts) == 1 and (max(counts) > 1) == several


def test_a_model_cannot_repeat_a_required_call_for_ever(model):
    grammar = model.plan(tools=TOOLS, tool_choice="required").grammar
    call = {"name": "get_time", "arguments": {}}
    assert model.allows(grammar, json.dumps([call] * 32))
    assert not model.allows(grammar, json.dumps([call] * 33))


def test_a_forced_call_that_is_cut_off_is_reported(model):
    plan = model.plan(tools=TOOLS, tool_choice="required")
    text = '[{"name": "add_person", "arguments": {"name": "Ada", "age": 36}}]'
    for cut in ("length", "stop"):
        for end in range(len(text)):
            _, content, _, cut_off = parse(plan, text[:end], cut)
            assert (content, cut_off) == ("", end < len(text) - 2)
    assert parse(plan, text[:-14], "length")[2] == [["add_person", '{"name": "Ada"']]
    assert parse(plan, text[:-16], "stop")[2] == [["add_person", '{"name": "Ad"}']]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"type": "string"}, 'the type "object"'), ({"$ref": "#/absent"}, "absent")],
)
def test_a_tool_that_cannot_be_enforced_is_named(model, parameters, cause):
    tools = [*TOOLS, Tool("odd", parameters)]
    with pytest.raises(InvalidRequest, match=f"'odd'.*{cause}") as refusal:
        model.plan(tools=tools, tool_choice="required")
    assert refusal.value.field == "tools"


CALLS = {
    "hermes": '<tool_call>\n{"name": "add_person", "arguments": {"age": 3}}\n</tool_call>',
    "llama3_json": '{"name": "add_person", "parameters": {"age": 3}}',
    "llama3_json tagged": '<|python_tag|>{"name": "add_person", "parameters": {"age": 3}}',
    "mistral": '[TOOL_CALLS][{"name": "add_person", "arguments": {"age": 3}, "id": "a1b2c3d4e"}]',
    "mistral named": '[TOOL_CALLS]add_person[ARGS]{"age": 3}',
    "pythonic": "[add_person(age=3)]",
    "qwen3_coder": "<tool_call>\n<function=add_person>\n<parameter=age>\n3\n</parameter>\n"
    "</function>\n</tool_call>",
}
ANSWERS = [
    ("json_object", None, '{"name": "get_time"}'),
    ("json_object", None, json.dumps({"a": CALLS["pythonic"], "b": {"name": "get_time"}})),
    ("json", PERSON, '{"name": "Ada", "age": 36}'),
    ("json", {"type": "array"}, '[true, {"name": "get_time", "parameters": {}}]'),
    ("choice", ["yes", "[no]", "<none>"], "[no]"),
    ("regex", "[a-z ]+", "yes "),
]


@pytest.fixture(scope="module")
def model_with_call_tokens(tokenizer_json, tmp_path_factory):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_json))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"])
    path = tmp_path_factory.mktemp("caller") / "tokenizer.json"
    tokenizer.save(str(path))
    return Model(path)


@pytest.fixture(params=["model", "model_with_call_tokens"])
def caller(request):
    return request.getfixturevalue(request.param)


def plan_with_tools(model, writer, constraint, reasoning=None, **request):
    config = FrontendConfig(
        enable_auto_tool_choice=True, tool_call_parser=writer.split()[0], reasoning_parser=reasoning
    )
    constraint = Constraint("format", *constraint)
    return plan_reply(
        config, model.compiler, prompt="", tools=TOOLS, constraint=constraint, **request
    )


@pytest.mark.parametrize("writer", CALLS)
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_tools_with_a_constraint_allow_a_call_or_an_answer(caller, writer, thought):
    start, call = f"<think>{thought}</think>\n\n" if thought else "", CALLS[writer]
    for *constraint, answer in ANSWERS:
        plan = plan_with_tools(caller, writer, constraint, "qwen3" if thought else None)
        assert caller.allows(plan.grammar, start + answer)
        assert parse(plan, start + answer) == (thought, answer, [], False)
        assert caller.allows(plan.grammar, start + call)
        assert parse(plan, start + call) == (thought, "", [["add_person", '{"age": 3}']], False)
        for refused in ("Hello!", f"Sure. {call}", f"{call} Done.", answer + call):
            assert not caller.allows(plan.grammar, start + refused), refused
    assert not caller.allows(plan.grammar, start + call.replace("add_person", "absent"))
    assert not any(parse(plan, start + call[:end], "length")[1] for end in range(len(call)))


@pytest.mark.parametrize("writer", sorted(CALLS.keys() - {"qwen3_coder"}))
def test_a_random_model_with_tools_and_a_constraint_writes_whole_calls(model, writer):
    model = copy.copy(model)
    model.likely = [*model.likely, *(model.tokenizer.tokenize_str(c)[0] for c in ")='")]
    plan = plan_with_tools(model, writer, ("choice", ["yes"]), parallel_tool_calls=False)
    start = CALLS[writer][: CALLS[writer].index("3")]
    for seed in range(3):
        _, content, ((name, arguments),), cut_off = parse(
            plan, model.write(plan.grammar, seed, start)
        )
        assert (content, name, cut_off) == ("", "add_person", False)
        assert "age" in json.loads(arguments)


@pytest.mark.parametrize("parallel", [True, False])
def test_calls_beside_a_constraint_are_parallel_only_if_they_may_be(model, parallel):
    plan = plan_with_tools(model, "hermes", ("json_object",), parallel_tool_calls=parallel)
    assert model.allows(plan.grammar, CALLS["hermes"])
    assert model.allows(plan.grammar, f"{CALLS['hermes']}\n{CALLS['hermes']}") == parallel


def test_a_constraint_follows_the_channel_of_a_continued_message(thinker):
    constraint = Constraint("format", "choice", ["yes"])
    for continued, text in (("<think>Let me", " see.</think>\n\nyes"), ("I say ", "yes")):
        plan = thinker.plan("deepseek_r1", continued, continued=continued, constraint=constraint)
        assert thinker.allows(plan.grammar, text) and parse(plan, text)[1] == "yes"
        assert thinker.allows(plan.grammar, "yes") == (text == "yes")


@pytest.mark.parametrize(
    ("parser", "prompt", "allowed", "refused"),
    [
        ("qwen3", "", ["<think>{a\n</think>\n\nyes", "yes"], ["a</think>\n\nyes", "<think>yes"]),
        ("qwen3", "<think>\n", ["a</think>\n\nyes", "</think>\n\nyes"], ["yes"]),
        ("qwen3", "</think>\n\n", ["yes"], ["<think>a</think>\n\nyes"]),
        ("deepseek_r1", "", ["<think>a</think>\n\nyes", "a</think>\n\nyes"], ["yes"]),
        ("deepseek_r1", "<think>\n", [], ["</think>\n\nmaybe", "</think>a</think>\n\nyes"]),
    ],
)
def test_a_grammar_binds_only_what_follows_the_thought(thinker, parser, prompt, allowed, refused):
    plan = thinker.plan(parser, prompt, constraint=Constraint("format", "choice", ["yes", "no"]))
    for text in allowed:
        assert thinker.allows(plan.grammar, text)
        assert parse(plan, text)[1] == "yes"
    for text in refused:
        assert not thinker.allows(plan.grammar, text)


def test_a_closing_tag_in_pieces_cannot_smuggle_text_into_the_answer(thinker):
    plan = thinker.plan("deepseek_r1", constraint=Constraint("format", "choice", ["yes"]))
    assert not thinker.allows(plan.grammar, "</", "think>", "free text", "</think>", "\n\nyes")


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\n{1,2}a", r"\n{1,2}a"),
        ("grammar", 'start: thought "b"\nthought: "a"\n%ignore " "', " *a *b *"),
        ("json", ORDER | {"type": "object"}, r'\{"pet": ?(true|false)\}'),
    ],
)
def test_the_answer_after_a_thought_is_exactly_what_was_demanded(thinker, kind, value, pattern):
    plan = thinker.plan("qwen3", constraint=Constraint("format", kind, value))
    for seed in range(4):
        text = thinker.write(plan.grammar, seed, start="<think>Hm.</think>")
        thought, content, _, _ = parse(plan, text)
        assert thought == "Hm." and re.fullmatch(pattern, content)


def test_a_forced_call_follows_the_thought(thinker):
    plan = thinker.plan("deepseek_r1", tools=TOOLS, tool_choice=NamedTool("get_time"))
    text = thinker.write(plan.grammar, 0, start="[Hm.]</think>")
    assert parse(plan, text) == ("[Hm.]", "", [["get_time", "{}"]], False)


def test_json_can_be_made_compact_and_closed(model):
    schema = {"patternProperties": {"^x": {"type": "null"}}}
    plain, compact, closed = (
        model.compiler.compile(Constraint("format", "json", schema, **options))
        for options in ({}, {"compact": True}, {"closed": True})
    )
    assert model.allows(plain, '{"x": null, "y": 1}')
    assert model.allows(compact, '{"x":null,"y":1}') and not model.allows(compact, '{"x": null}')
    assert model.allows(closed, '{"x": null}') and not model.allows(closed, '{"y": 1}')


def test_a_grammar_process_is_reused_replaced_when_killed_and_ended_with_its_compiler():
    def started():
        return set(psutil.Process().children()) - others

    others = set(psutil.Process().children())
    compiler = GrammarCompiler(tokenizers.Tokenizer(tokenizers.models.BPE()))
    assert not started()
    for regex in "ab":
        compiler.compile(Constraint("format", "regex", regex))
    [first] = started()
    first.kill()
    assert "/c/" in compiler.compile(Constraint("format", "regex", "c"))
    [second] = started()
    assert second != first
    compiler.close()
    assert not started()


@pytest.mark.parametrize("kills", [1, 2])
def test_a_compile_outlives_one_process_that_was_started_for_it(monkeypatch, kills):
    start, started = process_pool._start, []

    def start_and_kill():
        started.append(process := start())
        if len(started) <= kills:
            process.kill()
        return process

    monkeypatch.setattr(process_pool, "_start", start_and_kill)
    compiler = GrammarCompiler(tokenizers.Tokenizer(tokenizers.models.BPE()))
    with pytest.raises(RuntimeError, match="status -9") if kills > 1 else contextlib.nullcontext():
        assert "/a/" in compiler.compile(Constraint("format", "regex", "a"))
    compiler.close()
    assert len(started) == 2


def test_the_schemas_of_forced_tools_share_one_grammar_and_keep_their_own_references(model):
    grammar = model.plan(tools=TOOLS, tool_choice="required").grammar
    assert len(json.loads(grammar)["grammars"]) == 1
    call = '[{"name": "order \\"é\\"", "arguments": {"pet": %s}}]'
    assert model.allows(grammar, call % "true") and not model.allows(grammar, call % '"cat"')


def test_a_clients_names_and_ignored_text_stay_out_of_its_schema(model):
    lark = 'start: r0 T0\nr0: %json {"const": [1]}\nT0: "!"\n%ignore "_"'
    grammar = model.compile("grammar", lark)
    assert model.allows(grammar, "[1]_!") and not model.allows(grammar, "[_1]!")
