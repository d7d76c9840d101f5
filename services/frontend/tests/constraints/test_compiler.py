"""Each kind of constraint allows exactly what it says, or is refused with the cause."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import tokenizers
from llguidance import LLTokenizer

from tokenmill_frontend.constraints.byte_vocabulary import ByteVocabulary, describe_vocabulary
from tokenmill_frontend.constraints.compiler import Constraint
from tokenmill_frontend.constraints.json_schema.objects import MAX_OPTIONAL_KEYS
from tokenmill_frontend.constraints.lark import MAX_RULES_AND_GROUPS
from tokenmill_protocol.validation import InvalidRequest

from .random_model import ORDER, PERSON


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
        pytest.param("regex", "(a|)" * 40_000, "too long to compile", marks=pytest.mark.slow),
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
        pytest.param("json", chain(13, 90), marks=pytest.mark.slow),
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


def test_json_can_be_made_compact_and_closed(model):
    schema = {"patternProperties": {"^x": {"type": "null"}}}
    plain, compact, closed = (
        model.compiler.compile(Constraint("format", "json", schema, **options))
        for options in ({}, {"compact": True}, {"closed": True})
    )
    assert model.allows(plain, '{"x": null, "y": 1}')
    assert model.allows(compact, '{"x":null,"y":1}') and not model.allows(compact, '{"x": null}')
    assert model.allows(closed, '{"x": null}') and not model.allows(closed, '{"y": 1}')


def test_a_clients_names_and_ignored_text_stay_out_of_its_schema(model):
    lark = 'start: r0 T0\nr0: %json {"const": [1]}\nT0: "!"\n%ignore "_"'
    grammar = model.compile("grammar", lark)
    assert model.allows(grammar, "[1]_!") and not model.allows(grammar, "[_1]!")
