"""Seeded renames and mutations, of a small program that is executed and of the package itself."""

import ast
import dis
import importlib
import random
import shutil
import sys

import pytest

from hedgelens.cache.source import SourceIndex
from hedgelens.inference.code_keys import INERT_MODULES
from hedgelens.locations import PACKAGE_DIRECTORY
from tests.cache import source_edits as edits

PURE_SUBPACKAGES = ("probing", "stats")
PROGRAM = {
    "sample/__init__.py": "from .numbers import scale as rescale\n",
    "sample/progress.py": "def log(message): pass\n",
    "sample/numbers.py": """
import math as m
_BASE = 2
_WEIGHTS = [1, 2]
_COUNT = len(_WEIGHTS)
_WEIGHTS.append(5)
_HANDLERS = {}
def _register(function):
    _HANDLERS[len(_HANDLERS)] = function
    return function
@_register
def _double(value): return value * 2
@_register
def _shift(value): return value + 7
def _helper(left, right): return left - right * _BASE
def scale(value, factor=3):
    total = sum(weight * value for weight in _WEIGHTS if weight > 1) + _COUNT
    return _HANDLERS[0](_helper(right=total, left=factor)) + m.floor(2.5)
""",
    "sample/main.py": """
import sample.numbers
from dataclasses import dataclass
from .progress import log as report
_BASE = 3
def _helper(left, right): return left + right * _BASE
@dataclass
class _Box:
    size: int = 4
    def _grow(self): return self.size + 1
    @property
    def area(self): return self._grow() * self.size
def _check(value):
    if value > 2:
        raise ValueError(f"large {value}")
def stage(value=5, factor=2):
    from . import rescale as apply
    items = [index * value for index in range(4)]
    report(f"dropped {items.pop(1)} of {len(items)}")
    total = 0
    def add(step):
        nonlocal total
        total += step - factor
    for index in items:
        add(index)
    try:
        _check(value)
    except ValueError as error:
        items.append(str(error))
    return items, total, apply(value), sample.numbers.scale(1, factor), _helper(1, 2), _Box().area
""",
}


def run_program(directory):
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        return repr(importlib.import_module("sample.main").stage(value=6, factor=1))
    except Exception:  # a mutant that fails has no value to cache
        return None
    finally:
        sys.path.pop(0)
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Write the given sources, and return the program's output and fingerprint."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def evaluate_sources(sources):
        edits.write_modules(tmp_path, sources)
        if (output := run_program(tmp_path)) is None:
            return None, None
        index = SourceIndex(tmp_path / "sample", inert=["progress"])
        return output, index.fingerprint(("sample.main", "stage"))

    return evaluate_sources


@pytest.mark.parametrize("seed", range(5))
def test_renames_keep_output_and_fingerprint(evaluate, seed):
    renamed = dict(PROGRAM)
    for name in ("sample/main.py", "sample/numbers.py"):
        renamed[name] = edits.rename_identifiers(PROGRAM[name], random.Random(seed))
        assert "_helper" not in renamed[name] and "total" not in renamed[name]
    output, fingerprint = evaluate(PROGRAM)
    assert output and evaluate(renamed) == (output, fingerprint)


@pytest.mark.parametrize("name", ["sample/main.py", "sample/numbers.py"])
def test_mutation_that_changes_output_changes_fingerprint(evaluate, name):
    original_output, original_fingerprint = evaluate(PROGRAM)
    tree = ast.parse(PROGRAM[name])
    mutations = [
        *edits.list_mutations(ast.walk(tree), ["value", "total", "_BASE"]),
        *edits.list_structural_mutations(tree),
    ]
    changed_count = 0
    for mutation in mutations:
        source = edits.unparse_with_mutation(tree, mutation)
        output, fingerprint = evaluate(PROGRAM | {name: source})
        if output not in (None, original_output):
            changed_count += 1
            assert fingerprint != original_fingerprint, source
    assert changed_count > 30


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "hedgelens", ignore=shutil.ignore_patterns("*.pyc")
    )


def list_modules(package):
    """Return the module name of each source file that enters keys."""
    paths = (path for path in sorted(package.rglob("[!_]*.py")) if path.stem not in INERT_MODULES)
    return {
        path: ".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths
    }


def test_renames_throughout_package_keep_fingerprints(package):
    modules, generator = list_modules(package), random.Random(0)
    roots = [
        (module, node.name)
        for path, module in modules.items()
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
        if module.split(".")[1] in PURE_SUBPACKAGES
        or (module.split(".")[1] == "experiments" and "labels: Labels" in ast.unparse(node.args))
    ]
    assert len(roots) > 40
    index = SourceIndex(package, inert=INERT_MODULES)
    expected = {root: index.fingerprint(root) for root in roots}
    for path in modules:
        source = edits.rename_identifiers(path.read_text(encoding="utf-8"), generator)
        path.write_text(source, encoding="utf-8")
    index = SourceIndex(package, inert=INERT_MODULES)
    assert [root for root in roots if index.fingerprint(root) != expected[root]] == []


def test_mutation_of_package_function_changes_fingerprint_of_its_caller(package):
    """Callers are found in the compiled bytecode, independently of the source index."""
    paths = {module: path for path, module in list_modules(package).items()}
    calls = []
    for module in paths:
        if module.split(".")[1] in PURE_SUBPACKAGES:
            namespace = vars(importlib.import_module(module))
            functions = {
                name: value
                for name, value in namespace.items()
                if getattr(value, "__module__", None) in paths and hasattr(value, "__code__")
            }
            for name, caller in functions.items():
                instructions = dis.get_instructions(caller)
                loaded = {item.argval for item in instructions if item.opname == "LOAD_GLOBAL"}
                used = loaded & functions.keys()
                if caller.__module__ == module:
                    calls += [((module, name), functions[callee]) for callee in sorted(used)]

    generator, original = random.Random(0), SourceIndex(PACKAGE_DIRECTORY, inert=INERT_MODULES)
    checked_count = 0
    for caller, callee in generator.sample(calls, 60):
        path = paths[callee.__module__]
        source = path.read_text(encoding="utf-8")
        tree = ast.parse(source)
        definition = next(
            node for node in tree.body if getattr(node, "name", "") == callee.__name__
        )
        nodes = [
            node
            for statement in ast.walk(definition)
            if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and statement.value
            for node in ast.walk(statement.value)
        ]
        if mutations := list(edits.list_mutations(nodes, ["sum"])):
            mutated = edits.unparse_with_mutation(tree, generator.choice(mutations))
            path.write_text(mutated, encoding="utf-8")
            fingerprint = SourceIndex(package, inert=INERT_MODULES).fingerprint(caller)
            assert fingerprint != original.fingerprint(caller), (caller, callee)
            path.write_text(source, encoding="utf-8")
            checked_count += 1
    assert checked_count >= 50
