"""The digest of all of a file's bytes, which is computed again only if the file was written to."""

import hashlib
import logging
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill_hub.memo import Memo

_log = logging.getLogger(__name__)

# Pieces are hashed apart, so that one large file keeps every core busy. Changing their size
# changes every digest.
_PIECE_BYTES = 32 << 20
_READ_BYTES = 1 << 20
_MOST_THREADS = 32
_NOTICEABLE_BYTES = 2 << 30
# A smaller file is hashed in about the time that its memo takes to write.
_SMALLEST_REMEMBERED = 1 << 20
_SECOND = 10**9
# Two writes within one tick of a file system's clock leave the same times.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND
# Reproducible images give every file a time near 1970 or 1980, which tells nothing.
_EARLIEST_TRUE_TIME = 10**9 * _SECOND


class Stamp(NamedTuple):
    """Changes when a file is written to or replaced. No program can set `changed_ns` back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileDigest(NamedTuple):
    stamp: Stamp
    """As it was before the file was read. The digest holds while the file still has it."""
    digest: str
    """Empty if the file has not been read yet."""


def file_digests(paths: Iterable[Path], *, quick: bool = False) -> dict[Path, FileDigest]:
    """Raises `OSError` for a file that cannot be read.

    If `quick`, and there is much to read, the files with no remembered digest are only stamped.
    """
    stamps = {path: Stamp.of(path) for path in paths}
    digests = {path: _recall(path, stamp) for path, stamp in stamps.items()}
    unknown = {path: stamps[path] for path, digest in digests.items() if not digest}
    _outwait_tick(unknown.values())
    if quick and sum(stamp.size for stamp in unknown.values()) > _PIECE_BYTES:
        unknown = {}
    began = time.time_ns()
    for path, digest in _hash(unknown).items():
        digests[path], stamp = digest, stamps[path]
        # A long write sets both times as it begins, so a young file may still be filling. One that
        # was renamed or dated since, as a download is, has two different times.
        finished = stamp.changed_ns < began - _COARSE_TICK or stamp.changed_ns != stamp.modified_ns
        settled = finished and stamp.changed_ns > _EARLIEST_TRUE_TIME
        if settled and stamp.size >= _SMALLEST_REMEMBERED and Stamp.of(path) == stamp:
            _memo(path).write([stamp, digest])
    return {path: FileDigest(stamp, digests[path]) for path, stamp in stamps.items()}


def _memo(path: Path) -> Memo:
    return Memo("file-digests", path.resolve())


def _recall(path: Path, stamp: Stamp) -> str:
    match stamp.size >= _SMALLEST_REMEMBERED and _memo(path).read():
        case [list(then), str(digest)] if tuple(then) == stamp:
            return digest
    return ""


def _outwait_tick(stamps: Collection[Stamp]) -> None:
    """After this, any further write to these files changes their stamps."""
    now, wait = time.time_ns(), 0
    for stamp in stamps:
        tick = _FINE_TICK if stamp.changed_ns % _SECOND else _COARSE_TICK
        wait = max(wait, min(tick, stamp.changed_ns + tick - now))
    time.sleep(wait / _SECOND)


def _hash(stamps: dict[Path, Stamp]) -> dict[Path, str]:
    pieces = [(path, at) for path in stamps for at in range(0, stamps[path].size, _PIECE_BYTES)]
    total = sum(stamp.size for stamp in stamps.values())
    if total >= _NOTICEABLE_BYTES:
        _log.info("Reading %.1f GiB of the model's files, to identify them.", total / 2**30)
    if total <= _PIECE_BYTES:
        hashed = list(map(_hash_piece, pieces))
    else:
        from concurrent.futures import ThreadPoolExecutor  # A warm start needs none.

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            hashed = list(threads.map(_hash_piece, pieces))
    wholes = {path: hashlib.sha256() for path in stamps}
    for (path, _), piece in zip(pieces, hashed, strict=True):
        wholes[path].update(piece)
    return {path: whole.hexdigest() for path, whole in wholes.items()}


def _hash_piece(piece: tuple[Path, int]) -> bytes:
    """Read, not mapped: a mapped file that is cut short kills the process."""
    path, start = piece
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
