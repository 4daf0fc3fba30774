import dataclasses
import json
import math
import re
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hedgelens.cache import codec
from hedgelens.cache.codec_schema import build_schema, list_record_classes
from hedgelens.errors import InputError


class Interval(NamedTuple):
    low: float
    high: float | None


@dataclass(frozen=True)
class Result:
    table: pd.DataFrame
    array: np.ndarray
    by_temperature: dict[float, Interval]
    words: tuple[tuple[str, ...], ...]
    optional: Interval | None


@dataclass
class Tree:
    children: list[Tree]


@dataclass
class Derived:
    size: int = field(init=False)


@dataclass
class Seeded:
    seed: InitVar[int]


@dataclass
class Doubled:
    size: int

    def __post_init__(self):
        self.size *= 2


type Scores = dict[str, float]


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        assert repr(actual) == repr(expected)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif dataclasses.is_dataclass(expected):
        assert_identical(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    else:
        assert repr(actual) == repr(expected)


def round_trip(annotation, value, directory, compact=True):
    codec.write_result(annotation, value, directory, compact=compact)
    return codec.read_result(annotation, directory, np.load)


TABLE = pd.DataFrame({"id": ["a", "b", None], "p": [0.5, np.nan, np.inf], "count": [3, 1, 2]})
TABLES = [
    TABLE,
    TABLE[:0],
    TABLE.sort_values("count"),
    TABLE.set_index("id"),
    TABLE.set_index(["id", "count"]),
    TABLE.rename_axis("row"),
    TABLE.groupby("id").agg(["min", "max"]),
    TABLE.astype({"id": "category", "count": "Int64"}),
    TABLE.assign(tokens=[[1, 2], [], None], flag=[True, None, False]),
    pd.DataFrame(np.eye(2)),
    pd.DataFrame(),
]
SERIES = [TABLE["p"], TABLE["id"].value_counts(), pd.Series([[1], [2, 3]]), pd.Series([1], name=0)]
ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3).T,
    np.array(2.5),
    np.empty((0, 3), np.uint8),
    np.array([True]),
    np.array([np.nan], np.float16),
    np.array(["a", "bc"]),
    np.array([1j]),
]
KEYS = {
    str: st.sampled_from(
        ["", "a", "A", "a.a", ".a", "a/b", "../a", "0", "part-1", "é\0", "a" * 300]
    ),
    int: st.integers(),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
}
LEAF_TYPES = [
    *KEYS.items(),
    (None, st.none()),
    (float, st.sampled_from([math.nan, math.inf, -math.inf, -0.0])),
    (int | str | float, st.sampled_from([1, "1", 1.0, math.nan])),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (np.float32, st.floats(width=32).map(np.float32)),
    (np.uint64, st.integers(0, 2**64 - 1).map(np.uint64)),
    (np.bool_, st.booleans().map(np.bool_)),
    (Interval, st.builds(Interval, st.floats(), st.none() | st.floats())),
    (Annotated[Scores, "note"], st.dictionaries(KEYS[str], st.floats(), max_size=2)),
    (pd.DataFrame, st.sampled_from(TABLES)),
    (pd.Series, st.sampled_from(SERIES)),
    (np.ndarray, st.sampled_from(ARRAYS)),
    (npt.NDArray[np.float32], st.just(ARRAYS[0])),
]


@st.composite
def draw_type(draw, depth=3):
    """Draw an annotation, and a strategy for its values."""
    kinds = ["leaf", "optional", "list", "tuple", "pair", "dict", "dataclass"]
    kind = draw(st.sampled_from(kinds)) if depth else "leaf"
    if kind == "leaf":
        return draw(st.sampled_from(LEAF_TYPES))
    annotation, values = draw(draw_type(depth - 1))
    if kind == "optional":
        return (None if annotation is None else None | annotation), st.none() | values
    if kind == "list":
        return list[annotation], st.lists(values, max_size=2)
    if kind == "tuple":
        return tuple[annotation, ...], st.lists(values, max_size=2).map(tuple)
    if kind == "dict":
        key_type = draw(st.sampled_from(list(KEYS)))
        return dict[key_type, annotation], st.dictionaries(KEYS[key_type], values, max_size=3)
    second_annotation, second_values = draw(draw_type(depth - 1))
    if kind == "pair":
        return tuple[annotation, second_annotation], st.tuples(values, second_values)
    record = dataclasses.make_dataclass("Record", [("a", annotation), ("A", second_annotation)])
    return record, st.builds(record, values, second_values)


@given(draw_type(), st.data(), st.booleans())
def test_generated_value_round_trips(tmp_path_factory, generated_type, data, compact):
    annotation, values = generated_type
    value = data.draw(values)
    assert_identical(round_trip(annotation, value, tmp_path_factory.mktemp("c"), compact), value)


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[pd.DataFrame | None], [None, *TABLES]),
        (list[pd.Series | None], [None, *SERIES]),
        (list[np.ndarray | None], [None, *ARRAYS]),
        (pd.DataFrame | None, TABLE),
        (pd.DataFrame | None, None),
        (pd.DataFrame, pd.DataFrame({"a": np.arange(6000, dtype=np.uint16)})),
        (pd.DataFrame, pd.DataFrame({"a": np.arange(6000), "b": 0.5}, np.arange(6000)[::-1])),
        (list[float | None], [math.nan, None]),
        (dict[bool, list[int]], {False: [1, 2], True: []}),
        (dict[str, dict[str, np.ndarray]], {"a.b": {"c": ARRAYS[0]}, "a": {"b.c": ARRAYS[1]}}),
    ],
)
def test_example_round_trips(tmp_path, annotation, value, compact):
    assert_identical(round_trip(annotation, value, tmp_path, compact), value)


def test_numpy_scalars_are_read_as_the_annotated_python_type(tmp_path):
    value = np.int64(1), np.float32(0.5), np.True_
    assert_identical(round_trip(tuple[int, float, bool], value, tmp_path), (1, 0.5, True))


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        *((hint, repr(hint)) for hint in (Any, dict, list, set[int], bytes, Mapping[str, int])),
        (dict[tuple[int, int], int], "dict[tuple[int, int], int]"),
        (list[pd.DataFrame | int], "result[...]"),
        (Tree, "recursive"),
        (Derived, "result.size"),
        (Seeded, "result.seed"),
    ],
)
def test_unsupported_annotation_is_refused_by_name(annotation, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_schema(annotation)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (float, None, "NoneType"),
        (int, 1.5, "'float'"),
        (np.float32, 0.1, "'float'"),
        (list[int], (1,), "'tuple'"),
        (tuple[int, int], (1, 2, 3), "length 3"),
        (dict[int, int], {"1": 1}, "the key '1'"),
        (dict[str, Interval], {"a": Interval("x", None)}, "result.a.low"),
        (pd.DataFrame, TABLE["p"], "Series"),
        (np.ndarray, [1], "'list'"),
        (np.ndarray, np.array([None]), "dtype object"),
        (np.ndarray, np.ma.masked_array([1], [True]), "MaskedArray"),
        (pd.DataFrame, pd.DataFrame({"mixed": [1, "a"]}), "mixed"),
        (pd.DataFrame, pd.DataFrame({"pairs": [(1, 2)]}), "pairs"),
        (pd.DataFrame, pd.DataFrame({"flags": [True, np.nan]}), "flags"),
        (pd.DataFrame, pd.DataFrame({"a": [1], 0: [2]}), "columns"),
        (pd.DataFrame, TABLE[["p", "p"]], "Duplicate"),
        (Doubled, Doubled(1), "__post_init__"),
    ],
)
def test_value_that_cannot_round_trip_is_refused(tmp_path, annotation, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        codec.write_result(annotation, value, tmp_path, compact=True)


def test_released_layout_is_read_and_written(tmp_path):
    values = {
        "table": None,
        "array": [2, 1],
        "by_temperature": {"0.7": {"low": None, "high": math.inf}},
        "words": {"0": {"0": "x", "1": "y"}, "1": {}},
        "optional": None,
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    TABLE.to_parquet(tmp_path / "table.parquet", index=False)
    pd.DataFrame({"value": [1, 2]}).to_parquet(tmp_path / "array.parquet")
    intervals = {0.7: Interval(math.nan, math.inf)}
    expected = Result(TABLE, np.array([[1], [2]]), intervals, (("x", "y"), ()), None)
    assert_identical(codec.read_result(Result, tmp_path, np.load), expected)

    (directory := tmp_path / "written").mkdir()
    codec.write_result(Result, expected, directory, compact=True)
    assert json.loads((directory / "values.json").read_text()) == values


def test_record_classes_are_listed_recursively():
    assert list_record_classes(dict[int, Result | None]) == [Result, Interval]
