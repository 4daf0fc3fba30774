"""A probe as one .npz file: numeric arrays, and JSON for the metadata. Nothing is pickled."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.errors import InputError
from hedgelens.locations import PACKAGE_DIRECTORY
from hedgelens.probing.events import EventSpec
from hedgelens.probing.fitted_probe import FittedProbe

_FORMAT_VERSION = 1
BUNDLED_PROBE_PATHS = {"paper": PACKAGE_DIRECTORY / "api" / "paper-probe.npz"}


@dataclass(frozen=True)
class TrainedProbe:
    """A fitted probe with the metadata that is saved beside it."""

    fitted: FittedProbe
    layer: int
    model: dict[str, Any]
    event_spec: EventSpec
    curve: pd.DataFrame  # the out-of-fold scores by offset


def write_probe(trained: TrainedProbe, path: Path) -> None:
    """Write `trained` to `path` atomically. An existing file is replaced only if it is a probe.

    Spans index the training text, so they are not saved.
    """
    metadata = {
        "format": _FORMAT_VERSION,
        "layer": trained.layer,
        "model": trained.model,
        "words": trained.event_spec.words,
        "pattern": trained.event_spec.pattern,
        "curve": trained.curve.to_dict("list"),
    }
    try:
        target = path.resolve()  # so that a symbolic link stays a link
        _check_replaceable(target)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".probe-") as directory:
            temporary_path = Path(directory, "probe.npz")
            with temporary_path.open("wb") as file:
                np.savez_compressed(file, about=json.dumps(metadata), **asdict(trained.fitted))
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot save the probe to {path}: {error.strerror or error}.") from None


def _check_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` exists and is not a probe that this version can read."""
    if not path.exists():
        return
    try:
        _parse_probe_file(path)
    except InputError as error:
        raise InputError(f"{error} `save` replaces only a probe: choose another path.") from None


def read_probe(name: str | Path) -> TrainedProbe:
    """Read the probe at the path `name`, or the bundled probe with that name."""
    path = BUNDLED_PROBE_PATHS.get(str(name)) or Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"There is no probe {name}. Give a file, or one of: {', '.join(BUNDLED_PROBE_PATHS)}."
        )
    return _parse_probe_file(path)


def _parse_probe_file(path: Path) -> TrainedProbe:
    """Parse the existing file `path`, or raise `InputError`."""
    invalid_error = InputError(f"{path} is not a probe that hedgelens saved, or is damaged.")
    if not path.is_file():
        raise invalid_error
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            metadata = json.loads(archive["about"].item())
            if metadata["format"] > _FORMAT_VERSION:
                raise InputError(
                    f"{path} has probe format {metadata['format']}; this version reads up to "
                    f"{_FORMAT_VERSION}. Upgrade hedgelens."
                )
            fitted = FittedProbe(archive["parameters"], archive["mean"], archive["deviation"])
        event_spec = EventSpec(tuple(metadata["words"]), metadata["pattern"])
        curve = pd.DataFrame(metadata["curve"])
        return TrainedProbe(fitted, metadata["layer"], metadata["model"], event_spec, curve)
    except InputError:
        raise
    except OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error:
        raise invalid_error from None
