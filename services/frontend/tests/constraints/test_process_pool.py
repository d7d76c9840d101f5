"""When grammar processes start, restart and end."""

import contextlib
import subprocess
import sys

import psutil
import pytest
import tokenizers

from tokenmill_frontend.constraints import process_pool
from tokenmill_frontend.constraints.compiler import Constraint, GrammarCompiler


def test_llguidance_is_not_imported_until_a_grammar_is_needed():
    script = (
        "import sys, tokenmill_frontend.chat.parsers.plan as parsers;"
        "parsers.GrammarCompiler(None); assert 'llguidance' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_grammar_process_is_reused_replaced_when_killed_and_ended_with_its_compiler():
    def started():
        return set(psutil.Process().children()) - others

    others = set(psutil.Process().children())
    compiler = GrammarCompiler(tokenizers.Tokenizer(tokenizers.models.BPE()))
    assert not started()
    for regex in "ab":
        compiler.compile(Constraint("format", "regex", regex))
    [first] = started()
    first.kill()
    assert "/c/" in compiler.compile(Constraint("format", "regex", "c"))
    [second] = started()
    assert second != first
    compiler.close()
    assert not started()


@pytest.mark.parametrize("kills", [1, 2])
def test_a_compile_outlives_one_process_that_was_started_for_it(monkeypatch, kills):
    start, started = process_pool._start, []

    def start_and_kill():
        started.append(process := start())
        if len(started) <= kills:
            process.kill()
        return process

    monkeypatch.setattr(process_pool, "_start", start_and_kill)
    compiler = GrammarCompiler(tokenizers.Tokenizer(tokenizers.models.BPE()))
    with pytest.raises(RuntimeError, match="status -9") if kills > 1 else contextlib.nullcontext():
        assert "/a/" in compiler.compile(Constraint("format", "regex", "a"))
    compiler.close()
    assert len(started) == 2
