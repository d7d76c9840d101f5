"""Jinja's sandbox, extended to count everything that a template does against a budget."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenmill_frontend.chat.templates import value_sizes
from tokenmill_frontend.chat.templates.budget import Budget, current, spend, spend_chars, spending

_CALL_STEPS = 16
_CHECKED_LOOK_UP_STEPS = 12
_BY_NAME_STEPS = 6

# Names of filters that no template can spell.
_COUNTED, _MEASURED, _WALKED = "counted turns", "measured value", "walked value"
_LOOPING_FILTERS = frozenset(
    ("map", "select", "reject", "selectattr", "rejectattr", "join", "unique", "sort", "groupby")
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip")),
}


class Sandbox(ImmutableSandboxedEnvironment):
    """Common look-ups and calls skip Jinja's checks, which are slow and cannot fail for them."""

    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # It writes any amount of random text.
        self.filters |= {_COUNTED: _counted, _MEASURED: _measured, _WALKED: _walked}
        for name, growth in value_sizes.FILTERS.items():
            self.filters[name] = _guarded_filter(self.filters[name], growth)

    def load(self, source: str) -> jinja2.Template:
        tree = _AddBudgetChecks().visit(self.parse(source))
        tree.set_environment(self)
        return self.from_string(tree)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Joins the output of the template, or of one of its macros."""
        listed = list(pieces)
        spend_chars(sum(map(len, listed)))
        return "".join(listed)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        spend_chars(value_sizes.of_operator(operator, left, right))
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        next(current.steps)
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
        return _guarded_method(obj, attribute, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        next(current.steps)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            spend(_CHECKED_LOOK_UP_STEPS)
            return _guarded_method(obj, argument, super().getitem(obj, argument))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is BuiltinMethodType:
            next(current.steps)
        else:
            spend(_CALL_STEPS)
        if kind is BuiltinMethodType or kind is Macro:
            kwargs.pop("_loop_vars", None)  # Jinja's own, for functions that take a context.
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        if function is dict or function is Namespace:
            _walked(kwargs)
        if kind is LoopContext and args:  # A recursive loop, given its next items.
            args = (_counted(context, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)

    def call_filter(self, *args: Any, **kwargs: Any) -> Any:
        """The `map` filter calls this for each item."""
        spend(_BY_NAME_STEPS)
        return super().call_filter(*args, **kwargs)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """The `select` filter calls this for each item."""
        spend(_BY_NAME_STEPS)
        return super().call_test(*args, **kwargs)

    def _missing(self, obj: Any, name: str) -> jinja2.Undefined:
        spend(2)
        return self.undefined(obj=obj, name=name)


def render(template: jinja2.Template, variables: dict[str, Any], budget: Budget) -> str:
    with spending(budget):
        return template.render(variables)


class _AddBudgetChecks(NodeTransformer):
    """Wraps in our filters the expressions that Jinja compiles to plain, uncounted Python."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.iter = _through(_COUNTED, loop.iter)
        return loop

    def visit_Filter(self, applied: nodes.Filter) -> nodes.Node:
        self.generic_visit(applied)
        if applied.node is None:  # That of a `{% filter %}` block.
            return applied
        if applied.name in _LOOPING_FILTERS:
            applied.node = _through(_COUNTED, applied.node)
        return _through(_MEASURED, applied)

    def visit_Add(self, total: nodes.Add) -> nodes.Node:
        """A chain such as `a + b + c` is measured once."""
        link = total
        while isinstance(link.left, nodes.Add):
            link.right, link = self.visit(link.right), link.left
        self.generic_visit(link)
        return _through(_MEASURED, total)

    def visit_Concat(self, joined: nodes.Concat) -> nodes.Node:
        return _through(_MEASURED, self.generic_visit(joined))

    def visit_List(self, literal: nodes.Expr) -> nodes.Node:
        """A list that holds another twice, and so on, is small to make and endless to print."""
        self.generic_visit(literal)
        read = [name for name in literal.find_all(nodes.Name) if name.ctx == "load"]
        return _through(_WALKED, literal) if len(read) > 1 else literal

    visit_Tuple = visit_Dict = visit_List


def _through(filter_name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, filter_name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context  # Or Jinja would run it over a constant once, as it compiles.
def _counted(_: Context, items: Any) -> Any:
    return compress(items, current.steps) if items and isinstance(items, Iterable) else items


def _measured(value: Any) -> Any:
    if isinstance(value, str):
        spend_chars(len(value))
    elif isinstance(value, list | tuple):
        spend_chars(len(value) * value_sizes.ITEM_CHARS)
    return value


def _walked(value: Any) -> Any:
    spend_chars(value_sizes.printed_size(value))
    return value


def _guarded_filter(apply: Callable[..., Any], growth: value_sizes.Growth) -> Callable[..., Any]:
    # Jinja gives some filters its own state before their input.
    first = int(hasattr(apply, "jinja_pass_arg"))

    @functools.wraps(apply)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        subject, *arguments = given = _listed(args[first:])
        spend_chars(growth(subject, [*arguments, *kwargs.values()]))
        return apply(*args[:first], *given, **kwargs)

    return guarded


def _guarded_method(subject: Any, name: Any, method: Any) -> Any:
    if not isinstance(subject, str | bytes | int) or name not in value_sizes.METHODS:
        return method

    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = _listed(args)
        spend_chars(value_sizes.METHODS[name](subject, [*given, *kwargs.values()]))
        return method(*given, **kwargs)

    return guarded if callable(method) else method


def _listed(values: Iterable[Any]) -> list[Any]:
    """Turn lazy results into lists, so that they have a length."""
    return [list(value) if isinstance(value, Iterator) else value for value in values]
