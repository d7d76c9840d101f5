"""The files of ipc:// sockets, in a temporary folder that a cleaner may remove at any time."""

import contextlib
import os
import shutil
import stat
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import zmq

# An ipc:// path must fit in about 100 bytes.
_LONGEST_TEMP_FOLDER = 60
_PREFIX = "tokenmill-"

_making_folder = threading.Lock()


class UnusableFolder(RuntimeError):
    """The message says why, in words for the user."""


def socket_folder() -> contextlib.AbstractContextManager[str]:
    """A private folder for ipc:// addresses."""
    import tempfile  # Children need none, and it would add to their start.

    parent = tempfile.gettempdir()
    usable = len(parent.encode()) <= _LONGEST_TEMP_FOLDER and Path(parent).is_dir()
    return tempfile.TemporaryDirectory(
        prefix=_PREFIX, dir=parent if usable else "/tmp", ignore_cleanup_errors=True
    )


def check_private(address: str) -> None:
    """Raise unless the folder is this user's alone: once removed, anyone can make it again."""
    if path := _path(address):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = path.parent.lstat()
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            if not ours or status.st_mode & 0o077:
                raise UnusableFolder(
                    f"{path.parent}, which held tokenmill's sockets, is no longer a folder that "
                    "is private to this user. Start tokenmill again."
                )


def restore_folder(address: str) -> None:
    """Make the address's folder again if it is gone."""
    if path := _path(address):
        try:
            with _making_folder, contextlib.suppress(FileExistsError):
                path.parent.mkdir(0o700, parents=True)
        except OSError as error:
            raise UnusableFolder(
                f"{path.parent}, which held tokenmill's sockets, is gone and cannot be made again "
                f"({error.strerror}). Start tokenmill again, with a TMPDIR that it can write to."
            ) from None
        check_private(address)


def keep_bound(socket: "zmq.Socket[bytes]", address: str) -> None:
    """Call this now and then. Connections outlive a socket's file, but new ones need it."""
    if path := _path(address):
        restore_folder(address)
        if not path.exists():
            from zmq import ZMQError  # The launcher has no sockets, and all wait for its start.

            with contextlib.suppress(ZMQError):  # A cleaner is at work: the next call retries.
                socket.bind(address)


def remove_folder_at_exit(address: str) -> None:
    """For a process that ends next: from now on `restore_folder` blocks."""
    _making_folder.acquire()
    if (path := _path(address)) and path.parent.name.startswith(_PREFIX):
        with contextlib.suppress(OSError):  # Moved first, so that no socket is bound in it anew.
            shutil.rmtree(path.parent.rename(f"{path.parent}.{os.getpid()}"))


def _path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None
