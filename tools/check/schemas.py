"""Check structured outputs on a folder of JSON schemas, such as JSONSchemaBench.

    python -m tools.check.schemas FOLDER --sample 1000

A file holds a schema, or an object with a `schema` and `tests`, each with `data` and `valid`. It
counts the schemas that are refused, the labelled instances that get the wrong verdict, and the
random walks through a grammar that the `jsonschema` package finds invalid. It fails if an invalid
instance is allowed.
"""

import argparse
import contextlib
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support.schema_oracle import ByteModel, Grammar, NoVerdict, Oracle, Stuck
from tokenmill_protocol.validation import InvalidRequest

_ORDER = "rejected for the order of their keys"
_UNLISTED = "rejected for a key that is not listed"
_OTHERWISE = "rejected otherwise"


@dataclass
class Tally:
    verbose: bool
    counts: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)

    def note(self, what: str, path: Path, detail: str) -> None:
        self.counts[what] += 1
        if self.verbose or what.endswith("allowed"):
            print(f"{path.name}: {what}: {detail[:300]}", flush=True)


def check(path: Path, model: ByteModel, walks: int, seed: int, tally: Tally) -> None:
    schema = json.loads(path.read_text(encoding="utf-8"))
    tests = []
    if isinstance(schema, dict) and "schema" in schema and "type" not in schema:
        schema, tests = schema["schema"], schema.get("tests", [])
    tally.counts["schemas"] += 1
    try:
        grammar = model.compile(schema)
    except InvalidRequest as refusal:
        cause = str(refusal).partition("cannot be enforced: ")[2] or str(refusal)
        tally.causes[re.sub(r"'.*'|\".*\"|\d+", "_", cause.partition("\n")[0])[:80]] += 1
        tally.note("refused", path, cause)
        return
    for test in tests:
        label = "valid" if test["valid"] else "invalid"
        tally.counts[f"{label} instances"] += 1
        text = json.dumps(test["data"], ensure_ascii=False)
        end = grammar.rejects_at(text)
        if end is None and not test["valid"]:
            tally.note("invalid instances allowed", path, test.get("rust_error") or text)
        elif end is not None and test["valid"]:
            what = _why_rejected(model, grammar, schema, test["data"])
            tally.note(what, path, f"at the end of {text[:end][-120:]}")
    for outcome, detail in _walks(grammar, schema, walks, random.Random(f"{seed} {path.name}")):
        tally.counts["walks"] += 1
        if outcome:
            tally.note(outcome, path, detail)


def _why_rejected(model: ByteModel, grammar: Grammar, schema: Any, value: Any) -> str:
    """Try the instance with its keys in the schema's order, and then under open objects too."""
    orders: list[list[str]] = []

    def opened(node: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(node.get("properties"), dict) or "unevaluatedProperties" in node:
            return node
        orders.append(list(node["properties"]))
        return {"additionalProperties": True} | node

    def ordered(node: dict[str, Any]) -> dict[str, Any]:
        order = max(orders, key=lambda keys: len(node.keys() & keys), default=[])
        return {key: node[key] for key in order if key in node} | node

    open_schema = json.loads(json.dumps(schema), object_hook=opened)
    values = value, json.loads(json.dumps(value), object_hook=ordered)
    texts = [json.dumps(each, ensure_ascii=False) for each in values]
    if grammar.allows(texts[1]):
        return _ORDER
    with contextlib.suppress(InvalidRequest):
        if any(map(model.compile(open_schema).allows, texts)):
            return _UNLISTED
    return _OTHERWISE


def _walks(
    grammar: Grammar, schema: Any, count: int, rng: random.Random
) -> Iterator[tuple[str, str]]:
    oracle = Oracle(schema)
    for _ in range(count):
        try:
            text = grammar.walk(rng)
            if text is None:
                yield "walks too long to finish", ""
            else:
                fault = oracle.fault(text)
                yield ("invalid walks allowed", fault) if fault else ("", "")
        except Stuck as error:
            yield "walks that got stuck", str(error)
        except NoVerdict as error:
            yield "walks that jsonschema cannot judge", str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="how many files to take; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--walks", type=int, default=3, help="for each schema")
    parser.add_argument("--verbose", action="store_true", help="name every refusal and rejection")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.json"))
    if not paths:
        parser.error(f"{options.folder} has no .json files")
    if options.sample:
        paths = random.Random(options.seed).sample(paths, min(options.sample, len(paths)))
    model, tally = ByteModel(), Tally(options.verbose)
    for path in paths:
        check(path, model, options.walks, options.seed, tally)
    rows = {
        "schemas": ["refused"],
        "invalid instances": ["invalid instances allowed"],
        "valid instances": [_ORDER, _UNLISTED, _OTHERWISE],
        "walks": [
            "invalid walks allowed",
            "walks that got stuck",
            "walks too long to finish",
            "walks that jsonschema cannot judge",
        ],
    }
    counts = tally.counts
    for total, parts in rows.items():
        print(f"{counts[total]:6} {total}")
        for part in parts:
            print(f"{counts[part]:6}   {part} ({counts[part] / max(1, counts[total]):.2%})")
    for cause, count in tally.causes.most_common():
        print(f"{count:6} refused: {cause}")
    sys.exit(bool(counts["invalid instances allowed"] or counts["invalid walks allowed"]))


if __name__ == "__main__":
    main()
