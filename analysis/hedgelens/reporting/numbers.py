"""Formatting numbers, estimates and lists for the pages."""

import math
from collections.abc import Iterable

from hedgelens.stats.estimates import Estimate

_MAX_DIGITS = 5


def format_number(value: Estimate | float, digits: int = 0) -> str:
    """Return `value` with `digits` decimal places and thousands separators, or "undefined"."""
    number = _get_point_value(value)
    if math.isnan(number):
        return "undefined"
    return f"{number:z,.{digits}f}".replace("-", "−")


def format_percent(value: Estimate | float, digits: int = 0) -> str:
    """Return the proportion `value` as a percentage with `digits` decimal places."""
    proportion = _get_point_value(value)
    text = format_number(100 * proportion, digits)
    return text if math.isnan(proportion) else f"{text}%"


def format_interval(estimate: Estimate, digits: int = 2, *, as_percent: bool = False) -> str:
    """Return the interval of `estimate` as "LOW to HIGH"."""
    format_bound = format_percent if as_percent else format_number
    return f"{format_bound(estimate.low, digits)} to {format_bound(estimate.high, digits)}"


def format_estimate(value: Estimate | float) -> str:
    """Return "VALUE [LOW, HIGH]", the value alone, or the reason why there is no value.

    The number of decimal places follows the interval's width, or else the value's magnitude.
    """
    estimate = value if isinstance(value, Estimate) else Estimate(value)
    numbers = (estimate.value, estimate.low, estimate.high)
    finite_numbers = [number for number in numbers if math.isfinite(number)]
    if not finite_numbers and estimate.why:
        return estimate.why
    digits = _choose_digits(estimate, finite_numbers)
    point, low, high = (format_number(number, digits) for number in numbers)
    return f"{point} [{low},\N{NO-BREAK SPACE}{high}]" if estimate.has_interval else point


def format_count(value: Estimate | float, noun: str, plural: str = "") -> str:
    """Return `value` rounded, with `noun` or its `plural`, which by default adds an "s"."""
    count = format_number(value)
    if count == "1":
        return f"{count} {noun}"
    return f"{count} {plural or noun + 's'}"


def format_list(items: Iterable[object]) -> str:
    """Return `items` as "a, b and c", or "none" if there are none."""
    *leading, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(leading)} and {last}" if leading else last


def _get_point_value(value: Estimate | float) -> float:
    return value.value if isinstance(value, Estimate) else value


def _choose_digits(estimate: Estimate, finite_numbers: list[float]) -> int:
    if all(number % 1 == 0 for number in finite_numbers):
        return 0
    if estimate.has_interval and estimate.high != estimate.low:
        scale = estimate.high - estimate.low
    else:
        scale = max(map(abs, finite_numbers)) / 3
    return min(max(1 - math.floor(math.log10(2 * scale)), 0), _MAX_DIGITS)
