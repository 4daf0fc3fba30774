"""Progress bars and log messages on standard error."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TextIO

from tqdm import tqdm

_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 15  # A log file keeps every redraw.


class ProgressTracker(Protocol):
    """Tracks the progress of a whole run, of which each bar and step is a part."""

    def record_tokens(self, token_count: int, seconds: float, remaining_count: float) -> None:
        """Record that `token_count` tokens took `seconds`, and how many remain in the step."""

    def format_progress(self) -> str:
        """Return a summary of the progress, for display after a bar or a message."""


current_tracker: ContextVar[ProgressTracker | None] = ContextVar("overall", default=None)


def get_log_stream() -> TextIO:
    """Return `sys.stderr` or, in a cell that Quarto renders, the kernel's own standard error.

    Quarto would publish whatever a cell writes to `sys.stderr` as part of the page.
    """
    is_kernel_stream = type(sys.stderr).__module__.startswith("ipykernel")
    if is_kernel_stream and "QUARTO_DOCUMENT_PATH" in os.environ:
        return _open_kernel_stderr()
    return sys.stderr


@functools.cache
def _open_kernel_stderr() -> TextIO:
    try:
        # ipykernel captures descriptor 2 as well, and `fileno` returns its copy of the original.
        descriptor = sys.stderr.fileno()
    except OSError:  # Descriptor 2 is not captured.
        descriptor = 2
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)


def create_progress_bar(
    description: str, items: Iterable[Any] | None = None, **options: Any
) -> tqdm:
    """Return a progress bar over `items`. `options` are passed to tqdm."""
    stream = get_log_stream()
    interval = _TERMINAL_REFRESH_SECONDS if stream.isatty() else _LOG_REFRESH_SECONDS
    return tqdm(items, desc=description, mininterval=interval, file=stream, **options)


@contextmanager
def track_token_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar for at most `total` tokens, and yield a callback that adds a count to it."""
    tracker, last_update_time = current_tracker.get(), time.monotonic()
    with create_progress_bar(description, total=total, unit="token") as bar:

        def add_tokens(token_count: int) -> None:
            nonlocal last_update_time
            if tracker:
                now = time.monotonic()
                remaining_count = total - bar.n - token_count
                tracker.record_tokens(token_count, now - last_update_time, remaining_count)
                last_update_time = now
                bar.set_postfix_str(tracker.format_progress(), refresh=False)
            bar.update(token_count)

        yield add_tokens
        bar.total = bar.n  # Some responses end before the token limit.


def log_message(message: str) -> None:
    """Log `message` without disturbing an open progress bar."""
    tqdm.write(message, file=get_log_stream())


@functools.cache
def log_once(message: str) -> None:
    """Log `message`, unless this process already has."""
    log_message(message)


def log_step(message: str) -> None:
    """Log `message`, followed by the progress of the whole run if that is tracked."""
    tracker = current_tracker.get()
    log_message(f"{message} ({tracker.format_progress()})" if tracker else message)
