"""The limits on compiling a grammar, in CPU time, which does not grow with the machine's load.

Each has a timer of its own, whose signal ends a grammar process.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import NamedTuple


class Timer(NamedTuple):
    which: int
    signal: int
    seconds: float
    chars_per_second: int
    """A longer text gets a second more for so many characters."""
    work: str

    @contextlib.contextmanager
    def running(self, chars: int) -> Iterator[None]:
        signal.setitimer(self.which, self.seconds + chars / self.chars_per_second)
        try:
            yield
        finally:
            signal.setitimer(self.which, 0)

    @property
    def refusal(self) -> str:
        return (
            f"it takes too long to {self.work}. The limit is {self.seconds} s, and 1 s more for "
            f"every {self.chars_per_second} characters. Simplify it"
        )


COMPILING = Timer(signal.ITIMER_VIRTUAL, signal.SIGVTALRM, 0.5, 400_000, "compile")
"""For each call to llguidance."""
TRANSLATING = Timer(signal.ITIMER_PROF, signal.SIGPROF, 2.0, 100_000, "translate")
"""For all the schemas of a grammar."""
