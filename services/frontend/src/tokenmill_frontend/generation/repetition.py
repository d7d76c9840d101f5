"""Notices an answer that has begun to go round in circles."""

from collections import deque

from tokenmill_frontend.generation.sampling_params import RepetitionDetection


class Repetitions:
    def __init__(self, asked: RepetitionDetection) -> None:
        self._repeats = asked.min_count - 1
        self._recent: deque[int] = deque(maxlen=asked.max_pattern_size)
        """Newest first."""
        self._runs = dict.fromkeys(
            range(asked.min_pattern_size or 1, asked.max_pattern_size + 1), 0
        )
        """For each size, how many tokens in a row have equalled the one that far back."""

    def feed(self, token: int) -> bool:
        """Whether the tokens now end with `min_count` copies of one pattern."""
        found = False
        for size, earlier in enumerate(self._recent, 1):
            if size in self._runs:
                run = self._runs[size] = self._runs[size] + 1 if earlier == token else 0
                found = found or run >= size * self._repeats
        self._recent.appendleft(token)
        return found
