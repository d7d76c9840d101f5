"""Matching the records that an output already has to the lines of the input."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tokenmill.batch.identity import RunIdentity, is_key, is_legacy_key
from tokenmill.batch.input import Line
from tokenmill.batch.records import Record, begins_a_record, key_in, read_record
from tokenmill_config import ConfigError


class StoredRecords:
    """Matches an existing output to the input, changing neither, and raises if they do not match.

    An answer is final, and must be this run's answer to the next line. A line with an error record
    runs again, and the user may have corrected, split or removed it in the meantime.
    """

    def __init__(self, path: Path, lines: Iterator[Line], run: RunIdentity, spool: IO[str]) -> None:
        self.answers = 0
        self.discards = 0
        """The number of error records and damaged ones, apart from a truncated last one."""
        self.whole_bytes = 0
        """The size of the file without a truncated last record."""
        self.errors: dict[int, int] = {}
        """The offset of each error record whose line is unchanged, by the line's index."""
        self.covered = 0
        """The number of lines up to and including the last that has a record."""
        self.model_names: set[str] = set()
        """The `model` values in the answers."""
        self._path, self._lines, self._run = path, lines, run
        # A pipe can be read only once, and its failed lines may be more than memory holds.
        self._spool = spool
        self._next = next(lines, None)
        self._may_skip_lines = False
        """After a record that matches no line, the next answer may be for any later line."""
        if path.is_file():
            with path.open("rb") as stored:
                for text in stored:
                    self._match(text)

    def lines_to_retry(self) -> Iterator[Line]:
        """Return the covered lines that have no answer."""
        self._spool.seek(0)
        return (Line(*json.loads(row)) for row in self._spool)

    def later_lines(self) -> Iterator[Line]:
        if self._next:
            yield self._next
            yield from self._lines

    def _match(self, text: bytes) -> None:
        record = read_record(text)
        if record is None or not is_key(record.key):
            self._match_damaged(text)
        elif record.error:
            self._match_error(record)
        else:
            self._match_answer(record)
        if text.endswith(b"\n"):
            self.whole_bytes += len(text)

    def _match_answer(self, record: Record) -> None:
        if reason := self._run.adopt_answer(record.key):
            raise self._mismatch(reason)
        if (expected := self._next) is None:
            raise self._mismatch("the input ends before it")
        while (
            self._next
            and self._may_skip_lines
            and not self._run.key_matches(record.key, self._next)
        ):
            self._retry(self._next)
        if not (self._next and self._run.key_matches(record.key, self._next)):
            reason = f"it does not answer line {expected.number} of the input"
            reason += " or any later one" * self._may_skip_lines
            if is_legacy_key(record.key):
                reason += " with this model name, --revision, --lora-modules and --seed"
            raise self._mismatch(reason)
        self.answers += 1
        self.model_names.update(filter(None, [record.model_name]))
        self._may_skip_lines = False
        self._advance()

    def _match_error(self, record: Record) -> None:
        self._run.adopt_seed(record.key)
        self.discards += 1
        if self._next and self._run.key_matches(record.key, self._next):
            self.errors[self._next.index] = self.whole_bytes
            self._retry(self._next)
        else:
            self._may_skip_lines = True

    def _match_damaged(self, text: bytes) -> None:
        """Accept the damage that a crash leaves, and raise on anything else rather than delete it.

        A kill truncates the last record, and a power cut leaves NULs for what was not written.
        """
        start, null, rest = text.partition(b"\0")
        key = key_in(start)
        cut_short = bool(null) or not text.endswith(b"\n")
        # Text in UTF-16 has NULs too, so more may follow them only in a file that has records.
        plausible = self.whole_bytes > 0 or not rest.strip(b"\0")
        if not (cut_short and plausible and begins_a_record(start) and self._may_be_ours(key)):
            raise self._mismatch("it is not a record of tokenmill run-batch")
        if key:
            self._run.adopt_seed(key)
        if text.endswith(b"\n"):
            self.discards += 1
            self._may_skip_lines = True

    def _may_be_ours(self, key: str | None) -> bool:
        if key and is_legacy_key(key) and not self.whole_bytes:  # OpenAI's ids look the same.
            return self._next is not None and self._run.key_matches(key, self._next)
        return key is None or is_key(key)

    def _retry(self, line: Line) -> None:
        print(json.dumps([line.number, line.index, line.text]), file=self._spool)
        self._advance()

    def _advance(self) -> None:
        self.covered += 1
        self._next = next(self._lines, None)

    def _mismatch(self, reason: str) -> ConfigError:
        number = self.answers + self.discards + 1
        return ConfigError(
            f"{self._path} exists, and cannot be resumed at its line {number}: {reason}. "
            "Give another --output-file, or delete this one to start again."
        )
