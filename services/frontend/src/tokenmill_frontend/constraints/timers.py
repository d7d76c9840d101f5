"""The limits on compiling a grammar, in CPU time, which does not grow with the machine's load.

Each limit has its own timer, whose signal kills the grammar process.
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
    """The limit grows by one second for each this many characters."""
    activity: str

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
            f"it takes too long to {self.activity}. The limit is {self.seconds} s, and 1 s more "
            f"for every {self.chars_per_second} characters. Simplify it"
        )


COMPILING = Timer(signal.ITIMER_VIRTUAL, signal.SIGVTALRM, 0.5, 400_000, "compile")
"""For each call to llguidance."""
TRANSLATING = Timer(signal.ITIMER_PROF, signal.SIGPROF, 2.0, 100_000, "translate")
"""For all the schemas of a grammar."""
