"""The other routes build the same wheel as pip-git. tools/check/installs.py takes them all."""

import re
import shutil

import pytest

from tests.support.tools import run_tool


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("uv"), reason="uv is not on the PATH")
@pytest.mark.parametrize("route", ["pip-git", "wheels"])
def test_an_install_serves_without_its_clone_and_asks_no_index_for_us(route, tiny_model):
    done = run_tool("check.installs", "--only", route, "--model", tiny_model, "--quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(rf"ok +{route}: ['\"].+['\"]\n", done.stdout)
