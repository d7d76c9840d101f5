"""A throwaway repository with the working tree's files, for checks that build or release."""

import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT
from tokenmill_kernels import cpu

SKIP_COMPILING = {"SKBUILD_WHEEL_CMAKE": "false", "SKBUILD_WHEEL_PLATLIB": "true"}
"""The environment in which a `precompiled` snapshot builds in seconds."""


def snapshot(folder: Path, *, precompiled: bool = False) -> Path:
    """`precompiled` puts the kernels that this interpreter imports among their sources."""
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    if precompiled:
        shutil.copy(cpu.__file__, folder / "kernels/src/tokenmill_kernels")
    git(folder, "init", "--initial-branch", "main")
    # A user's own configuration may have no name, or may sign, or ignore compiled files.
    git(folder, "config", "user.name", "snapshot")
    git(folder, "config", "user.email", "snapshot@example.invalid")
    git(folder, "config", "commit.gpgSign", "false")
    git(folder, "config", "tag.gpgSign", "false")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "--message", "Snapshot")
    return folder


def git(folder: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True, errors="replace")
