"""A batch's output file: a record for each input line, in order. Resuming needs nothing else."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from tokenmill.batch.identity import RunIdentity
from tokenmill.batch.input import Line
from tokenmill.batch.records import Failure, Record, read_record
from tokenmill.batch.resume import StoredRecords
from tokenmill_config import ConfigError

_SPOOLED_IN_MEMORY = 16 * 2**20


class Output:
    """Owns the output file and its lock. No answer is lost, whenever the process is killed.

    Records of new lines are appended. Those of lines that run again go to a journal beside the
    file, and once all are there, a merged copy takes the file's place in one rename. A file that
    cannot be replaced is rewritten, and a kill then costs the time to answer some lines again.
    """

    def __init__(self, path: Path, closing: contextlib.ExitStack) -> None:
        self.statuses = Counter[int]()
        """How many records have each HTTP status, counting the answers of earlier runs."""
        self.first_failure: Failure | None = None
        self.model_names: set[str] = set()
        """The `model` values in the stored answers."""
        self._path, self._closing = path, closing
        self._real = Path(os.path.realpath(path))
        self._journal_path = self._real.parent / f".{self._real.name}.retried"
        self._journal: BinaryIO | None = None
        self._retried: dict[int, int] = {}
        """The offset of each retried line's record in the journal, by the line's index."""
        self._same_errors = 0
        with _writing(path):
            self._file = self._open(path, "ab")
            if path.is_file():
                self._lock(self._file, path)
        self._replaceable = self._real.exists() and os.access(self._real.parent, os.W_OK)
        if path.is_file() and not self._replaceable:
            elsewhere = closing.enter_context(tempfile.TemporaryDirectory())
            self._journal_path = Path(elsewhere, "output.retried")

    def resume(self, lines: Iterator[Line], run: RunIdentity) -> Iterator[Line]:
        """Check the stored records, and yield the lines to run. `write` takes them in order."""
        with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY, "w+") as spool:
            self._stored = stored = StoredRecords(self._path, lines, run, spool)
            self.statuses[200] = stored.answers
            self.model_names = stored.model_names
            if self._path.is_file():
                with _writing(self._path):
                    self._prepare(run)
                yield from (x for x in stored.lines_to_retry() if x.index not in self._retried)
        yield from stored.later_lines()

    def write(self, line: Line, record: Record) -> None:
        self.statuses[record.status] += 1
        self.first_failure = self.first_failure or record.error
        with _writing(self._path):
            if line.index >= self._stored.covered:
                _append(self._file, record.json)
                return
            self._journal = self._journal or self._open(
                self._journal_path, "ab", like=self._stored_at
            )
            self._retried[line.index] = self._journal.tell()
            _append(self._journal, (self._same_error(line, record) or record).json)
            self._merge_if_complete()

    def sync(self) -> None:
        if self._path.is_file():
            with _writing(self._path):
                os.fsync(self._file)

    @property
    def _stored_at(self) -> Path:
        """Where to read the records. /dev/stdout may lead to a replaced or nameless file."""
        return self._real if self._replaceable else self._path

    def _prepare(self, run: RunIdentity) -> None:
        """Drop a truncated last record, and recover the journal of an interrupted retry."""
        if os.fstat(self._file.fileno()).st_size > self._stored.whole_bytes:
            self._file.truncate(self._stored.whole_bytes)
        offsets = _recover_journal(self._journal_path)
        for line in self._stored.lines_to_retry():
            if (offset := offsets.get(run.key(line))) is not None:
                self._retried[line.index] = offset
                self.statuses[200] += 1
        self._merge_if_complete()

    def _same_error(self, line: Line, record: Record) -> Record | None:
        """Return the stored record if it has the same error, to spare the file a rewrite."""
        if not record.error or (offset := self._stored.errors.get(line.index)) is None:
            return None
        with self._stored_at.open("rb") as file:
            earlier = read_record(_line_at(file, offset))
        if earlier is None or earlier.error != record.error:
            return None
        self._same_errors += 1
        return earlier

    def _merge_if_complete(self) -> None:
        stored = self._stored
        if stored.answers + len(self._retried) < stored.covered:
            return
        merged_path = self._journal_path.with_suffix(".merged")
        if not stored.discards == len(self._retried) == self._same_errors:
            merged = self._open(merged_path, "wb", like=self._stored_at)
            self._lock(merged, merged_path)
            for json in self._merged_records():
                _append(merged, json)
            os.fsync(merged)
            if self._replace_with(merged_path):
                self._file.close()
                self._file = merged
            else:
                self._rewrite_from(merged_path)
        for leftover in filter(Path.exists, (merged_path, self._journal_path)):
            leftover.unlink()

    def _replace_with(self, merged_path: Path) -> bool:
        with contextlib.suppress(OSError):  # As for a file that is mounted into a container.
            if self._replaceable:
                merged_path.replace(self._real)
                return True
        return False

    def _rewrite_from(self, merged_path: Path) -> None:
        """Rewrite from the first record that differs, so that the file can always be resumed."""
        with self._stored_at.open("rb") as old, merged_path.open("rb") as new:
            same = 0
            while (json := new.readline()) and json == old.readline():
                same += len(json)
            self._file.truncate(same)
            new.seek(same)
            for json in new:
                _append(self._file, json)

    def _merged_records(self) -> Iterator[bytes]:
        with contextlib.ExitStack() as files:
            stored = map(read_record, files.enter_context(self._stored_at.open("rb")))
            answers = (record.json for record in stored if record and not record.error)
            if self._retried:
                journal = files.enter_context(self._journal_path.open("rb"))
            for index in range(self._stored.covered):
                offset = self._retried.get(index)
                yield next(answers) if offset is None else _line_at(journal, offset)

    def _open(self, path: Path, mode: Literal["ab", "wb"], *, like: Path | None = None) -> BinaryIO:
        file = self._closing.enter_context(path.open(mode, buffering=0))
        if like:  # Answers in a private file stay private.
            shutil.copymode(like, path)
        return file

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have put its merged copy in the place of the file that was opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return
        raise ConfigError(f"Another run-batch is writing {self._path}.")


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[Output]:
    with contextlib.ExitStack() as closing:
        output = Output(path, closing)
        yield output
        output.sync()


def _recover_journal(path: Path) -> dict[str, int]:
    """Truncate the journal to its whole records, and return each answer's offset by key."""
    offsets, end = {}, 0
    if path.exists():
        with path.open("r+b") as journal:
            while record := read_record(journal.readline()):
                if not record.error:
                    offsets[record.key] = end
                end += len(record.json)
            journal.truncate(end)
    return offsets


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


def _append(file: BinaryIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or path}: {error.strerror}.") from None
