"""`@hedgelens.experiment`. It is apart from its loader, so that the loader enters no key."""

from collections.abc import Callable
from typing import Any

EXPERIMENT_MARKER = "is_hedgelens_experiment"


def experiment[F: Callable[..., Any]](function: F) -> F:
    """Mark `function`, in a project's `analysis/*.py`, as a cached result of every study.

    A parameter named `run` receives the study's first corpus as a `hedgelens.Run`. Any other
    parameter names an earlier such function, and receives its result. The return annotation says
    how the result is stored. It is available as `hedgelens.results()[name]`.

    Returns:
        `function` itself, which can still be called directly.
    """
    setattr(function, EXPERIMENT_MARKER, True)
    return function
