"""Matches an adapter's regular expressions against its modules' names, in bounded time.

PEFT matches them with Python's `re`, which cannot be interrupted and holds the GIL. So the matching
runs in a child process, which runs this file as a script. Keep its imports few.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping

# This is CPU time, so a busy machine does not cause a refusal.
_MAX_SECONDS = 0.7
_PLAIN = re.compile(r"\(\.\*\\\.\)\?\([\w.]*?(\w*)\)")


class BadPattern(ValueError):
    pass


def ending_with(pattern: str) -> str:
    """Return a pattern for the names whose last components match `pattern`."""
    return rf"(.*\.)?({pattern})"


def match_all(patterns: Iterable[str], names: Iterable[str]) -> Mapping[str, set[str]]:
    """Return the names that each pattern matches in full."""
    if not (distinct := list(dict.fromkeys(patterns))):
        return {}
    command, request = [sys.executable, "-I", "-S", __file__], json.dumps([distinct, list(names)])
    result = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if result.returncode == -signal.SIGPROF:
        raise BadPattern(
            f"patterns that take over {_MAX_SECONDS} seconds to match. List the modules by name"
        )
    if result.returncode != 0:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise BadPattern(f"a malformed pattern: {cause}")
    return dict(zip(distinct, map(set, json.loads(result.stdout)), strict=True))


def _matches(pattern: str, names: list[str]) -> list[str]:
    # Some initialisations give each of a thousand modules a pattern, which is just its name.
    if plain := _PLAIN.fullmatch(pattern):
        last_word = plain[1]
        names = [name for name in names if name.endswith(last_word)]
    return list(filter(re.compile(pattern).fullmatch, names))


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
    patterns, names = json.load(sys.stdin)
    try:
        print(json.dumps([_matches(pattern, names) for pattern in patterns]))
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
