"""Which tests a pytest command runs, and what it says of the others."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

TWO_TESTS = """
import pytest

def test_quick(): pass

@pytest.mark.slow
def test_long(): pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected", "says_so"),
    [
        ("", ["quick"], True),
        (". -n 1", ["quick"], True),
        ("-m slow", ["long"], False),
        ("--with-slow", ["quick", "long"], False),
        ("test_two.py", ["quick", "long"], False),
        ("test_two.py::test_long", ["long"], False),
        ("-k long", ["long"], False),
    ],
)
def test_slow_tests_run_only_when_they_are_asked_for(tmp_path, arguments, expected, says_so):
    (tmp_path / "test_two.py").write_text(TWO_TESTS)
    plugins = ["--disable-plugin-autoload", "-p", "xdist", "-p", "tests.support.slow_tests"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "pytest", *plugins, "-rp", *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )
    assert re.findall(r"PASSED test_two.py::test_(\w+)", printed) == expected
    assert ("Slow tests left out: 1. Add `-m slow`" in printed) == says_so
