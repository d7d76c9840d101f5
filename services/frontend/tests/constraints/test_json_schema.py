"""Checks the grammars of schemas, byte by byte, against `jsonschema`, pydantic and `re`."""

import calendar
import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import math
import pathlib
import random
import re
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support.schema_oracle import ByteModel, Oracle
from tokenmill_protocol.validation import InvalidRequest

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def model():
    return ByteModel()


def seeds(count):
    """The first seed is a quick test, and the others are slow ones."""
    return [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, count))]


def spell(value):
    return json.dumps(value, ensure_ascii=False)


def walks(grammar, count):
    rng = random.Random(0)
    return list(filter(None, (grammar.walk(rng) for _ in range(count))))


def compile_or_none(model, schema):
    try:
        return model.compile(schema)
    except InvalidRequest as refusal:
        assert "no value was found" in str(refusal), schema
        return None


def of_objects(**keywords):
    return {"type": "object", **keywords}


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string", "format": "path"}, ["a b"], [1]),
        ({"type": "string", "format": "regex"}, [r"^(a|[b-])+\d{2}$"], ["*", "(", "\\", "[z-a]"]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, 0.0, -0.0]),
        ({"type": "number", "minimum": 0, "maximum": 2}, [1e-5, 1.5e-7], [1e16]),
        ({"type": "number", "exclusiveMinimum": 0}, [1e-30, 1 / 3], [-1]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.5], [0, -0.0, -0.51]),
        ({"type": "number", "maximum": 3.4028235e38}, [3.4028235e38, -1e300, 7], [3.4028236e38]),
        ({"type": "number", "maximum": 1.797e308}, [1.797e308, 0.5], [1.7976e308]),
        ({"type": "number", "minimum": 1e-300, "maximum": 1e-299}, [5e-300], [0, 2e-299]),
        ({"type": "integer", "minimum": 2**63, "maximum": 2**64 - 1}, [2**64 - 1], [2**64, 1]),
        ({"enum": [2**53 + 1]}, [2**53 + 1], [2**53]),
        ({"type": "number", "multipleOf": 0.01}, [0.07, 3], [0.001]),
        ({"type": "integer", "multipleOf": 7, "minimum": 1}, [7, 7 * 10**9], [0, 8]),
        ({"oneOf": [{"type": "number"}, INTEGER]}, [1.5], [1, 1.0]),
        (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (DRAFT_7 | {"items": [STRING], "additionalItems": False}, [["a"], []], [["a", "b"], [1]]),
        (DRAFT_7 | of_objects(dependencies={"a": ["b"]}), [{"b": 1}, {"a": 2, "b": 1}], [{"a": 1}]),
        (
            of_objects(
                patternProperties={"^x": INTEGER}, additionalProperties=False, minProperties=2
            ),
            [{"xa": 1, "xb": 2}, {"x1": 1, "x2": 1, "x3": 1}],
            ['{"xa": 1, "xa": 2}', {"xa": 1}],
        ),
        (
            of_objects(additionalProperties=INTEGER, minProperties=2),
            [{"name": 1, "age": 2}],
            ['{"a": 1, "a": 2}', r'{"a": 1, "\u0061": 2}'],
        ),
        (
            of_objects(properties={"a": INTEGER}, additionalProperties=STRING),
            [{"a": 1, "b": ""}],
            ['{"a": 1, "a": ""}', r'{"\u0061": ""}'],
        ),
        (
            of_objects(propertyNames={"enum": ["a", "b"]}, additionalProperties=INTEGER),
            [{}, {"b": 1, "a": 2}],
            [{"c": 1}, '{"a": 1, "a": 2}'],
        ),
        (
            of_objects(properties=dict.fromkeys("abc", INTEGER), minProperties=2, maxProperties=2),
            [{"a": 1, "c": 2}],
            [{"a": 1}, {"a": 1, "b": 2, "c": 3}],
        ),
        (set_of({"enum": [1, "1", True, None]}), [[True, 1, None, "1"]], [[1, 1], [1, 1.0]]),
        (set_of(STRING, minItems=2), [["red", "green", "blue"], ["id1", "id2"]], [["a", "a"]]),
        (
            set_of(STRING),
            [["cat", "cow", "goat", "calf"], ["apple", "avocado", "banana", "blueberry"]],
            [["cat", "cow", "cat"], ["", ""]],
        ),
        (set_of(INTEGER), [[1, 59], [-1, -59, 1]], [[59, 1, 59]]),
        (
            set_of(INTEGER | {"minimum": 1, "maximum": 200}),
            [[59, 1, 117], [184, 1, 62, 63, 64], list(range(1, 201))],
            [[1, 2, 2], [*range(1, 201), 200]],
        ),
        (set_of({"type": "number"}), [[1, 2, 3.5], [0.1, 0.2]], [[1, 1.0], "[0, -0.0]"]),
        (set_of({"enum": list(range(300))}), [[0, 63, 299]], [[299, 299]]),
        (
            set_of(of_objects(properties={"id": INTEGER, "on": {"type": "boolean"}})),
            [[{"id": 1, "on": True}, {"id": 2, "on": True}, {}]],
            [[{"id": 1}, {"id": 1}], [{}, {}]],
        ),
        (
            {"type": "array", "contains": INTEGER, "maxContains": 2},
            [["a", 1], [1, None, 2]],
            [[], ["a"], [1, 2, 3], [1, 2, 3.0]],
        ),
        (
            of_objects(
                properties={"kind": {"enum": ["a", "b"]}, "n": INTEGER},
                required=["kind"],
                **{"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["n"]}},
            ),
            [{"kind": "a", "n": 1}, {"kind": "b"}, {"kind": "b", "n": 1}],
            [{"kind": "a"}],
        ),
        (
            of_objects(
                properties=dict.fromkeys("ab", INTEGER),
                oneOf=[{"required": ["a"]}, {"required": ["b"]}],
            ),
            [{"a": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        (
            of_objects(allOf=[{"properties": {"a": INTEGER}}], unevaluatedProperties=STRING),
            [{"a": 1, "b": ""}],
            [{"b": 1}],
        ),
        ({"pattern": "a", "minLength": 1, "maxLength": 0}, [1], ["", "a"]),
        (DRAFT_7 | {"prefixItems": [{}], "items": INTEGER}, [[1, 2]], [["a"]]),
        (STRING | {"pattern": r"^.+(?<!\.git)$"}, ["a.gi", "a.git/"], ["a.git"]),
        ({"type": "string", "not": {"enum": ["a", "\n"]}}, ["", "ab"], ["a", "\n", r'"\u000a"']),
    ],
    ids=lambda value: spell(value)[:50],
)
def test_a_schema_allows_and_refuses_what_it_says(model, schema, allowed, refused):
    grammar, oracle = model.compile(schema), Oracle(schema)
    for value in allowed:
        assert grammar.allows(spell(value)), value
    for value in refused:
        is_text = isinstance(value, str) and value[:1] in ("{", "[", '"') and value != "[z-a]"
        assert not grammar.allows(value if is_text else spell(value)), value
    for text in walks(grammar, 6):
        assert oracle.fault(text) is None, text


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel, frozen=True):
    kind: Literal["dog", "pup"] = "dog"
    name: str = ""


class Tree(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None = None
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (decimal.Decimal, "-1.50"),
        (pydantic.condecimal(max_digits=5, decimal_places=2), "123.45"),
        (pathlib.Path, "a/b"),
        (pydantic.SecretStr, "x"),
        (bytes, "x"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-02-29T10:00:00Z"),
        (datetime.time, "10:00:00Z"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (set[Colour], ["blue", "red"]),
        (frozenset[int], [3, 1, 2]),
        (set[Cat], [{"lives": 1}, {"lives": 2}]),
        (set[tuple[bool, Colour]], [[True, "red"], [True, "blue"]]),
        (dict[Colour, int], {"blue": 1, "red": 2}),
        (dict[Literal["a", "b"], int], {"a": 1}),
        (dict[pydantic.constr(max_length=2), int], {"ab": 1}),
        (Literal["a", 1, None] | Literal[True], True),
        (tuple[int, str], [1, "a"]),
        (pydantic.confloat(gt=0, lt=1), 0.25),
        (Tree, {"pet": {"kind": "pup"}, "children": [{"pet": {"kind": "cat", "lives": 1}}]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_pydantic_reads_what_is_written_under_its_own_schema(model, annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    grammar, oracle = model.compile(adapter.json_schema()), Oracle(adapter.json_schema())
    assert grammar.allows(spell(example))
    for text in walks(grammar, 10):
        assert oracle.fault(text) is None, text
        if "Decimal" not in str(annotation):  # Its schema allows more than it reads.
            adapter.validate_json(text)


def test_a_pattern_that_rules_out_a_zone_makes_a_time_local(model):
    def grammar(name, pattern):
        return model.compile(STRING | {"format": name, "pattern": pattern})

    assert grammar("time", r"^\d\d:\d\d$").allows('"10:30"')
    assert not grammar("time", r"^\d\d:\d\d").allows('"10:30"')
    local = grammar("date-time", r"^[\d-]+T\d\d:\d\d$")
    assert local.allows('"2024-02-29T10:30"') and not local.allows('"2023-02-29T10:30"')


@pytest.mark.parametrize("name", ["date", "date-time"])
def test_only_real_dates_are_allowed(model, name):
    grammar = model.compile({"type": "string", "format": name})
    years = (0, 4, 1900, 2000, 2023, 2024, 2100)
    for year, month, day in itertools.product(years, (0, 1, 2, 4, 12, 13), (0, 28, 29, 30, 31, 32)):
        real = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        text = f"{year:04}-{month:02}-{day:02}{'T23:59:59Z' * (name != 'date')}"
        assert grammar.allows(spell(text)) == real, text


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a-b.]*[ab]@(a\.)*b$",
        r"^(?=.{1,3}\.?$)a+(\.b)*\.?$",
        r"^a(?:b|(?!.*b)(?=\.|@a)\.?(@(?=a)a*)?)$",
        r"^$|^(?:[ab]{2})*(?:a@)?$",
        r"^((?!ab).)*$",
        r"^(?!-)[ab-]{1,3}(?<!-)(\.(?!-)[ab-]+(?<!-))*$",
        r"\bab\b|a\B",
        r"(^|\.)a($|@)",
        r"(?m)^a{,2}b$",
        r"(?!^a$)^(?i:A|[^\W])+$",
        r'^[^a]"?\\*$',
        r"^[\s\S]\n?[\w\W]$",
    ],
)
def test_a_pattern_and_its_negation_agree_with_re(model, pattern):
    matching = model.compile(STRING | {"pattern": pattern})
    others = model.compile(STRING | {"not": {"pattern": pattern}})
    rng = random.Random(0)
    texts = {"".join(rng.choices('aaabb.@-"\\\n', k=rng.randrange(5))) for _ in range(120)}
    texts |= {json.loads(text) for grammar in (matching, others) for text in walks(grammar, 8)}
    for text in sorted(texts):
        found = bool(re.search(pattern, text))
        verdicts = matching.allows(spell(text)), others.allows(spell(text))
        # ECMAScript and Python may disagree on the rest, and then neither grammar has the text.
        agreed = text.isascii() and not text.endswith("\n") and "\r" not in text
        assert verdicts == (found, not found) or not (agreed or any(verdicts)), text


def test_no_word_character_of_pythons_passes_for_another_character(model):
    grammar = model.compile(STRING | {"pattern": r"^\W*$"})
    words = re.findall(r"\w", "".join(map(chr, range(0x32000))))
    edges = [c for a, c in itertools.pairwise(words) if ord(c) != ord(a) + 1]
    assert not any(grammar.allows(spell(word)) for word in edges[::3])
    assert grammar.allows(spell("!¿。😀"))


BOUNDS = [
    0,
    -0.0,
    1,
    7,
    10,
    99,
    100,
    0.5,
    0.1,
    0.05,
    19.99,
    1e-7,
    1e-300,
    2**53 + 1,
    1e23,
    1.797e308,
]


@pytest.mark.parametrize("seed", seeds(4))
def test_numbers_are_within_random_bounds(model, seed):
    rng = random.Random(seed)
    for _ in range(25):
        low, high = sorted(rng.choice(BOUNDS) * rng.choice((1, 1, -1)) for _ in range(2))
        schema = {"type": rng.choice(["number", "number", "integer"])}
        for name, bound in (("Minimum", low), ("Maximum", high)):
            if rng.random() < 0.8:
                schema[rng.choice([name.lower(), f"exclusive{name}"])] = bound
        if rng.random() < 0.4:
            schema["multipleOf"] = rng.choice([2, 3, 5, 60, 1000, 0.5, 0.25, 0.1, 0.01, 0.3, 2.5])
        grammar, oracle = compile_or_none(model, schema), Oracle(schema)
        near = [math.nextafter(b, to) for b in (low, high) for to in (-math.inf, math.inf)]
        plain = [0, 1, -1, 6, 30, 98, 0.5, -0.5, 0.75, 0.3, 7.5, 19.98]
        for value in [low, high, *near, *plain]:
            valid, allowed = (
                not oracle.fault(spell(value)),
                grammar and grammar.allows(spell(value)),
            )
            assert valid or not allowed, (schema, value)
            if spell(value) in map(spell, plain):
                assert bool(allowed) == valid, (schema, value)
        edges = ["-0", "-0.0", "0.0", "0." + "9" * 20, "0." + "0" * 400 + "1", "1e-400", "1e400"]
        for text in filter(grammar.allows, edges + walks(grammar, 4)) if grammar else ():
            assert oracle.fault(text) is None, (schema, text)


def test_a_number_near_an_excluded_zero_comes_to_an_end(model):
    grammar = model.compile({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5})
    assert grammar.rejects_at("0." + "0" * 99) < 20
    assert grammar.rejects_at("0.001" + "0" * 99) < 40


VALUES = [None, True, 0, 1, 2, 1.5, "", "a", "ab", "b", [], [1], [1, "a"], {}, {"a": 1}]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def child():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def several():
        return [inner() for _ in range(rng.randint(2, 3))]

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    plain = {
        "type": lambda: rng.choice(["object", "object", "array", "string", "integer", "number"]),
        "enum": lambda: rng.sample(VALUES, 4),
        "required": keys,
        "pattern": lambda: rng.choice(["a", "^a", "^.?b$"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": keys()},
    }
    for end, of in itertools.product(("min", "max"), ("imum", "Length", "Items", "Properties")):
        plain[end + of] = lambda: rng.randrange(3)
    nested = {
        **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], several),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], inner),
        **dict.fromkeys(["items", "contains", "additionalProperties"], child),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        "maxContains": lambda: 1,
        "properties": lambda: {key: child() for key in keys()},
        "patternProperties": lambda: {rng.choice(["^a", "b"]): child()},
        "dependentSchemas": lambda: {"b": inner()},
    }
    chosen = rng.sample(sorted(plain), rng.randrange(3)) + ["type"] * rng.randrange(2)
    if depth > 0:
        chosen += rng.sample([*nested, "oneOf", "not", "properties"], rng.randint(1, 3))
    return {keyword: (plain | nested)[keyword]() for keyword in chosen}


def random_value(rng, depth=2):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {key: random_value(rng, depth - 1) for key in rng.sample("abcd", rng.randrange(4))}
    return rng.choice(VALUES)


@pytest.mark.parametrize("seed", seeds(4))
def test_random_schemas_allow_no_invalid_instance(model, seed):
    rng, allowed = random.Random(seed), 0
    for _ in range(15):
        schema = random_schema(rng, rng.randint(1, 2))
        if grammar := compile_or_none(model, schema):
            oracle, texts = Oracle(schema), [spell(random_value(rng)) for _ in range(20)]
            invalid = [text for text in texts if oracle.fault(text)]
            assert not any(map(grammar.allows, invalid)), schema
            for text in walks(grammar, 4):
                assert oracle.fault(text) is None, (schema, text)
                allowed += 1
    assert allowed > 20


@pytest.mark.parametrize("seed", seeds(2))
def test_no_item_of_a_random_schema_can_come_twice(model, seed):
    rng, pairs = random.Random(seed), 0
    for _ in range(8):
        item = json.loads(spell(random_schema(rng, 1)).replace('{"$ref": "#"}', "{}"))
        item = rng.choice([item, of_objects(properties={"a": item, "b": INTEGER})])
        if one := compile_or_none(model, item):
            grammar = model.compile(set_of(item))
            for first, second in itertools.product(walks(one, 4), repeat=2):
                assert not grammar.allows(f"[{first}, {second}, {first}]"), item
                pairs += grammar.allows(f"[{first}, {second}]")
    assert pairs
