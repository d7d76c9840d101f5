"""Jinja's sandbox with a budget of steps, because nothing else can end a thread that runs away.

A step is a turn of a loop or a plain look-up, and what takes longer counts as several. So the
budget bounds the time, yet the same request always gets the same answer.
"""

import threading
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice, repeat
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill_frontend.limits import MAX_TEMPLATE_STEPS

# Generous, since some real templates look through all the messages for each one.
_FREE_STEPS = 500_000
_STEPS_PER_CHAR = 8
_CALL_STEPS = 16
_CHECKED_LOOK_UP_STEPS = 12
_BY_NAME_STEPS = 6

_COUNTED = "counted turns"
"""A filter's name that no template can spell."""
_LOOPING_FILTERS = frozenset(
    ("map", "select", "reject", "selectattr", "rejectattr", "join", "unique", "sort", "groupby")
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace")),
}


class _Budget(threading.local):
    steps: Iterator[bool] = repeat(True)
    """An iterator, since that counts in C. Endless while constants are folded, at start-up."""


_budget = _Budget()


def spend(steps: int) -> None:
    next(islice(_budget.steps, steps - 1, None))


class Sandbox(ImmutableSandboxedEnvironment):
    """Common look-ups and calls skip Jinja's checks, which are slow and cannot fail for them."""

    def load(self, source: str) -> jinja2.Template:
        self.filters[_COUNTED] = _counted
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _counting(loop.iter)
        for applied in list(tree.find_all(nodes.Filter)):
            if applied.name in _LOOPING_FILTERS and applied.node is not None:
                applied.node = _counting(applied.node)
        tree.set_environment(self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        next(_budget.steps)
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self._missing(obj, attribute)
        if kind is Namespace or kind is LoopContext:
            # The default is callable, so a missing name is left to Jinja too.
            if attribute[:1] != "_" and not callable(value := getattr(obj, attribute, kind)):
                return value
        elif attribute in _HARMLESS_METHODS.get(kind, ()):
            return getattr(obj, attribute)
        spend(_CHECKED_LOOK_UP_STEPS)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        next(_budget.steps)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            spend(_CHECKED_LOOK_UP_STEPS)
            return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is BuiltinMethodType:
            next(_budget.steps)
        else:
            spend(_CALL_STEPS)
        if kind is BuiltinMethodType or kind is Macro:
            kwargs.pop("_loop_vars", None)  # Jinja's own, for functions that take a context.
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        if kind is LoopContext and args:  # A recursive loop, given its next items.
            args = (_counted(context, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)

    def call_filter(self, *args: Any, **kwargs: Any) -> Any:
        """As `map` does for each item."""
        spend(_BY_NAME_STEPS)
        return super().call_filter(*args, **kwargs)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """As `select` does for each item."""
        spend(_BY_NAME_STEPS)
        return super().call_test(*args, **kwargs)

    def _missing(self, obj: Any, name: str) -> jinja2.Undefined:
        spend(2)
        return self.undefined(obj=obj, name=name)


def render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    """Raises `TemplateError` once the template has had the steps that these variables earn."""
    _budget.steps = chain.from_iterable(_grants(variables))
    try:
        return template.render(variables)
    finally:
        del _budget.steps


def _grants(variables: dict[str, Any]) -> Iterator[Iterable[bool]]:
    """Lazy, so that no more of a request is walked than its template needs."""
    granted = 0
    for earned in chain([_FREE_STEPS], _earnings(variables)):
        steps = min(earned, MAX_TEMPLATE_STEPS - granted)
        yield repeat(True, steps)
        if (granted := granted + steps) == MAX_TEMPLATE_STEPS:
            raise jinja2.TemplateError(
                f"they take it over the limit of {granted} steps. Send fewer messages or tools."
            )
    raise jinja2.TemplateError(
        f"they take it over the limit of {granted} steps for a request of this size. "
        "Check chat_template_kwargs, and the template's loops."
    )


def _earnings(root: object) -> Iterator[int]:
    pending = [root]
    while pending:
        value = pending.pop()
        yield _STEPS_PER_CHAR * (1 + len(value) if isinstance(value, str) else 1)
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value


def _counting(items: nodes.Node) -> nodes.Filter:
    return nodes.Filter(items, _COUNTED, [], [], None, None, lineno=items.lineno)


@jinja2.pass_context  # Or Jinja would run it over a constant once, as it compiles.
def _counted(_: Context, items: Any) -> Any:
    return compress(items, _budget.steps) if items and isinstance(items, Iterable) else items
