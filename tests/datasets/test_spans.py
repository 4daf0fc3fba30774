import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens.cli.probe import probe_directory
from hedgelens.datasets.spans import convert_spans
from hedgelens.errors import InputError
from hedgelens.probing.events import EventSpec, find_events
from tests.datasets.table_files import SUFFIXES, write_records

EXPECTED = (("b", 0, 3, ""), ("b", 5, 9, ""), ("c", 2, 4, ""))
PAIRS = {"a": [], "b": [[5, 9], [0, 3]], "c": [[2, 4]]}
LAYOUTS = {
    "flat": [{"id": id, "start": start, "end": end} for id, start, end, _ in EXPECTED],
    "ragtruth": [
        {"id": id, "labels": [{"start": start, "end": end, "meta": "x"} for start, end in pairs]}
        for id, pairs in PAIRS.items()
    ],
    "mushroom": [
        {"id": id, "soft_labels": [{"start": 0, "prob": 0.2, "end": 1}], "hard_labels": pairs}
        for id, pairs in PAIRS.items()
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_layout_and_format_gives_the_same_spans(tmp_path, layout, suffix):
    assert convert_spans(write_records(tmp_path, suffix, LAYOUTS[layout])) == EXPECTED


@pytest.mark.parametrize("layout", LAYOUTS)
def test_python_objects_give_the_same_spans(tmp_path, layout):
    frame = pd.DataFrame(LAYOUTS[layout])
    frame.to_csv(tmp_path / "literals.csv")
    array_frame = pd.read_parquet(write_records(tmp_path, "parquet", LAYOUTS[layout]))
    variants = LAYOUTS[layout], frame, frame.set_index("id"), array_frame, tmp_path / "literals.csv"
    assert [convert_spans(spans) for spans in variants] == [EXPECTED] * len(variants)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([{"labels": None}, {"labels": [(1, 2)]}], ("2", 1, 2)),
        ([{"id": 7, "spans": {"start": [1], "end": [4]}}], ("7", 1, 4)),
        ([{"id": 7, "start": 1.0}], ("7", 1, 2)),
        ([{"id": 7, "start": "1e+05"}], ("7", 100_000, 100_001)),
        ([{"id": 7, "start": 1, "stop": 3, "labels": "wrong"}], ("7", 1, 3)),
    ],
)
def test_optional_fields_have_defaults(spans, expected):
    assert convert_spans(spans) == ((*expected, ""),)


@pytest.mark.parametrize("layout", ["ragtruth", "mushroom"])
def test_json_file_with_single_record(tmp_path, layout):
    pd.Series(LAYOUTS[layout][1]).to_json(tmp_path / "record.json")
    assert convert_spans(tmp_path / "record.json") == EXPECTED[:2]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": "a", "labels": []}, "there are no spans"),
        ({"id": "a", "labels": [0, 1]}, r"row 1: a span must be \[start, end\].*got 0"),
        ({"id": "a", "labels": "false"}, "row 1: expected a list of spans"),
        ({"id": "a", "labels": [[4, 2]]}, "row 1: .*got 4 and 2"),
        ({"id": "a", "labels": [{"begin": 4}]}, "row 1: .*whole numbers.*got None"),
        ({"id": "a", "labels": [[0, 1]], "hard_labels": [[1, 2]]}, "labels and hard_labels"),
        ({"id": "a", "offset": 1}, "named start.*The columns are: id, offset"),
        ({"id": None, "start": 1}, "row 1: the id is empty"),
        ({"id": "a", "start": "1.000"}, "got '1.000'"),
        ({"id": "a", "start": -1}, "got -1"),
        ({"start": 1}, "one column named id"),
    ],
)
def test_invalid_spans_are_rejected(record, message):
    with pytest.raises(InputError, match=message):
        convert_spans([record])


def test_probe_command_applies_saved_probe_with_spans(tmp_path):
    random = np.random.default_rng(0)
    tokens = pd.DataFrame({"id": np.repeat(range(12), 8), "piece": random.choice([*"abcdef"], 96)})
    run = hedgelens.Run.from_arrays(tokens, {1: random.normal(size=(96, 3))})
    run.save(tmp_path / "run")
    records = [{"id": id, "hard_labels": [[id % 6, id % 6 + 1]]} for id in range(12)]
    hedgelens.probe(run, spans=records, offsets=1, folds=3).save(tmp_path / "probe.npz")
    spans_path = write_records(tmp_path, "jsonl", records[:4])
    probe_directory(
        tmp_path / "run", spans=spans_path, apply=str(tmp_path / "probe.npz"), output=tmp_path / "o"
    )
    events = pd.read_csv(tmp_path / "o" / "events.csv")
    assert events[["id", "position"]].to_numpy().tolist() == [[id, id + 1] for id in range(4)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_span_text_must_match_the_response(tmp_path, suffix):
    def find_span_events(start, end):
        labels = [{"start": start, "end": end, "text": "cafe\u0301 bars"}]
        spans = convert_spans(write_records(tmp_path, suffix, [{"id": "a", "labels": labels}]))
        return find_events(run.responses, EventSpec(spans=spans))

    tokens = pd.DataFrame({"id": "a", "piece": ["Two", " cafe\u0301", " bars", " shut"]})
    run = hedgelens.Run.from_arrays(tokens, {0: np.eye(4)})
    assert find_span_events(4, 14)["position"].tolist() == [2]
    with pytest.raises(InputError, match=r"6 to 17 of the response to a has the `text` .* sh'"):
        find_span_events(6, 17)
