"""The CLI, with one module per command. Their imports are lazy, so that `--help` is fast."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable

import typer

from hedgelens.cli import (
    behaviour,
    build,
    capture,
    export,
    figure,
    init,
    keep,
    plan,
    prepare,
    probe,
    prune,
    run,
    status,
    verify,
)
from hedgelens.errors import HedgelensError
from hedgelens.threads import limit_threads

app = typer.Typer(
    help="Probe a language model's activations for the words that it is about to generate.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "capture": capture.capture_responses,
    "probe": probe.probe_directory,
    "init": init.init_project,
    "plan": plan.show_plan,
    "run": run.compute_study,
    "status": status.show_status,
    "prepare": prepare.prepare_render,
    "figure": figure.draw_figure,
    "export": export.export_result,
    "verify": verify.verify_study,
    "prune": prune.prune_cache,
    "keep": keep.keep_shard,
    "build": build.build_llama_cpp,
    "behaviour": behaviour.behaviour,
}
for name, command in _COMMANDS.items():
    app.command(name)(limit_threads(None)(command))


def main(arguments: list[str] | None = None) -> None:
    """Run the CLI on `arguments`, or on `sys.argv` as the process's entry point."""
    if arguments is None:
        # The cache survives a kill, and llama.cpp's callbacks would swallow a KeyboardInterrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        atexit.register(gc.freeze)  # skips about a second of garbage collection at exit
    try:
        app(arguments, prog_name="hedgelens")
    except (HedgelensError, OSError) as error:
        sys.exit(f"hedgelens: {error}")
