"""The limits on a request that have no flag, and the one wording of a refusal."""

from tokenmill_protocol.validation import InvalidRequest

MAX_NESTING = 128
MAX_MESSAGES = 16_384
MAX_TOOLS = 2048
MAX_TEMPLATE_STEPS = 3_000_000
MAX_TEMPLATE_CHARS = 1 << 26
"""Of any one value that a chat template makes, its output included."""
MAX_SPELLED_TOKENS = 262_144
"""Places where a chat's own text spells a control token."""
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 4096
MAX_BAD_WORDS_CHARS = 131_072
MAX_PHRASE_CHARS = 1024
MAX_CONSTRAINT_CHARS = 1_000_000
MAX_COPIED_BYTES = 32 << 20
"""Each choice is a request of its own, which an engine holds at about ten times its size."""
MAX_SCORED_TOKENS = 131_072
"""Of prompts, at the most alternatives that the server allows. With fewer there is more room."""
MAX_COUNTED_CHARS = 2 << 20
"""For /tokenize, which takes text that does not fit the context."""


def check_echo(characters: int) -> None:
    check_limit("echo", characters, "characters over all choices", MAX_COPIED_BYTES, "Lower n.")


def check_constraint_size(field: str, characters: int) -> None:
    check_limit(field, characters, "characters", MAX_CONSTRAINT_CHARS, "Make it smaller.")


def check_limit(field: str, count: int, unit: str, most: int, way_out: str) -> None:
    if count > most:
        raise InvalidRequest(
            field, f"{field} has {count} {unit}, and the limit is {most}. {way_out}"
        )
