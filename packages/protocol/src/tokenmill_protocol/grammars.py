"""What frontends and workers agree on about grammars."""

from typing import Any

MASK_LIMITS: dict[str, Any] = {
    "step_lexer_fuel": 4_000_000,
    "max_items_in_row": 10_000,
    "step_max_items": 500_000,
}
"""llguidance's limits on the work for one mask. Its defaults would end a reply halfway under a
pattern with look-aheads, a set of strings or a union of wide objects."""
