import json
import pickle

import pandas as pd
import pytest

from hedgelens import read_prompts
from hedgelens.datasets.prompts import convert_prompts
from hedgelens.datasets.responses import pair_responses
from hedgelens.errors import InputError
from tests.datasets.table_files import SUFFIXES, write_records, write_workbook

RESPONSES = [" leading", "trailing \n", "a\r\nb\rc", "e\u0301 \u095c \u037e", ' "q", x\t', "  ", ""]
RECORDS = [{"prompt": f"Cafe\u0301 {n}?", "output": text} for n, text in enumerate(RESPONSES)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("options", [{"responses": "Output"}, {"template": "{{ prompt }}"}])
def test_responses_are_verbatim_and_prompts_are_normalized(tmp_path, suffix, options):
    prompts = read_prompts(write_records(tmp_path, suffix, RECORDS), **options)
    assert pair_responses(convert_prompts(prompts, "output"), "output") == RESPONSES
    assert prompts["prompt"].tolist() == [f"Café {n}?" for n in range(len(RESPONSES))]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_last_assistant_turn_is_verbatim(tmp_path, suffix):
    records = [
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": text}]}
        for text in RESPONSES
    ]
    assert read_prompts(write_records(tmp_path, suffix, records))["response"].tolist() == RESPONSES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt,response\nWhy?, So.\n", " So."),
        ("prompt, response\nWhy?, So.\n", "So."),
        ('prompt, response\nWhy?, " So, yes."\n', " So, yes."),
        ('prompt,response\nWhy?, " So."\n', " So."),
        ('prompt,response\nWhy?, "So, yes."\n', "So, yes."),
        ('prompt\tresponse\n"No," he said.\t So.\r\n', " So."),
    ],
)
def test_space_after_delimiter_is_kept_unless_file_pads_delimiters(tmp_path, text, expected):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert read_prompts(tmp_path / "table.csv")["response"].tolist() == [expected]


def test_response_column_named_text_is_not_a_prompt_column(tmp_path):
    path = write_records(tmp_path, "csv", [{"question": "Why?", "text": "So."}])
    prompts = convert_prompts(read_prompts(path, responses="text"), "text")
    assert prompts[["prompt", "text"]].to_numpy().tolist() == [["Why?", "So."]]


def test_workbook_error_in_response_column_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "table.xlsx", [["prompt", "output"], ["Why?", "#N/A"]])
    with pytest.raises(InputError, match="cell B2: it holds the error #N/A"):
        read_prompts(path, responses="output")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_template_compares_numbers_in_every_format(tmp_path, suffix):
    path = write_records(tmp_path, suffix, [{"id": 0, "label": 0}, {"id": 1, "label": 1}])
    prompts = read_prompts(path, template="{{ id }}: {{ label == 1 }} {{ label != 1 }}")
    assert prompts["prompt"].tolist() == ["0: False True", "1: True False"]


@pytest.mark.parametrize("suffix", ["xlsx", "json", "jsonl", "parquet"])
def test_typed_formats_keep_field_types(tmp_path, suffix):
    path = write_records(tmp_path, suffix, [{"label": 0, "odds": 0.25, "known": False}])
    template = "{{ ['no', 'yes'][label] }} {{ odds * 2 }} {{ 'known' if known else 'unknown' }}"
    assert read_prompts(path, template=template)["prompt"].tolist() == ["no 0.5 unknown"]


def test_json_numbers_print_as_written(tmp_path):
    path = tmp_path / "table.json"
    rows = '{"id": 1.1, "prompt": 7, "response": 2.50}, {"id": 1.10, "prompt": 1e3, "response": 4}'
    path.write_text(f'{{"year": 2031, "rows": [{rows}]}}')
    expected = [["1.1", "7", "2.50"], ["1.10", "1e3", "4"]]
    assert read_prompts(path)[["id", "prompt", "response"]].to_numpy().tolist() == expected
    prompts = read_prompts(path, template="{{ response }} {{ response > 3 }} {{ year + 1 }}")
    assert prompts["prompt"].tolist() == ["2.50 False 2032", "4 True 2032"]


def test_kept_json_number_survives_pickling(tmp_path):
    (tmp_path / "table.jsonl").write_text('{"price": 2.50}')
    prompts = read_prompts(tmp_path / "table.jsonl", template="{{ price }}")
    [price] = pickle.loads(pickle.dumps(prompts))["price"]
    assert (price, str(price), json.dumps(price)) == (2.5, "2.50", "2.5")


@pytest.mark.parametrize(
    ("ids", "responses"),
    [
        (["a", "b"], pd.Series({"b": "second", "c": "extra", "a": "first"})),
        ([1, 0], pd.Series(["second", "first"], pd.RangeIndex(2, name="id"))),
        ([7, 5], pd.Series({5: "second", 6: "extra", 7: "first"})),
        ([7, 5], {5: "second", "7": "first"}),
        ([1, 0], pd.Series(["first", "second"])),
        ([1, 2], pd.Series(["first", "second"], [2, 9])),
        ([1, 2], pd.Series(["first", "second"], ["y", "x"])),
    ],
)
def test_responses_pair_by_id_unless_index_holds_row_numbers(ids, responses):
    prompts = convert_prompts({"id": ids, "prompt": ["Why?", "How?"]})
    assert pair_responses(prompts, responses) == ["first", "second"]


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        (pd.Series({2: "x", 1: "y"}), "to_dict.*tolist"),
        (pd.Series({"2": "x", "3": "y"}), "response to prompt 1 is missing"),
        (pd.Series(["x", "y", "z"], ["1", "2", "1"]), "the id 1 is a duplicate"),
        (pd.DataFrame({"id": [1, 2], "response": ["x", "y"]}), "not a DataFrame"),
    ],
)
def test_ambiguous_responses_are_rejected(responses, message):
    with pytest.raises(InputError, match=message):
        pair_responses(convert_prompts(["Why?", "How?"]), responses)


@pytest.mark.parametrize(
    ("prompts", "expected_ids"),
    [
        (pd.Series({"b": "Why?", "a": "How?"}), ["b", "a"]),
        (pd.DataFrame({"ID": [9, 4], "text": ["Why?", "How?"]}).set_index("ID"), ["9", "4"]),
        (pd.Series(["Why?", "How?"], [9, 4]), ["1", "2"]),
    ],
)
def test_prompt_ids_come_from_an_index_of_ids(prompts, expected_ids):
    assert convert_prompts(prompts)["id"].tolist() == expected_ids
