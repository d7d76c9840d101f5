"""Per-sequence sampling state: penalties, banned tokens and grammars."""
