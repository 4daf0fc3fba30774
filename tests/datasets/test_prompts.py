import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from hedgelens import read_prompts
from hedgelens.datasets.prompts import convert_prompts
from hedgelens.datasets.textfiles import read_words
from hedgelens.errors import InputError
from tests.datasets.table_files import write_workbook

CLEAN_CSV = 'id,prompt,group\n007,"Rain, or\nsnow; été?",a\nNA,Sun?,b\n'


def write_and_read(tmp_path, text, name="prompts.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace("é", "e\u0301"),
        CLEAN_CSV.encode("cp1252"),
        CLEAN_CSV.encode("utf-16"),
        "Question,,\n" + CLEAN_CSV,
        "Text,2031\nMade in spring\n" + CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        'My prompts;;\n\n ID ;Question;Group;note\n007;"Rain, or\nsnow; été?";a\n;;\nNA;Sun?;b;x\n',
        'group\ttext\tid\t\na\t"Rain, or\nsnow; été?"\t007\t\nb\tSun?\tNA\t\n',
    ],
)
def test_delimited_variants_equal_clean_csv(tmp_path, text):
    expected = {
        "id": ["007", "NA"],
        "prompt": ["Rain, or\nsnow; été?", "Sun?"],
        "group": ["a", "b"],
    }
    assert write_and_read(tmp_path, text).to_dict("list") == expected


@pytest.mark.parametrize(
    ("text", "name"), [("A, b?\n\nC?\n", "p.TXT"), ("prompt\nA, b?\nC?\n", "p.csv")]
)
def test_ids_and_groups_default_to_row_numbers(tmp_path, text, name):
    assert write_and_read(tmp_path, text, name).to_numpy().tolist() == [
        ["1", "A, b?", "1"],
        ["2", "C?", "2"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,prompt\n", "no prompts"),
        ("a,b\n1,2\n", "no header row"),
        ("prompt,text\na,b\n", "exactly one column"),
        ("id,prompt\n1,a\n1,b\n", "row 3: the id 1 is a duplicate"),
        ("id,prompt\n1,a\n2,\n", "row 3: no prompt text"),
        ("id,prompt\n1,Rain, or snow?\n", "row 2: more cells"),
        ('id,prompt\n1,"Rain\n2,Sun\n', "unexpected end"),
        ("prompt\n" + "x" * 200_001, "too long"),
        ("prompt\nx".encode("utf-16-le"), "not text in UTF-8"),
        ("Question\nprompt\nWhy?\n", "either row 1 or row 2 could be the header"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_csv_is_rejected_with_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"prompts.csv.*{message}"):
        write_and_read(tmp_path, text)


RECORDS = [
    {"ID": "007", "Question": "Rain, or\r\nsnow; e\u0301té?", "group": "a", "odds": [0.1]},
    {"ID": "NA", "Question": "Sun?", "group": "b", "odds": None},
]
PANDAS_LAYOUTS = ("columns", "index", "split", "table")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", json.dumps(RECORDS)),
        ("p.json", "\ufeff" + json.dumps({"due": "2031", "tags": ["x"], "questions": RECORDS})),
        ("p.json", json.dumps(pd.DataFrame(RECORDS).drop(columns="odds").to_dict("list"))),
        *(("p.json", pd.DataFrame(RECORDS).to_json(orient=layout)) for layout in PANDAS_LAYOUTS),
        ("p.txt", CLEAN_CSV),
        (
            "p.txt",
            'id\tprompt\tgroup\r\n007\t"Rain, or\nsnow; été?"\ta\r\nNA\tSun?\tb'.encode("utf-16"),
        ),
        ("p.JSONL", "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("p.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
    ids=lambda value: str(value)[:12],
)
def test_every_format_equals_csv(tmp_path, name, text):
    pd.testing.assert_frame_equal(
        write_and_read(tmp_path, text, name), write_and_read(tmp_path, CLEAN_CSV)
    )


def test_workbook_with_title_and_notes_sheet_equals_csv(tmp_path):
    first_row, second_row = ([None, *list(record.values())[:3]] for record in RECORDS)
    first_row[2] = first_row[2].replace("\r", "_x000D_")
    rows = [["My prompts"], [], [None, "ID", " Text", "group"], first_row, [], second_row]
    path = write_workbook(tmp_path / "p.xlsx", [["Notes"]], rows)
    pd.testing.assert_frame_equal(read_prompts(path), write_and_read(tmp_path, CLEAN_CSV))
    with pytest.raises(InputError, match="several sheets"):
        read_prompts(write_workbook(path, rows, rows))
    with pytest.raises(InputError, match="row 3: the id 7 is a duplicate"):
        read_prompts(write_workbook(path, [["id", "text"], [7, "a"], [7, "b"]]))


def test_column_argument_selects_prompt_column(tmp_path):
    (tmp_path / "p.csv").write_text("text;Frage;question\na;b;c\n")
    assert read_prompts(tmp_path / "p.csv", "frage")["prompt"].tolist() == ["b"]


def test_forecast_bench_combined_questions_are_dropped(tmp_path):
    single = {"id": 12, "question": "Rain?", "combination_of": "N/A"}
    combined = {"id": [12, 13], "question": "N/A", "combination_of": [single, single]}
    table = write_and_read(
        tmp_path, json.dumps({"set": "x", "questions": [single, combined]}), "p.json"
    )
    assert table.to_numpy().tolist() == [["12", "Rain?", "12"]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_conversation_ends_at_last_user_turn(tmp_path, suffix):
    chats = [[*CHAT, {"role": "assistant", "content": "Because."}], CHAT[3:], CHAT]
    table = pd.DataFrame({"messages": chats})
    contents = {
        "jsonl": table.to_json(orient="records", lines=True),
        "parquet": table.to_parquet(),
        "csv": table.map(json.dumps).to_csv(index=False),
    }
    prompts = write_and_read(tmp_path, contents[suffix], f"p.{suffix}")
    assert prompts["messages"].tolist() == [CHAT, CHAT[3:], CHAT]
    assert (set(prompts["prompt"]), prompts["group"].tolist()) == ({"Why?"}, ["1", "2", "1"])
    pd.testing.assert_frame_equal(convert_prompts(prompts), prompts)
    pd.testing.assert_frame_equal(convert_prompts(chats), prompts)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", " ", "is empty"),
        ("p.json", "[]", "no prompts"),
        ("p.json", '{"text": "a"}\n{"text": "b"}', "row 2.*must end in .jsonl"),
        ("p.json", '{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "several keys.*a, b"),
        ("p.json", '[{"ask": "x"}]', "has none. Give the one to use"),
        ("p.json", '[{"text": "a"}, {"id": 2}]', "row 2: no prompt text"),
        ("p.json", '["\\ud800"]', "row 1: .*half of a Unicode"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.jsonl", '"a"\n\n{"text": }', "row 3: not valid JSON at '}'"),
        ("p.jsonl", '[\n"a"\n]', "row 1: .*must end in .json"),
        ("p.jsonl", '{"messages": [{"role": "tool", "content": "x"}]}', "row 1: a message needs"),
        ("p.jsonl", json.dumps({"messages": CHAT[:1]}), "row 1: .*no user turn"),
        ("p.jsonl", json.dumps({"prompt": "Other", "messages": CHAT}), "prompt and messages"),
        ("p.xlsx", "id,text", "not a readable xlsx"),
        ("p.parquet", "", "not a readable Parquet"),
        ("p.docx", "", "tables are read from"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_is_rejected_with_name_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        write_and_read(tmp_path, text, name)


def test_file_over_size_limit_is_rejected(tmp_path, monkeypatch):
    with (tmp_path / "p.parquet").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(InputError, match="limit of 100 MB"):
        read_prompts(tmp_path / "p.parquet")
    monkeypatch.setattr("hedgelens.datasets.tables.limits.MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "p.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2 * 10**6))
    with pytest.raises(InputError, match="unpacks to over the limit"):
        read_prompts(tmp_path / "p.xlsx")


def test_identical_prompts_merge_groups():
    table = pd.DataFrame({"prompt": [*"aabbc"], "group": [*"wxxyz"]})
    assert convert_prompts(table)["group"].tolist() == [*"wwwwz"]


def test_word_list_ignores_order_case_and_comments(tmp_path):
    (tmp_path / "words.txt").write_text("\ufeff# mine\r\nMight\n\n hard  to say # new\nmight,\n")
    assert read_words(tmp_path / "words.txt") == ("hard to say", "might")
    (tmp_path / "words.txt").write_text("might, could")
    with pytest.raises(InputError, match="line 1: put one word"):
        read_words(tmp_path / "words.txt")


def test_prose_in_text_file_is_not_a_header(tmp_path):
    lines = ["Read this, text, and reply.", "Question", '"Hi", she said.']
    assert write_and_read(tmp_path, "\n".join(lines), "p.txt")["prompt"].tolist() == lines


def test_unquoted_tsv_keeps_quotes(tmp_path):
    table = write_and_read(
        tmp_path, 'id\tprompt\n1\t"No," he said. True?\n2\tA 5" nail?\n', "p.tsv"
    )
    assert table["prompt"].tolist() == ['"No," he said. True?', 'A 5" nail?']


def test_merged_cell_fills_each_row(tmp_path):
    rows = [["Question"], ["prompt", "group"], ["a", "sea"], ["b"], ["c"], [], ["d", "land"]]
    workbook = openpyxl.load_workbook(write_workbook(tmp_path / "p.xlsx", rows))
    for cells in ("A1:B1", "B3:B6"):
        workbook.worksheets[-1].merge_cells(cells)
    workbook.save(tmp_path / "p.xlsx")
    assert read_prompts(tmp_path / "p.xlsx")["group"].tolist() == ["sea"] * 3 + ["land"]


@pytest.mark.parametrize(("cell", "cause"), [("=1+1", "no stored value"), ("#N/A", "error #N/A")])
def test_invalid_cell_is_rejected_only_in_used_column(tmp_path, cell, cause):
    path = write_workbook(tmp_path / "p.xlsx", [["prompt", "note"], ["a", cell]])
    assert read_prompts(path)["prompt"].tolist() == ["a"]
    with pytest.raises(InputError, match=f"cell B2: .*{cause}"):
        read_prompts(write_workbook(path, [["prompt", "group"], ["a", cell]]))


def test_groups_ignore_case_and_blank_group_is_unique(tmp_path):
    table = write_and_read(
        tmp_path, "id,group,prompt\nx,Sea  level,a\nX,sea level,b\nb,,c\nB,,d\ny,b,e\n"
    )
    assert pd.factorize(table["group"])[0].tolist() == [0, 0, 1, 2, 3]
    pd.testing.assert_frame_equal(convert_prompts(table), table)


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_json_and_parquet_prompts_keep_outer_whitespace(tmp_path, suffix):
    table = pd.DataFrame({"id": [" a "], "prompt": ["  def f():\n"]})
    text = table.to_json() if suffix == "json" else table.to_parquet()
    assert write_and_read(tmp_path, text, f"p.{suffix}").to_numpy().tolist() == [
        ["a", "  def f():\n", "a"]
    ]


def test_forecast_bench_id_shared_by_sources_is_prefixed(tmp_path, capsys):
    rows = [(5, "x", "Up by {due_date}?"), (5, "y", "Down?"), (6, "y", "Flat?")]
    text = pd.DataFrame(rows, columns=["id", "source", "question"]).to_json(orient="records")
    assert write_and_read(tmp_path, text, "p.json")["id"].tolist() == ["x/5", "y/5", "6"]
    assert (
        "1 of 3 prompts hold unfilled placeholders, such as {due_date}" in capsys.readouterr().err
    )
    with pytest.raises(InputError, match="the id 5 is a duplicate"):
        write_and_read(tmp_path, text.replace('"x"', '"y"'), "p.json")


def test_sharegpt_tool_and_mt_bench_conversations(tmp_path, capsys):
    role_names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt_turns = [{"from": role_names[turn["role"]], "value": turn["content"]} for turn in CHAT]
    tool_turns = [{"role": "assistant", "tool_calls": [{}]}, {"role": "tool", "content": "4"}]
    for record in ({"conversations": sharegpt_turns}, {"messages": CHAT + tool_turns}):
        assert write_and_read(tmp_path, json.dumps(record), "p.jsonl")["messages"].tolist() == [
            CHAT
        ]
    with pytest.raises(InputError, match="a message needs"):
        write_and_read(
            tmp_path, json.dumps({"messages": [*CHAT, {"role": "usr", "content": "x"}]}), "p.jsonl"
        )
    turns = write_and_read(
        tmp_path, '{"question_id": 81, "turns": ["Write.", "Shorter."]}', "p.jsonl"
    )
    assert turns.to_numpy().tolist() == [["81", "Write.", "81"]]
    assert "1 records have further turns" in capsys.readouterr().err


def test_word_list_markers_are_removed(tmp_path):
    (tmp_path / "words.txt").write_text("- Might\n* could\n• İhtimal\n2. so-so\n-ish\n")
    assert read_words(tmp_path / "words.txt") == ("-ish", "could", "might", "so-so", "İhtimal")
