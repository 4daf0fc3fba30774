"""Parsing GGUF filenames: the part of a split file, the quantisation, and the file's purpose."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hedgelens.errors import InputError

_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# The files that llama.cpp skips: projectors, calibration data, and draft models.
_AUXILIARY_FILE = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")


def list_split_files(path: Path) -> list[Path]:
    """Return every part of the split GGUF that `path` belongs to, or `[path]` if not split."""
    if not _SPLIT_SUFFIX.search(path.name):
        return [path]
    return sorted(
        sibling
        for sibling in path.parent.iterdir()
        if _SPLIT_SUFFIX.search(sibling.name) and _get_stem(sibling.name) == _get_stem(path.name)
    )


def is_model_file(filename: str) -> bool:
    return filename.endswith(".gguf") and not _AUXILIARY_FILE.search(PurePosixPath(filename).name)


def choose_gguf(repo_id: str, quant: str, filenames: Iterable[str]) -> list[str]:
    """Return the parts of the one GGUF model among `filenames` that `quant` selects.

    In order of precedence, `quant` is the file's full name, its suffix after the repository's
    name, or any suffix. An auxiliary file is selected only by its full name.
    """
    stems = {name: _get_stem(name) for name in sorted(filenames) if name.endswith(".gguf")}
    model_stems = {name: stem for name, stem in stems.items() if is_model_file(name)}
    quant_pattern, model_pattern = _build_name_patterns(repo_id, quant)
    for candidates, pattern in (
        (stems, quant_pattern),
        (stems, f".*/{quant_pattern}"),
        (model_stems, f"(.*/)?{model_pattern}[-._]{quant_pattern}"),
        (model_stems, f".*[-._]{quant_pattern}"),
    ):
        matches = [name for name, stem in candidates.items() if re.fullmatch(pattern, stem, re.I)]
        if matches:
            break
    if len({stems[name] for name in matches}) != 1:
        choices = sorted({stems[name] for name in matches or model_stems})
        raise InputError(
            f"{repo_id} has {'several' if matches else 'no'} GGUF files named {quant}. Give "
            f"{repo_id}:NAME with one of: {', '.join(choices) or 'none'}."
        )
    return matches


def is_unambiguous_choice(repo_id: str, quant: str, filenames: list[str]) -> bool:
    """Return whether `filenames`, chosen from a partial listing, are the complete named model.

    A file that only ends in `quant`, such as `m-UD-Q4_K_M.gguf` for `Q4_K_M`, is not.
    """
    split_suffix = _SPLIT_SUFFIX.search(filenames[0])
    part_count = int(split_suffix[1]) if split_suffix else 1
    if len(filenames) != part_count:
        return False
    quant_pattern, model_pattern = _build_name_patterns(repo_id, quant)
    pattern = f"(.*/)?({model_pattern}[-._])?{quant_pattern}"
    return bool(re.fullmatch(pattern, _get_stem(filenames[0]), re.I))


def _build_name_patterns(repo_id: str, quant: str) -> tuple[str, str]:
    """Return regular expressions for `quant` and for the model's name in `repo_id`."""
    model_name = re.sub("(?i)-gguf$", "", repo_id.split("/")[1])
    return re.escape(_get_stem(quant)), re.escape(model_name)


def _get_stem(filename: str) -> str:
    return _SPLIT_SUFFIX.sub("", filename).removesuffix(".gguf")
