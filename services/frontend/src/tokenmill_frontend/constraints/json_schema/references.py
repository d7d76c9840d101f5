"""Finds what a `$ref` points to, inside one document."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tokenmill_frontend.constraints.json_schema.errors import SchemaError

_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class Document:
    def __init__(self, root: object, id_keywords: tuple[str, ...]) -> None:
        self._id_keywords = id_keywords
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], object] = {("", ""): root}
        self._dynamic_anchors: list[object] = []
        self._index(root, "")

    def resolve(self, schema: dict[str, Any], keyword: str) -> object:
        reference = schema[keyword]
        if not isinstance(reference, str):
            raise SchemaError(f"{keyword} must be a string")
        address, fragment = _locate(self._bases.get(id(schema), ""), reference)
        if (address, "") not in self._named:
            raise SchemaError(
                f"the {keyword} {reference!r} is to another document; copy that into $defs"
            )
        if keyword != "$ref" and self._dynamic_anchors.count(fragment) > 1:
            raise SchemaError(f"the {keyword} {reference!r} has several targets; use $ref")
        try:
            if not fragment.startswith("/"):
                return self._named[address, fragment]
            target: Any = self._named[address, ""]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"the {keyword} {reference!r} points to nothing") from None
        return target

    def _index(self, node: object, base: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        for keyword in self._id_keywords:
            if isinstance(node.get(keyword), str):
                base, fragment = _locate(base, node[keyword])
                self._named.setdefault((base, ""), node)
                self._named.setdefault((base, fragment), node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(node.get(keyword), str):
                self._named.setdefault((base, node[keyword]), node)
        if "$dynamicAnchor" in node or node.get("$recursiveAnchor"):
            self._dynamic_anchors.append(node.get("$dynamicAnchor", ""))
        self._bases[id(node)] = base
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _DATA and isinstance(value, dict | list):
                self._index(value, base)


def _locate(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#") or not reference:  # `urljoin` drops a base such as `urn:a`.
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        raise SchemaError(f"{reference!r} is not a URI") from None
    return address, fragment
