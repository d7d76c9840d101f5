"""Detects an answer that repeats one pattern of tokens again and again."""

from collections import deque

from tokenmill_frontend.generation.sampling_params import RepetitionDetection


class RepetitionDetector:
    def __init__(self, settings: RepetitionDetection) -> None:
        self._repeats = settings.min_count - 1
        self._recent: deque[int] = deque(maxlen=settings.max_pattern_size)
        """The latest tokens, newest first."""
        self._runs = dict.fromkeys(
            range(settings.min_pattern_size or 1, settings.max_pattern_size + 1), 0
        )
        """For each pattern size, how many tokens in a row have equalled the one that far back."""

    def feed(self, token: int) -> bool:
        """Add a token, and return whether the answer now ends with `min_count` equal patterns."""
        found = False
        for size, earlier in enumerate(self._recent, 1):
            if size in self._runs:
                run = self._runs[size] = self._runs[size] + 1 if earlier == token else 0
                found = found or run >= size * self._repeats
        self._recent.appendleft(token)
        return found
