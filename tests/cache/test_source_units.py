"""Coverage finds the functions with a branch that did not run, and their hashes ignore names."""

import itertools
import runpy
import textwrap

import pytest

from hedgelens.cache.source_coverage import measure_coverage
from hedgelens.cache.source_modules import Symbol
from hedgelens.cache.source_units import UnitIndex
from tests.cache.source_edits import write_modules

CLASS_SOURCE = """
_SCALE = 2

def _double(value): return value * _SCALE
def _halve(value): return value / 2
def shift(value): return value + 1

class Base:
    def _inherited(self): return 3

class Main(Base):
    def __init__(self): self._first, self._second = 1, 2
    def _helper(self): return 4
    def other(self): return 5
    def run(self, value):
        if value < 0:
            message = "negative"
            raise ValueError(message)
        total = _double(self._first) + shift(value)
        return total + self._helper() + self._inherited()
"""


@pytest.fixture
def index_source(tmp_path):
    """A function that writes the module `package.main`, and returns its index and its units."""
    directories = (tmp_path / str(number) / "package" for number in itertools.count())

    def write_and_index(source, root):
        package = next(directories)
        write_modules(package, {"__init__.py": "", "main.py": source})
        index = UnitIndex(package, ())
        units = index.list_reachable_units([Symbol("package.main", root)], (), lambda unit: False)
        return index, {unit.name: unit for unit in units}

    return write_and_index


@pytest.mark.parametrize(
    ("body", "incomplete_inputs", "complete_inputs"),
    [
        ("return x", [], [1]),
        ("if x:\n    return 1\nreturn 2", [1], [1, 0]),
        ("if x:\n    x += 1\nreturn x", [1], [1, 0]),
        ("return 1 if x else 2", [0], [0, 1]),
        ("return x or 2", [1], [1, 0]),
        ("return [item for item in range(x) if item]", [1], [2]),
        ("for item in range(x):\n    x += item", [0], [1]),
        ("return sorted(range(x), key=lambda item: -item)", [0], [1]),
        ("try:\n    return 1 / x\nexcept ZeroDivisionError:\n    return 0", [1], [1, 0]),
        ("if any(item for item in range(x)):\n    return 1", [2], [2, 1]),
        ("if x < 0:\n    text = 'x'\n    raise ValueError(text)\nreturn x", [], [1]),
    ],
)
def test_function_has_a_gap_until_every_branch_has_run(
    index_source, body, incomplete_inputs, complete_inputs
):
    _, units = index_source("def run(x):\n" + textwrap.indent(body, "    "), "run")
    unit = units["main.run"]
    for inputs, has_gap in ((incomplete_inputs, True), (complete_inputs, False)):
        run = runpy.run_path(str(unit.path))["run"]
        with measure_coverage(unit.path.parent) as coverage:
            for value in inputs:
                run(value)
        assert bool(unit.find_gaps(coverage)) == has_gap


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        *(
            (name, f"{name}_renamed", True)
            for name in ("total", "_double", "_helper", "_inherited", "_first")
        ),
        ("_SCALE", "_FACTOR", True),
        ('"negative"', '"below 0"', True),
        ("return 5", "return 6", True),
        ("value + 1", "value + 2", True),
        ("_SCALE = 2", "_SCALE = 3", False),
        ("= _double(", "= _halve(", False),
        ("_double(self._first)", "_double(self._second)", False),
        ("return 4", "return 6", False),
        ("return 3", "return 6", False),
        ("value < 0", "value < 1", False),
    ],
)
def test_method_hash_covers_its_private_helpers_but_not_their_names(
    index_source, old, new, is_same
):
    hashes = set()
    for source in (CLASS_SOURCE, CLASS_SOURCE.replace(old, new)):
        index, units = index_source(source, "Main")
        hashes.add(index.fingerprint_unit(units["main.Main.run"]))
    assert old in CLASS_SOURCE and (len(hashes) == 1) == is_same
