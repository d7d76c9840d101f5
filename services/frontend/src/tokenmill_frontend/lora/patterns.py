"""Matching an adapter's regular expressions against its modules' names, in bounded time.

They mean what they do in Python's `re`, which nothing can interrupt and which holds up every other
thread. So they run in a process of their own, as this module's main, with few imports.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping

# Processor time, so that a busy machine refuses nothing.
_MOST_SECONDS = 0.7
_PLAIN = re.compile(r"\(\.\*\\\.\)\?\([\w.]*?(\w*)\)")


class BadPattern(ValueError):
    pass


def ending_with(pattern: str) -> str:
    """For the names whose last components match it."""
    return rf"(.*\.)?({pattern})"


def match_all(patterns: Iterable[str], names: Iterable[str]) -> Mapping[str, set[str]]:
    """The names that each pattern matches in full."""
    if not (distinct := list(dict.fromkeys(patterns))):
        return {}
    command, question = [sys.executable, "-I", "-S", __file__], json.dumps([distinct, list(names)])
    answer = subprocess.run(command, input=question, capture_output=True, text=True, check=False)
    if answer.returncode == -signal.SIGPROF:
        raise BadPattern(
            f"patterns that take over {_MOST_SECONDS} seconds to match. List the modules by name"
        )
    if answer.returncode != 0:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"status {answer.returncode}"
        raise BadPattern(f"a malformed pattern: {cause}")
    return dict(zip(distinct, map(set, json.loads(answer.stdout)), strict=True))


def _matches(pattern: str, names: list[str]) -> list[str]:
    # Some initialisations give each of a thousand modules a pattern, which is just its name.
    if plain := _PLAIN.fullmatch(pattern):
        last_word = plain[1]
        names = [name for name in names if name.endswith(last_word)]
    return list(filter(re.compile(pattern).fullmatch, names))


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    patterns, names = json.load(sys.stdin)
    try:
        print(json.dumps([_matches(pattern, names) for pattern in patterns]))
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
