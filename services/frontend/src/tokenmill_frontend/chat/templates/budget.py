"""Limits the work of a chat template, since nothing else can stop a thread that runs away.

Work is counted in steps. A loop iteration or a plain look-up is one step, and slower operations are
several. So the budget bounds the time, yet the same request always gets the same answer.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import TypeAlias

import jinja2

from tokenmill_frontend.limits import MAX_TEMPLATE_CHARS, MAX_TEMPLATE_STEPS

Budget: TypeAlias = Iterator[bool]
"""Yields an item for each step, then raises `OverBudget`. An iterator is the fastest counter."""

# Generous, since some real templates look through all the messages for each one.
_FREE_STEPS = 500_000
_STEPS_PER_CHAR = 8
_COPIED_CHARS_PER_STEP = 1024

# Searching or comparing a long value is one step, so the clock catches a loop that does only that.
# Real templates take under a tenth of these times.
_FREE_SECONDS = 0.5
_SECONDS_PER_STEP = 1e-5
_STEPS_PER_CLOCK_CHECK = 16


class OverBudget(jinja2.TemplateError):
    pass


class _Current(threading.local):
    steps: Budget = repeat(True)
    """Unlimited at start-up, while Jinja folds constants."""
    clock_offset = 0.0
    """Added to the thread's CPU time, this gives the time spent in templates alone."""


current = _Current()


def new_budget(inputs: object) -> Budget:
    """Return a budget that grows with the size of the template's inputs."""
    return chain.from_iterable(_with_deadline(_step_allowances(inputs)))


@contextlib.contextmanager
def spending(budget: Budget) -> Iterator[None]:
    current.steps = budget
    current.clock_offset -= time.thread_time()
    try:
        yield
    finally:
        current.clock_offset += time.thread_time()
        del current.steps


def spend(steps: int) -> None:
    next(islice(current.steps, steps - 1, None))


def spend_chars(chars: int) -> None:
    """Pay for making a value of this size."""
    if chars >= _COPIED_CHARS_PER_STEP:
        if chars > MAX_TEMPLATE_CHARS:
            raise OverBudget(
                f"it makes a value over the limit of {MAX_TEMPLATE_CHARS} characters. "
                "Check chat_template_kwargs, and the template."
            )
        spend(chars // _COPIED_CHARS_PER_STEP)


def _with_deadline(allowances: Iterable[int]) -> Iterator[Iterable[bool]]:
    deadline = time.thread_time() + current.clock_offset + _FREE_SECONDS
    for steps in allowances:
        for left in range(steps, 0, -_STEPS_PER_CLOCK_CHECK):
            yield repeat(True, portion := min(left, _STEPS_PER_CLOCK_CHECK))
            deadline += portion * _SECONDS_PER_STEP
            if time.thread_time() + current.clock_offset > deadline:
                raise OverBudget("it takes too long over them. Check the template's loops.")


def _step_allowances(inputs: object) -> Iterator[int]:
    """Yield steps lazily, so that no more of a request is walked than its template needs."""
    granted = 0
    for earned in chain([_FREE_STEPS], _steps_per_value(inputs)):
        yield (steps := min(earned, MAX_TEMPLATE_STEPS - granted))
        if (granted := granted + steps) == MAX_TEMPLATE_STEPS:
            raise OverBudget(
                f"they take it over the limit of {granted} steps. Send fewer messages or tools."
            )
    raise OverBudget(
        f"they take it over the limit of {granted} steps for a request of this size. "
        "Check chat_template_kwargs, and the template's loops."
    )


def _steps_per_value(root: object) -> Iterator[int]:
    pending = [root]
    while pending:
        value = pending.pop()
        yield _STEPS_PER_CHAR * (1 + len(value) if isinstance(value, str) else 1)
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
