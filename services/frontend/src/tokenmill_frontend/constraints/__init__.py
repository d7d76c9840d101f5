"""Structured outputs: compiles schemas, regexes and grammars to checked llguidance grammars."""
