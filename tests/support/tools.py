"""Tests never import from tools/. They run a tool as its user does."""

import subprocess
import sys

from tests.support import ROOT


def run_tool(name, *arguments, cwd=ROOT, env=None):
    command = [sys.executable, "-m", f"tools.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
