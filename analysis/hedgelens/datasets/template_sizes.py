"""Size estimates for template values, so that an oversized result is refused before it exists."""

import re
from collections.abc import Callable, Mapping, MappingView, Set, Sized
from types import MethodType
from typing import Any

ITEM_SIZE = 8  # characters that each item of a collection counts as, besides its own size
_PRINTF_WIDTHS = re.compile(r"[%)][-#0 +]*(\*|\d*)\.?(\*|\d*)")


def measure_size(value: Any, limit: int) -> int:
    """Return the approximate length of `str(value)`, or any number above `limit` if it is longer.

    An object that occurs several times in `value` is counted each time.
    """
    size, pending = 0, [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, dict):
            size += ITEM_SIZE * len(item)
            pending.extend(item)
            pending.extend(item.values())
        elif isinstance(item, list | tuple | Set | MappingView):
            size += ITEM_SIZE * len(item)
            pending.extend(item)  # type: ignore[arg-type]
        elif isinstance(item, MethodType):  # its repr contains the repr of its instance
            pending.append(item.__self__)
    return size


def estimate_result_size(
    name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], argument_size: int
) -> int:
    """Return the size by which the filter, method or operator `name` can expand its arguments.

    `name` is `|filter`, `.method` or the operator's symbol. `args` starts with the filtered value,
    the method's instance or the left operand, and `argument_size` is the measured size of `args`
    and `kwargs`. The estimate is 0 if the result is at most a small multiple of the arguments.
    """
    estimator = _ESTIMATORS.get(name)
    return estimator(argument_size, *args, **kwargs) if estimator else 0


def _get_width(value: Any) -> int:
    """Return the character count of a padding argument, which is a number or a string."""
    return abs(int(value)) if isinstance(value, int | float) else len(str(value))


def _estimate_repetition(size: int, left: Any, right: Any) -> int:
    if isinstance(left, Sized) and isinstance(right, int):
        return measure_size(left, size) * right
    if isinstance(right, Sized) and isinstance(left, int):
        return measure_size(right, size) * left
    return 0


def _estimate_power(size: int, base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        return base.bit_length() * exponent
    return 0


def _estimate_printf(size: int, text: Any, *args: Any, **kwargs: Any) -> int:
    if isinstance(text, int | float):
        return 0
    text = str(text)
    widths = [width for pair in _PRINTF_WIDTHS.findall(text) for width in pair if width]
    padding = sum(int(width) for width in widths if width != "*")
    if "*" in widths:
        values = args[0] if args and isinstance(args[0], tuple) else args
        padding += sum(abs(value) for value in values if isinstance(value, int))
    return padding + text.count("%(") * size


def _estimate_padding(size: int, text: Any, width: Any = 0, *args: Any) -> int:
    return _get_width(width)


def _estimate_tabs(size: int, text: Any, tabsize: Any = 8) -> int:
    return text.count("\t") * _get_width(tabsize)


def _estimate_replacement(size: int, text: Any, old: Any, new: Any, count: Any = None) -> int:
    match_count = str(text).count(str(old))
    if isinstance(count, int) and count >= 0:
        match_count = min(match_count, count)
    return match_count * len(str(new))


def _estimate_translation(size: int, text: Any, table: Any) -> int:
    replacements = table.values() if isinstance(table, dict) else table
    return len(text) * max((len(item) for item in replacements if isinstance(item, str)), default=1)


def _estimate_join_filter(size: int, items: Any, d: Any = "", attribute: Any = None) -> int:
    return len(items) * len(str(d)) if isinstance(items, Sized) else 0


def _estimate_join_method(size: int, separator: Any, items: Any) -> int:
    return _estimate_join_filter(size, items, separator)


def _estimate_indent(size: int, text: Any, width: Any = 4, *args: Any, **kwargs: Any) -> int:
    return (len(str(text).splitlines()) + 1) * _get_width(width)


def _estimate_wordwrap(
    size: int,
    text: Any,
    width: Any = 79,
    break_long_words: Any = True,
    wrapstring: Any = None,
    break_on_hyphens: Any = True,
) -> int:
    return len(str(text)) * len(str(wrapstring or ""))


def _estimate_json(size: int, value: Any, *args: Any, **kwargs: Any) -> int:
    """Each item has a separator, and one indent for each level of nesting."""
    options = [option for option in (*args, *kwargs.values()) if option is not None]
    item_width = sum(map(_get_width, options))
    total, depth, level = item_width, 0, [value]
    while level:
        total += len(level) * depth * item_width
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list | tuple):
                children.extend(item)
        depth, level = depth + 1, children
    return total


def _estimate_batches(size: int, items: Any, *args: Any, **kwargs: Any) -> int:
    counts = [value for value in (*args, *kwargs.values()) if isinstance(value, int)]
    return ITEM_SIZE * max(counts, default=0)


def _estimate_rounding(size: int, value: Any, precision: Any = 0, method: Any = None) -> int:
    return _estimate_power(size, 10, _get_width(precision))


_ESTIMATORS: dict[str, Callable[..., int]] = {
    "*": _estimate_repetition,
    "**": _estimate_power,
    "%": _estimate_printf,
    "|batch": _estimate_batches,
    "|center": _estimate_padding,
    "|format": _estimate_printf,
    "|indent": _estimate_indent,
    "|join": _estimate_join_filter,
    "|replace": _estimate_replacement,
    "|round": _estimate_rounding,
    "|slice": _estimate_batches,
    "|tojson": _estimate_json,
    "|wordwrap": _estimate_wordwrap,
    ".center": _estimate_padding,
    ".expandtabs": _estimate_tabs,
    ".join": _estimate_join_method,
    ".ljust": _estimate_padding,
    ".replace": _estimate_replacement,
    ".rjust": _estimate_padding,
    ".translate": _estimate_translation,
    ".zfill": _estimate_padding,
}
