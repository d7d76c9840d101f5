"""Digests of whole files. Each is cached, and computed again only after a write to its file."""

import hashlib
import logging
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill_hub.memo import Memo

_log = logging.getLogger(__name__)

# Pieces are hashed separately, so that one large file keeps every core busy. Changing their size
# changes every digest.
_PIECE_BYTES = 32 << 20
_READ_BYTES = 1 << 20
_MAX_THREADS = 32
_LOG_FROM_BYTES = 2 << 30
# Hashing a smaller file takes about as long as writing its digest to the cache.
_CACHE_FROM_BYTES = 1 << 20
_SECOND = 10**9
# Two writes within one tick of a file system's clock leave the same times.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND
# Reproducible images give every file a time near 1970 or 1980, which cannot be trusted.
_EARLIEST_TRUE_TIME = 10**9 * _SECOND


class Stamp(NamedTuple):
    """The parts of a file's `stat` that change when it is written to or replaced.

    No program can set `changed_ns` back.
    """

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
    """Taken before the file was read. The digest is valid while the file has this stamp."""
    digest: str
    """Empty if the file has not been read yet."""


def file_digests(paths: Iterable[Path], *, defer_hashing: bool = False) -> dict[Path, FileDigest]:
    """Raises `OSError` for a file that cannot be read.

    With `defer_hashing`, if there is much to read, files with no cached digest get only a stamp.
    """
    stamps = {path: Stamp.of(path) for path in paths}
    digests = {path: _cached_digest(path, stamp) for path, stamp in stamps.items()}
    unknown = {path: stamps[path] for path, digest in digests.items() if not digest}
    _wait_for_clock_tick(unknown.values())
    if defer_hashing and sum(stamp.size for stamp in unknown.values()) > _PIECE_BYTES:
        unknown = {}
    began = time.time_ns()
    for path, digest in _hash(unknown).items():
        digests[path], stamp = digest, stamps[path]
        # A long write sets both times as it begins, so a recent file may still be being written.
        # If the times differ, it has since been renamed or dated, as a finished download is.
        finished = stamp.changed_ns < began - _COARSE_TICK or stamp.changed_ns != stamp.modified_ns
        settled = finished and stamp.changed_ns > _EARLIEST_TRUE_TIME
        if settled and stamp.size >= _CACHE_FROM_BYTES and Stamp.of(path) == stamp:
            _memo(path).write([stamp, digest])
    return {path: FileDigest(stamp, digests[path]) for path, stamp in stamps.items()}


def _memo(path: Path) -> Memo:
    return Memo("file-digests", path.resolve())


def _cached_digest(path: Path, stamp: Stamp) -> str:
    match stamp.size >= _CACHE_FROM_BYTES and _memo(path).read():
        case [list(then), str(digest)] if tuple(then) == stamp:
            return digest
    return ""


def _wait_for_clock_tick(stamps: Collection[Stamp]) -> None:
    """Wait until any further write to these files would change their stamps."""
    now, wait = time.time_ns(), 0
    for stamp in stamps:
        tick = _FINE_TICK if stamp.changed_ns % _SECOND else _COARSE_TICK
        wait = max(wait, min(tick, stamp.changed_ns + tick - now))
    time.sleep(wait / _SECOND)


def _hash(stamps: dict[Path, Stamp]) -> dict[Path, str]:
    pieces = [(path, at) for path in stamps for at in range(0, stamps[path].size, _PIECE_BYTES)]
    total = sum(stamp.size for stamp in stamps.values())
    if total >= _LOG_FROM_BYTES:
        _log.info("Reading %.1f GiB of the model's files, to identify them.", total / 2**30)
    if total <= _PIECE_BYTES:
        hashed = list(map(_hash_piece, pieces))
    else:
        from concurrent.futures import ThreadPoolExecutor  # A warm start needs none.

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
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
