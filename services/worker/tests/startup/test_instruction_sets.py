"""Choosing the CPU kernels where AMX is missing or withheld."""

import subprocess
import sys

import pytest

from tokenmill_kernels.cpu import has_amx, instruction_sets

needs_amx = pytest.mark.skipif("amx" not in instruction_sets(), reason="needs AMX")

# Linux refuses AMX to a process whose signal stack could not hold its registers.
SMALL_SIGNAL_STACK = """
import ctypes
stack = ctypes.create_string_buffer(8192)
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(description, None) == 0
"""


def choose(wanted, before=""):
    call = (
        f"from tokenmill_worker.startup import backend; print(backend._instruction_set({wanted!r}))"
    )
    done = subprocess.run([sys.executable, "-c", before + call], capture_output=True, text=True)
    return done.stdout.strip(), done.stderr


@needs_amx
def test_auto_warns_only_when_amx_is_withheld():
    assert choose("auto") == ("amx", "")
    chosen, said = choose("auto", SMALL_SIGNAL_STACK)
    assert chosen == "avx512-bf16" and "withholds AMX" in said
    assert choose("avx2", SMALL_SIGNAL_STACK) == ("avx2", "")


@needs_amx
def test_asking_for_amx_that_is_withheld_names_the_cause():
    chosen, said = choose("amx", SMALL_SIGNAL_STACK)
    assert not chosen and "--cpu-isa amx cannot run here, because the system" in said


@pytest.mark.skipif(has_amx(), reason="needs a processor without AMX")
def test_a_processor_without_amx_gets_no_warning_and_is_named_as_the_cause():
    assert choose("auto") == (instruction_sets()[0], "")
    assert "--cpu-isa amx cannot run on this processor" in choose("amx")[1]
