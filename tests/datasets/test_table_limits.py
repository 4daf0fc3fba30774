import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hedgelens import read_prompts
from hedgelens.errors import InputError
from tests.datasets.table_files import write_workbook


def write_patched_workbook(directory, old, new):
    """Write a workbook with the one prompt "Why?", and replace text in its sheet's XML."""
    original = write_workbook(directory / "original.xlsx", [["prompt"], ["Why?"]])
    path = directory / "patched.xlsx"
    with (
        zipfile.ZipFile(original) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            content = source.read(name).decode()
            if name.endswith("sheet2.xml"):
                assert old in content
                content = content.replace(old, new)
            target.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('ref="A1:A2"', 'ref="A1:XFD1048576"'),
        ("</sheetData>", '<row r="4000000000"><c r="XFD4000000000"/></row></sheetData>'),
        (
            "</sheetData>",
            '</sheetData><hyperlinks><hyperlink ref="A1:XFD1048576" location="A1"/></hyperlinks>',
        ),
    ],
    ids=["dimension", "distant cell", "hyperlink"],
)
def test_empty_workbook_area_is_not_visited(tmp_path, old, new):
    assert read_prompts(write_patched_workbook(tmp_path, old, new))["prompt"].tolist() == ["Why?"]


@pytest.mark.parametrize("ranges", [["B1:XFD1048576"], ["A2:A1048576"] * 9])
def test_huge_merged_ranges_are_rejected(tmp_path, ranges):
    merges = "".join(f'<mergeCell ref="{cells}"/>' for cells in ranges)
    new = f"</sheetData><mergeCells>{merges}</mergeCells>"
    with pytest.raises(InputError, match="merged ranges, over the limit of 5,000,000"):
        read_prompts(write_patched_workbook(tmp_path, "</sheetData>", new))


def test_zip_bomb_is_rejected(tmp_path):
    path = write_patched_workbook(tmp_path, "</sheetData>", "<row/>" * 2_000_000 + "</sheetData>")
    with pytest.raises(InputError, match="over the limit of 200 times"):
        read_prompts(path)


def test_sparse_workbook_over_cell_limit_is_rejected(tmp_path):
    rows = [["prompt"], *({column: 1} for column in range(1, 5000))]
    with pytest.raises(InputError, match=r"cells.*over the limit of 20,000,000"):
        read_prompts(write_workbook(tmp_path / "table.xlsx", rows))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.csv", "prompt" + "," * 5000 + "\nWhy?" * 5000),
        ("table.json", json.dumps([{"prompt": "Why?", f"k{n}": 1} for n in range(5000)])),
        ("table.json", json.dumps({"prompt": {}} | {f"k{n}": {n: 1} for n in range(5000)})),
    ],
    ids=["csv", "records", "columns"],
)
def test_sparse_text_table_over_cell_limit_is_rejected(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"cells.*over the limit of 20,000,000"):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_dictionary_counts_at_its_decoded_size(tmp_path, is_nested):
    column = pa.DictionaryArray.from_arrays([0] * 20_000, ["x" * 100_000])
    if is_nested:
        column = pa.ListArray.from_arrays([0, len(column)], column)
    pq.write_table(pa.table({"prompt": column}), tmp_path / "table.parquet", store_schema=False)
    with pytest.raises(InputError, match="unpacks to over the limit of 1000 MB"):
        read_prompts(tmp_path / "table.parquet")


def test_parquet_over_row_limit_is_rejected(tmp_path):
    pq.write_table(pa.table({"prompt": pa.nulls(5_000_001)}), tmp_path / "table.parquet")
    with pytest.raises(InputError, match="5,000,001 rows, over the limit of 5,000,000"):
        read_prompts(tmp_path / "table.parquet")
