"""Stop strings are found however the text is cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from tokenmill_frontend.text.stop_strings import StopStrings

STOPS = st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3)
PIECES = st.lists(st.text("abc\n", max_size=4), max_size=12)


def by_brute_force(stops, pieces, unarmed, include_match):
    text = ""
    for place, piece in enumerate(pieces):
        seen, text = len(text), text + piece
        matches = [
            (start, start + len(stop))
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > seen
        ]
        if matches and place >= unarmed:
            start, end = min(matches)
            return text[: end if include_match else start], text[start:end]
    return text, None


@given(STOPS, PIECES, st.integers(0, 3), st.booleans())
def test_the_text_sent_is_all_that_precedes_the_first_match(stops, pieces, unarmed, include_match):
    finder, sent, match = StopStrings(stops, include_match=include_match), "", None
    for place, piece in enumerate(pieces):
        safe, match = finder.feed(piece, may_stop=place >= unarmed)
        sent += safe
        if match:
            break
    assert (sent + finder.flush(), match) == by_brute_force(stops, pieces, unarmed, include_match)


def test_only_text_that_may_begin_a_stop_string_waits():
    finder = StopStrings(["</end>"], include_match=False)
    sent = [finder.feed(piece)[0] for piece in ("a <", "/e", "gg <<", "b")]
    assert sent == ["a ", "", "</egg <", "<b"]
