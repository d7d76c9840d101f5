"""What the tests share, with each other and with tools/.

A child process imports a module of this package only if `ROOT` is on its PYTHONPATH.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
