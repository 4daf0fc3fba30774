"""A Jinja sandbox that also bounds time and memory, for prompt templates and chat templates.

Jinja's own sandbox restricts what a template can access, but not how much work it can do.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from hedgelens.datasets.template_sizes import estimate_result_size, measure_size

MAX_SOURCE_CHARACTERS = 200_000
MAX_STEPS = 1_000_000  # loop iterations and calls
MAX_CALL_DEPTH = 50
MAX_CPU_SECONDS = 5
MAX_VALUE_CHARACTERS = 5_000_000
MAX_TOTAL_CHARACTERS = 200_000_000
MAX_INTEGER_BITS = 10_000

# These take more than linear time in a single call, which the CPU timeout cannot interrupt.
_MAX_ARGUMENT_CHARACTERS = {
    "|pprint": 20_000,
    "|urlize": 10_000,
    "|sum": 200_000,
    "|striptags": 200_000,
    ".striptags": 200_000,
    "|wordwrap": 200_000,
}
_QUADRATIC_SEARCHES = frozenset(
    ("|trim", ".strip", ".lstrip", ".rstrip", ".rfind", ".rindex", ".rsplit", ".rpartition")
)
_MAX_SEARCH_COMPARISONS = 10**9
_CONSTANT_TIME_FILTERS = frozenset(("length", "count", "default", "d", "first", "last"))


class TemplateLimitError(jinja2.TemplateError):
    """A template exceeded one of the sandbox's limits."""


@dataclass
class _Usage:
    """The resources that one render has used."""

    start_time: float = field(default_factory=time.thread_time)
    step_count: int = 0
    character_count: int = 0
    call_depth: int = 0


# Unset during compilation, so that Jinja cannot evaluate a filter as a constant there.
_USAGE: ContextVar[_Usage] = ContextVar("template_usage")


class BoundedTemplate:
    """A compiled template whose `render` raises `TemplateLimitError` at any of the limits.

    `filters` and `functions` are added to Jinja's, and `options` are those of
    `jinja2.Environment`. An invalid `source` raises `jinja2.TemplateError`.
    """

    def __init__(
        self,
        source: str,
        filters: Mapping[str, Callable[..., Any]],
        functions: Mapping[str, Callable[..., Any]] | None = None,
        **options: Any,
    ) -> None:
        _check_limit(len(source), MAX_SOURCE_CHARACTERS, "characters of source")
        environment = _BoundedEnvironment(filters, **options)
        environment.globals.update(functions or {})
        try:
            self._tree = _Instrumenter().visit(environment.parse(source))
            self._tree.set_environment(environment)
            self._template = environment.from_string(self._tree)
        except (RecursionError, SyntaxError, MemoryError) as error:
            raise TemplateLimitError(f"it is nested too deeply ({error})") from None
        except ValueError as error:  # an integer literal with too many digits
            raise TemplateLimitError(str(error)) from None

    def find_variables(self) -> set[str]:
        """Return the names that the template reads from its variables."""
        return meta.find_undeclared_variables(self._tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """Return the template's output for `variables`."""
        with _USAGE.set(_Usage()):
            return _record_value(self._template.render(variables))


def check_value_size(size: int) -> None:
    """Raise `TemplateLimitError` if a value of `size` characters is over the limit."""
    _check_limit(size, MAX_VALUE_CHARACTERS, "characters in one value")


def _check_limit(actual: float, limit: int, unit: str) -> None:
    if actual > limit:
        raise TemplateLimitError(f"it exceeds the limit of {limit:,} {unit}")


def _record_characters(count: int) -> None:
    usage = _USAGE.get()
    usage.character_count += count
    _check_limit(usage.character_count, MAX_TOTAL_CHARACTERS, "characters in all its values")
    _check_timeout(usage)


def _check_timeout(usage: _Usage) -> None:
    _check_limit(time.thread_time() - usage.start_time, MAX_CPU_SECONDS, "seconds of CPU time")


def _record_step[T](value: T) -> T:
    usage = _USAGE.get()
    usage.step_count += 1
    _check_limit(usage.step_count, MAX_STEPS, "loop iterations and calls")
    if usage.step_count % 16 == 0:  # reading the clock is a system call
        _check_timeout(usage)
    return value


def _record_value[T](value: T) -> T:
    if isinstance(value, int):
        _check_limit(value.bit_length(), MAX_INTEGER_BITS, "bits in one integer")
    size = measure_size(value, MAX_VALUE_CHARACTERS)
    check_value_size(size)
    _record_characters(size)
    return value


def _record_slice[T: Sized](value: T) -> T:
    """Record a slice by its length: it is a shallow copy, no larger than the original."""
    _record_characters(len(value))
    return value


def _check_arguments(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Refuse a call of `name` (as in `estimate_result_size`) that would exceed a limit."""
    size = measure_size((*args, *kwargs.values()), MAX_VALUE_CHARACTERS)
    check_value_size(size)
    if name in _MAX_ARGUMENT_CHARACTERS:
        _check_limit(size, _MAX_ARGUMENT_CHARACTERS[name], f"characters passed to {name[1:]}")
    if name in _QUADRATIC_SEARCHES:
        text_size = measure_size(args[0], size)
        comparisons = text_size * (size - text_size)
        _check_limit(comparisons, _MAX_SEARCH_COMPARISONS, f"comparisons in {name[1:]}")
    result_size = estimate_result_size(name, args, kwargs, size)
    if name in ("**", "|round"):
        _check_limit(result_size, MAX_INTEGER_BITS, "bits in one integer")
    check_value_size(result_size)


def _materialize_iterators(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `args` with lists in place of iterators, which cannot be measured."""
    return tuple(
        list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value
        for value in args
    )


def _bound_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    injected_count = int(hasattr(function, "jinja_pass_arg"))  # a context or an environment

    @functools.wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        _record_step(None)
        if name in _CONSTANT_TIME_FILTERS:
            return function(*args, **kwargs)
        args = _materialize_iterators(args)
        _check_arguments(f"|{name}", args[injected_count:], kwargs)
        return _record_value(function(*args, **kwargs))

    return call_filter


def _bound_test(name: str, function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_test(*args: Any, **kwargs: Any) -> Any:
        _record_step(None)
        if name in ("odd", "even", "divisibleby"):  # they apply %, which also formats a string
            _check_arguments("%", args, kwargs)
        return function(*args, **kwargs)

    return call_test


class _OpaqueNamespace(Namespace):
    """A namespace is mutable, so an earlier measurement would not bound its repr."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _MeasuringFormatter(SandboxedFormatter):
    """Checks the size of what `str.format` would return, one field at a time."""

    size = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        check_value_size(sum(map(int, re.findall(r"\d+", format_spec))))
        text = super().format_field(value, format_spec)
        self.size += len(text)
        check_value_size(self.size)
        return _record_step(text)


class _BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        unbounded_filters = {**self.filters, **filters}
        self.filters = {name: _bound_filter(name, f) for name, f in unbounded_filters.items()}
        self.filters |= {f.__name__: f for f in (_record_step, _record_value, _record_slice)}
        self.tests = {name: _bound_test(name, test) for name, test in self.tests.items()}
        self.globals["namespace"] = _OpaqueNamespace
        del self.globals["lipsum"]  # random text of any length

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Also deny the methods that create or take bytes, whose cost is not estimated."""
        if isinstance(obj, bytes):
            return attr == "decode"
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Record what filters read by `attribute=` from an object that cannot be measured."""
        value = super().getitem(obj, argument)
        return value if isinstance(obj, str | list | tuple | dict) else _record_value(value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator not in ("+", "-"):
            _check_arguments(operator, (left, right), {})
        return _record_value(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        usage = _record_step(_USAGE.get())
        # Jinja passes the enclosing scope's variables under these names.
        keywords = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
        instance = getattr(function, "__self__", None)
        if isinstance(instance, str):
            args = _materialize_iterators(args)
            _check_arguments(f".{function.__name__}", (instance, *args), keywords)
        else:
            _check_arguments("", args, keywords)
        usage.call_depth += 1
        try:
            _check_limit(usage.call_depth, MAX_CALL_DEPTH, "nested calls")
            return _record_value(super().call(context, function, *args, **kwargs))
        finally:
            usage.call_depth -= 1

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        format_text = super().wrap_str_format(value)
        if format_text is None:
            return None

        def format_bounded(*args: Any, **kwargs: Any) -> str:
            fields = args[0] if value.__name__ == "format_map" and args else kwargs
            _MeasuringFormatter(self).vformat(value.__self__, args, fields)
            return format_text(*args, **kwargs)

        return format_bounded


class _Instrumenter(NodeTransformer):
    """Adds accounting to the syntax for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_apply_filter(nodes.Const(0), "_record_step")))
                if isinstance(node.test, nodes.Expr):
                    node.test = _apply_filter(node.test, "_record_step")
                node.set_lineno(node.lineno)
            case nodes.Output():
                node.nodes = [_apply_filter(child, "_record_value") for child in node.nodes]
            case nodes.Concat():
                return _apply_filter(nodes.List(node.nodes, lineno=node.lineno), "join")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _apply_filter(node, "_record_value")
            case nodes.Compare():
                return _apply_filter(node, "_record_step")
            case nodes.Getitem(arg=nodes.Slice()):
                return _apply_filter(node, "_record_slice")
        return node


def _apply_filter(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
