"""Starts grammar processes, hands them orders, and explains why one died."""

import contextlib
import signal
import subprocess
import sys
import threading
import weakref

import msgspec

from tokenmill_frontend.constraints.timers import COMPILING, TRANSLATING

MAX_PROCESSES = 4
_MAX_STARTS = 2
"""For one order, so that a process which is killed at work costs no request."""

# The package's `__init__` is skipped: it imports the whole frontend, which takes longer than this.
_PROGRAM = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
package = importlib.util.find_spec("tokenmill_frontend")
sys.modules[package.name] = importlib.util.module_from_spec(package)
from tokenmill_frontend.constraints.grammar_process import main
main()
"""


class Vocabulary(msgspec.Struct):
    size: int
    tokens: dict[int, bytes]
    """One for each byte, and the special ones."""
    specials: list[int]
    eos: int


class Order(msgspec.Struct, frozen=True):
    answer: str
    """Lark, in which `%json` stands for a schema."""
    start: str | None
    """Lark for the whole reply, around `@answer` and `@calls`, if there is more than the answer."""
    calls: str | None
    by_client: bool
    """Whether the client wrote the answer's Lark."""


class Outcome(msgspec.Struct):
    grammar: str = ""
    problem: str = ""


class GrammarProcesses:
    """Starts a process when none is idle. Each ends when its input closes, as at this one's end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._greeting = msgspec.json.encode(vocabulary) + b"\n"
        self._room = threading.Semaphore(MAX_PROCESSES)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._end_idle = weakref.finalize(self, _end_all, self._idle)

    def close(self) -> None:
        """End the idle processes now, and the others when they have answered."""
        with self._lock:
            self._end_idle()

    def carry_out(self, order: Order) -> Outcome:
        line = msgspec.json.encode(order) + b"\n"
        starts = 0
        with self._room:
            while starts < _MAX_STARTS:
                with self._lock:
                    idle = self._idle.pop() if self._idle else None
                process = idle or _start()
                starts += not idle  # An idle one may have been killed long before this order.
                if reply := _ask(process, line if idle else self._greeting + line):
                    self._release(process)
                    return msgspec.json.decode(reply, type=Outcome)
                status = _end(process)
                for timer in (COMPILING, TRANSLATING):
                    if status == -timer.signal:
                        return Outcome(problem=timer.refusal)
                if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
                    return Outcome(problem="it is too deep or too large to compile; simplify it")
        raise RuntimeError(f"A grammar process ended with status {status}.")

    def _release(self, process: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            self._idle.append(process)
            if not self._end_idle.alive:
                _end_all(self._idle)


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is the parent's to handle.
    )


def _ask(process: "subprocess.Popen[bytes]", lines: bytes) -> bytes | None:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(lines)
        process.stdin.flush()
    reply = process.stdout.readline()
    return reply if reply.endswith(b"\n") else None


def _end(process: "subprocess.Popen[bytes]") -> int:
    with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits.
        pass
    return process.wait()


def _end_all(processes: list["subprocess.Popen[bytes]"]) -> None:
    while processes:
        process = processes.pop()
        process.kill()  # A fork of this process may hold its input open.
        _end(process)
