"""Importing the modules in a project's `analysis/` directory that define experiments."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hedgelens.api.experiment_decorator import EXPERIMENT_MARKER, experiment
from hedgelens.errors import InputError
from hedgelens.pipeline.project_stages import describe_project_error

_import_directories: list[Path] = []  # those that this module has put on `sys.path`


def import_experiment_functions(directory: Path) -> list[Callable[..., Any]]:
    """Return the marked functions of `directory/*.py`, by file name and then in source order.

    Only files that use the decorator are run, so the directory may also hold scripts. The
    project's modules are always run afresh, because a key describes the files as they are now.
    """
    paths = [path for path in sorted(directory.glob("[!.]*.py")) if _uses_decorator(path)]
    if not paths:
        return []
    _unload_imported_modules()
    for path in directory.glob("[!.]*.py"):
        _check_module_name(path)
    _import_directories.append(directory)
    sys.path.append(str(directory))
    importlib.invalidate_caches()

    functions = []
    for path in paths:
        for value in vars(_import_module(path)).values():
            is_marked = callable(value) and getattr(value, EXPERIMENT_MARKER, False) is True
            if is_marked and value.__module__ == path.stem and value not in functions:
                functions.append(value)
    return functions


def _uses_decorator(path: Path) -> bool:
    source = path.read_bytes()
    if b"hedgelens" not in source or experiment.__name__.encode() not in source:
        return False
    try:
        tree = ast.parse(source, path)
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: SyntaxError: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr == experiment.__name__:
            return True
        if isinstance(node, ast.alias) and node.name == experiment.__name__:
            return True
    return False


def _unload_imported_modules() -> None:
    while _import_directories:
        directory = _import_directories.pop()
        if str(directory) in sys.path:
            sys.path.remove(str(directory))
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if module else None
            is_package_module = name.partition(".")[0] == "hedgelens"
            if file and not is_package_module and Path(file).is_relative_to(directory):
                del sys.modules[name]


def _check_module_name(path: Path) -> None:
    """`import NAME` must mean this file, or its key would describe other code than was run."""
    if not path.stem.isidentifier():
        if _uses_decorator(path):
            raise InputError(f"{path}: expected a Python module name, such as my_experiment.py.")
        return
    if path.stem.startswith("__"):
        return
    spec = importlib.util.find_spec(path.stem)
    if spec and spec.origin != str(path):
        raise InputError(f"{path} has the name of the installed module {path.stem}. Rename it.")


def _import_module(path: Path) -> Any:
    # Cached bytecode is checked only by size and by the second, so it can miss a quick edit.
    writes_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(path.stem)
    except Exception as error:
        raise describe_project_error(error, path) from error
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
