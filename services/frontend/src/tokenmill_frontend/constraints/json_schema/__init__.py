"""Translates a JSON schema to a Lark grammar that allows only valid instances.

`reader` turns keywords into a `formula`. `solver` multiplies a formula out into `shapes`, each of
one JSON type, and `writer` writes their rules. Every step may leave valid instances out where a
grammar cannot be exact, and none may let an invalid one in.

All that runs in the grammar process. The frontend itself only embeds a schema in Lark.
"""

from tokenmill_frontend.constraints.json_schema.embedding import check_schema_size, schema_rule

__all__ = ["check_schema_size", "schema_rule"]
