"""SIGTERM and Ctrl-C, as something that the engine's poller can wait for."""

import os
import signal
import sys


def exit_on_signals() -> None:
    """Exit by an exception, so that every `finally` runs and the workers are stopped."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))


class Shutdown:
    """The first signal asks the engine to drain, and a second one ends it at once."""

    def __init__(self, grace_seconds: float) -> None:
        self.grace_seconds = grace_seconds
        self.asked = False
        self._readable, self._writable = os.pipe()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._ask())

    def fileno(self) -> int:
        """Becomes readable with the first signal."""
        return self._readable

    def _ask(self) -> None:
        self.asked = True
        os.write(self._writable, b".")
        exit_on_signals()
