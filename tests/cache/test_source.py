"""Which edits change a source fingerprint. Each case is a set of files and a text replacement."""

import ast
import shutil

import pytest

from hedgelens.cache.native_source import fingerprint_native_source
from hedgelens.cache.source import SourceIndex
from hedgelens.errors import InputError
from hedgelens.locations import PACKAGE_DIRECTORY, get_native_directory
from tests.cache.source_edits import write_modules

LIBRARY = {
    "pkg/__init__.py": "lazy from pkg.sub.deep import deep as exported",
    "pkg/progress.py": "def log(message): print(message)\ndef track(label, items): return items",
    "pkg/sub/__init__.py": "from .deep import deep as reexported\nfrom . import deep",
    "pkg/sub/deep.py": "def deep(): return 111\ndef unused(): return 999",
    "pkg/first.py": "def helper(): return 1\ndef _private(): return 5",
    "pkg/second.py": "def helper(): return 2",
}


def compute_fingerprint(directory, sources, old="", new=""):
    if isinstance(sources, str):
        sources = {"pkg/main.py": sources}
    sources = LIBRARY | sources
    assert any(old in source for source in sources.values())
    write_modules(directory, {name: text.replace(old, new) for name, text in sources.items()})
    index = SourceIndex(directory / "pkg", [directory / "analysis"], inert=["progress"])
    module = "pkg.main" if "pkg/main.py" in sources else "experiment"
    return index.fingerprint((module, "stage"))


@pytest.mark.parametrize(
    "main",
    [
        "from .sub.deep import deep\ndef stage(): return deep()",
        "from . import sub\ndef stage(): return sub.deep.deep()",
        "from .sub import reexported\ndef stage(): return reexported()",
        "import pkg.sub.deep\ndef stage(): return pkg.sub.deep.deep()",
        "import pkg.sub.deep as module\ndef stage(): return module.deep()",
        "import pkg\ndef stage(): return pkg.exported()",
        "from pkg.sub.deep import *\ndef stage(): return deep()",
        "from pkg.sub import *\ndef stage(): return reexported()",
        "def stage():\n from .sub.deep import deep as local\n return local()",
        "def stage():\n import pkg.sub.deep\n return pkg.sub.deep.deep()",
        "try:\n from pkg.sub.deep import deep\nexcept ImportError:\n deep = None\n"
        "def stage(): return deep()",
        "from pkg import exported\nclass A:\n exported = exported\ndef stage(): A.exported()",
    ],
)
@pytest.mark.parametrize("in_project", [False, True])
def test_import_is_followed_to_the_used_definition_only(tmp_path, main, in_project):
    sources = main
    if in_project:
        helpers = main.replace("from . ", "from pkg ").replace("from .", "from pkg.")
        experiment = "import helpers\ndef stage(): return helpers.stage()"
        sources = {"analysis/experiment.py": experiment, "analysis/helpers.py": helpers}
    original = compute_fingerprint(tmp_path, sources)
    assert compute_fingerprint(tmp_path, sources, "111", "112") != original
    assert compute_fingerprint(tmp_path, sources, "999", "998") == original


REGISTRY = """
TABLE = {}
def register(function):
    TABLE[len(TABLE)] = function
    return function
def stage(): return TABLE[0]()
"""
LOG = "from pkg.progress import log, track\n"
# fmt: off
VALUE_EDITS = {
    "warn argument": ("def warn_level(x): x.append(1)\ndef stage(x): warn_level(x[3])", "3", "4"),
    "warnings.warn argument": ("import warnings\ndef stage(): warnings.warn('aa')", "aa", "b"),
    "function named like a logger": ("def log(x): A[0] = x\ndef stage(): log('aa')", "aa", "b"),
    "shadowed logger": (LOG + "def stage(log): log('aa')", "aa", "b"),
    "call in a message": (LOG + "def stage(x): log(f'{x.pop(3)}')", "3", "4"),
    "walrus in a message": (LOG + "def stage():\n log(f'{(x := 3)}')\n return x", "3", "4"),
    "guard in a message": (LOG + "def stage(x): log(x.pop() if x[3] else '')", "3", "4"),
    "iterator in a message": (LOG + "def stage(x, y): log(f'{list(x)}')", "list(x", "list(y"),
    "call in an error message": ("def stage(x): raise ValueError(f'{x.pop(3)}')", "3", "4"),
    "call in an assert message": ("def stage(x): assert x, x.pop(3)", "3", "4"),
    "items of a progress bar": (LOG + "def stage(): return sum(track('', range(3)))", "3", "4"),
    "exception value": ("def stage(): raise StopIteration(3)", "3", "4"),
    "exception type": ("def stage(): raise KeyError('')", "Key", "Value"),
    "caught message": (
        "def fail(): raise ValueError('aa')\n"
        "def stage():\n try: fail()\n except ValueError as error: return str(error).upper()",
        "aa", "b",
    ),
    "field annotation": ("class A(Base):\n x: int\ndef stage(): return A(x='1')", "int", "str"),
    "forward reference": ("class B: y = 3\nclass A:\n x: 'B'\ndef stage(): return A()", "3", "4"),
    "type alias": ("type X = int\nclass A:\n x: X\ndef stage(): return A()", "= int", "= str"),
    "validated annotation": (
        "import pydantic\n@pydantic.validate_call\ndef stage(x: int): return x", ": int", ": str",
    ),
    "introspected annotation": (
        "import pydantic\ndef f(x: int): return x\ndef stage(): pydantic.validate_call(f)('1')",
        ": int", ": str",
    ),
    "same name in two modules": (
        "from pkg import first, second\ndef stage(): return first.helper() - second.helper()",
        "first.helper() - second", "second.helper() - first",
    ),
    "swapped aliases": (
        "from math import sin as f, cos as g\ndef stage(): return f(1) - g(1)",
        "sin as f, cos as g", "cos as f, sin as g",
    ),
    "swapped parameters": (
        "def _f(a, b): return a - b\ndef stage(): return _f(a=1, b=2)",
        "(a, b): return a - b", "(b, a): return b - a",
    ),
    "swapped stage parameters": (
        "def stage(a, b): return a - b", "(a, b): return a - b", "(b, a): return b - a",
    ),
    "swapped private methods": (
        "class A:\n def _x(s): return 1\n def _y(s): return 2\n"
        "def stage(): return A()._x() - A()._y()",
        "_x() - A()._y", "_y() - A()._x",
    ),
    "private attribute by string": (
        "class A:\n _xx = 1\n y = _xx\ndef stage(): return getattr(A, '_xx', 0)",
        "_xx = 1\n y = _xx", "_z = 1\n y = _z",
    ),
    "module as a value": ("from pkg import first\ndef stage(n): getattr(first, n)", "n 5", "n 6"),
    "dynamic import": (
        "import importlib\ndef stage(n): return importlib.import_module(n).deep()", "111", "112",
    ),
    "globals": ("X = 3\ndef stage(name): return globals()[name]", "3", "4"),
    "locals": ("def stage():\n aa = 1\n return locals()", "aa", "b"),
    "pandas query": ("X = 3\ndef stage(table): return table.query('a > @X')", "3", "4"),
    "aggregate name": ("def _aa(x): return 1\ndef stage(x): return x.agg([_aa])", "_aa", "_b"),
    "function name": ("def _aa(): pass\ndef stage(): return _aa.__name__", "_aa", "_b"),
    "nested name": ("def stage():\n def aa(): pass\n return aa.__name__", "aa", "b"),
    "class name": ("class _Aa: pass\ndef stage(): return type(_Aa()).__name__", "_Aa", "_B"),
    "docstring as a value": ("def f():\n 'aa'\ndef stage(): return f.__doc__", "aa", "b"),
    "global statement": ("X = 1\ndef stage():\n global X\n X += 1", " global X\n", ""),
    "import-time mutation": ("X = []\nX.append(3)\ndef stage(): return X", "3", "4"),
    "order of rebinding": (
        "X = 1\nY = X\nX = 2\ndef stage(): return Y", "Y = X\nX = 2", "X = 2\nY = X",
    ),
    "shared generator": (
        "import random\nR = random.Random(0)\nX = R.sample('abcd', 3)\nY = R.random()\n"
        "def stage(): return Y",
        "3", "4",
    ),
    "registering decorator": (REGISTRY + "@register\ndef _f(): return 3", "3", "4"),
    "registering call": (REGISTRY + "_ = register(lambda: 3)", "3", "4"),
    "singledispatch": (
        "import functools\n@functools.singledispatch\ndef f(x): pass\n"
        "@f.register\ndef _(x: int): return 3\ndef stage(): return f(1)",
        "3", "4",
    ),
    "subclass hook": (
        "class A:\n def __init_subclass__(c): A.last = c\nclass B(A): x = 3\n"
        "def stage(): return A.last.x",
        "3", "4",
    ),
    "module imported for its effect": (
        {
            "analysis/experiment.py": "import setup, helpers\ndef stage(): return helpers.X",
            "analysis/setup.py": "import helpers\nhelpers.X = 3",
            "analysis/helpers.py": "X = 0",
        },
        "3", "4",
    ),
}
NEUTRAL_EDITS = {
    "docstring": ("'aa'\ndef stage():\n 'aa'\n return 1", "aa", "b"),
    "comment": ("def stage(): return 1 # aa", "aa", "b"),
    "annotation": ("def stage(x: int) -> int:\n y: int = x\n return y", " int", " float"),
    "removed annotation": ("X: int = 1\ndef stage():\n y: int = X\n return y", ": int", ""),
    "lazy import": ("import pkg\ndef stage(): pkg.exported()", "import pkg", "lazy import pkg"),
    "error message": ("def stage(x): raise ValueError(f'aa {x}')", "aa {x}", "b {sorted(x)}"),
    "wrapped error": (
        "def stage():\n try: raise KeyError('aa')\n"
        " except KeyError as error: raise ValueError(f'{error}') from error",
        "aa", "b",
    ),
    "assert message": ("def stage(x): assert x, 'aa'", "aa", "b"),
    "log message": ("from pkg import progress as p\ndef stage(): p.log('aa')", "aa", "b"),
    "added log call": (LOG + "def stage(x): return x", "return x", "log(f'{len(x)}'); return x"),
    "progress label": (LOG + "def stage(): return track('aa', [])", "aa", "b"),
    "main block": ("def stage(): pass\nif __name__ == '__main__': print(3)", "3", "4"),
    "local": ("def stage():\n aa = 1\n return [aa for _ in 'x']", "aa", "b"),
    "local that shadows a global": ("aa = 3\ndef stage():\n aa = 1\n return aa", "3", "4"),
    "comprehension variable": ("def stage(x): return [aa for aa in x]", "aa", "x"),
    "lambda parameter": ("def stage(x): return min(x, key=lambda aa: -aa)", "aa", "b"),
    "nested function": ("def stage():\n def aa(): pass\n return aa()", "aa", "b"),
    "exception variable": ("def stage():\n try: 1\n except KeyError as aa: return aa", "aa", "b"),
    "pattern variable": ("def stage(x):\n match x:\n  case [*aa]: return aa", "aa", "b"),
    "positional parameter": ("def _f(aa, c): return aa - c\ndef stage(): _f(1, c=2)", "aa", "b"),
    "private function": ("def _aa(x): return _aa(x)\ndef stage(x): map(_aa, x)", "_aa", "_z"),
    "private constant": ("_AA, _B = 1, 2\ndef stage(): return _AA", "_AA", "_Z"),
    "private class": ("class _Aa: pass\ndef stage(): return _Aa()", "_Aa", "_Z"),
    "private dataclass beside a use of __name__": (
        "from dataclasses import dataclass\n@dataclass\nclass _Aa: pass\n"
        "def stage(f): return _Aa(), f.__name__",
        "_Aa", "_Z",
    ),
    "private method": ("class A:\n def _aa(s): pass\ndef stage(): A()._aa()", "_aa", "_z"),
    "library alias": ("import numpy as aa\ndef stage(): return aa.pi", "aa", "np"),
    "import form": (
        "import numpy\ndef stage(): return numpy.pi",
        "import numpy\ndef stage(): return numpy.pi",
        "def stage():\n from numpy import pi\n return pi",
    ),
    "moved definition": (
        "from pkg.first import helper\ndef stage(): return helper()",
        "from pkg.first import helper", "def helper(): return 1",
    ),
    "other function with the same decorator": (
        REGISTRY.replace("def stage(): return TABLE[0]()", "@register\ndef stage(): return 1")
        + "@register\ndef other(): return 3",
        "3", "4",
    ),
}
# fmt: on


@pytest.mark.parametrize("case", VALUE_EDITS)
def test_edit_that_can_change_a_value_changes_fingerprint(tmp_path, case):
    sources, old, new = VALUE_EDITS[case]
    assert compute_fingerprint(tmp_path, sources, old, new) != compute_fingerprint(
        tmp_path, sources
    )


@pytest.mark.parametrize("case", NEUTRAL_EDITS)
def test_neutral_edit_keeps_fingerprint(tmp_path, case):
    sources, old, new = NEUTRAL_EDITS[case]
    edited = compute_fingerprint(tmp_path / "moved", sources, old, new)
    assert edited == compute_fingerprint(tmp_path, sources)


def test_project_function_reaches_package_through_lazy_export(tmp_path):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "hedgelens")
    source = "import hedgelens\ndef count(run): return hedgelens.probe(run)"
    write_modules(tmp_path, {"analysis/my_experiment.py": source})

    def compute_project_fingerprint():
        return SourceIndex(package, [tmp_path / "analysis"]).fingerprint(("my_experiment", "count"))

    original = compute_project_fingerprint()
    for path in package.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == "probe":
                node.body.insert(1, ast.parse("print()").body[0])
                path.write_text(ast.unparse(tree), encoding="utf-8")
    assert compute_project_fingerprint() != original


def test_unknown_root_and_syntax_error_are_named(tmp_path):
    with pytest.raises(LookupError, match=r"pkg\.main\.stage"):
        compute_fingerprint(tmp_path, "def other(): pass")
    with pytest.raises(InputError, match=r"experiment\.py, line 2"):
        compute_fingerprint(tmp_path, {"analysis/experiment.py": "\ndef stage(:"})


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("exact/matmul_tiles.h", "ROWS = 6"),
        ("build.sh", "LLAVA_BUILD=OFF"),
        ("patches/0003-huge-pages.patch", "MADV_HUGEPAGE"),
    ],
)
def test_native_fingerprint_covers_code_but_not_comments(tmp_path, name, code):
    directory = shutil.copytree(get_native_directory(), tmp_path / "native")
    path, original = directory / name, fingerprint_native_source(directory)
    comment = {".h": "/* comment */\n", ".sh": "# comment\n", ".patch": "+// comment\n"}
    path.write_text(path.read_text() + comment[path.suffix])
    assert fingerprint_native_source(directory) == original
    path.write_text(path.read_text().replace(code, code + "2"))
    assert fingerprint_native_source(directory) != original
