"""The commands of tools/."""

import subprocess
import sys

from tests.support import ROOT


def test_the_gpu_check_fails_if_any_of_its_parts_does(tmp_path):
    """The machine claims a GPU, and the parts run on a stand-in for Python that passes only one."""
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$@" | grep -q gpu_kernels\n')
    python.chmod(0o755)
    start = (
        f"import runpy, sys, tokenmill_kernels.cuda as cuda; sys.executable = {str(python)!r}; "
        "cuda.count_gpus = lambda: 1; runpy.run_module('tools.check.gpu', run_name='__main__')"
    )
    one, every = (
        subprocess.run([sys.executable, "-c", start, *parts], cwd=ROOT, capture_output=True)
        for parts in (["kernels"], [])
    )
    assert (one.returncode, every.returncode) == (0, 1)
    assert b"serving: FAILED" in every.stdout
