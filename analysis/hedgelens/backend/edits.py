"""Validating, shifting and describing edits. Importing this module does not load llama.cpp."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hedgelens.backend.requests import Ablation, AnyEdit, Edit, Request, Steering
from hedgelens.errors import InputError


def check_edits(request: Request, width: int) -> None:
    """Raise `InputError` unless each edit has a vector of `width` and anchors inside `request`."""
    min_anchor, max_anchor = 1 - len(request.prompt), request.max_output_length - 1
    for edit in request.edits:
        if np.shape(edit.vector) != (width,):
            field_name = "direction" if isinstance(edit, Ablation) else "vector"
            raise InputError(
                f"`{type(edit).__name__}.{field_name}` for prompt {request.name} has shape "
                f"{np.shape(edit.vector)}; expected a vector of width {width}."
            )
        for anchor in edit.anchors or ():
            if not min_anchor <= anchor <= max_anchor:
                field_name = "anchor" if isinstance(edit, Edit) else "anchors"
                verb = "is" if isinstance(edit, Edit) else "contains"
                raise InputError(
                    f"`{type(edit).__name__}.{field_name}` for prompt {request.name} {verb} "
                    f"{anchor}; expected an anchor from {min_anchor} to {max_anchor}."
                )


def shift_edits(edits: Iterable[AnyEdit], origin: int, output_length: int) -> list[AnyEdit]:
    """Return `edits` for a request over the same tokens whose anchor 0 is their anchor `origin`.

    Anchors past that request's `output_length` tokens are dropped.
    """
    shifted_edits: list[AnyEdit] = []
    for edit in edits:
        old_anchors = range(origin + output_length) if edit.anchors is None else edit.anchors
        anchors = [anchor - origin for anchor in old_anchors if anchor - origin < output_length]
        if not anchors:
            continue
        if isinstance(edit, Edit):
            shifted_edits.append(replace(edit, anchor=anchors[0]))
        else:
            shifted_edits.append(replace(edit, anchors=anchors))
    return shifted_edits


def describe_edits(edits: Sequence[AnyEdit]) -> list[list[Any]]:
    """Return the JSON value by which `edits` enter a key. This is part of the cache format."""
    descriptions: list[list[Any]] = []
    for edit in edits:
        if isinstance(edit, Edit):
            descriptions.append([edit.anchor, edit.layer, edit.replaces, edit.vector_hash])
        else:
            kind = "steering" if isinstance(edit, Steering) else "ablation"
            anchors = None if edit.anchors is None else list(edit.anchors)
            descriptions.append([kind, anchors, edit.layer, edit.vector_hash])
    return descriptions
