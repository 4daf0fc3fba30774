"""Writers of one table in each supported file format."""

import json

import openpyxl
import pandas as pd

SUFFIXES = ("csv", "tsv", "txt", "xlsx", "json", "jsonl", "parquet")


def write_workbook(path, *sheets):
    """Write a workbook with an empty first sheet, and one for each list of rows in `sheets`."""
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_records(directory, suffix, records):
    """Write `records` to a new file. Spreadsheet formats hold nested values as JSON."""
    path = directory / f"table.{suffix}"
    frame = pd.DataFrame(records, dtype=object)
    flat_frame = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
    if suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "json":
        path.write_bytes(json.dumps(records, ensure_ascii=False).encode())
    elif suffix == "jsonl":
        path.write_bytes("\r\n".join(json.dumps(r, ensure_ascii=False) for r in records).encode())
    elif suffix == "xlsx":
        escaped_frame = flat_frame.replace("\r", "_x000D_", regex=True)  # as Excel stores CR
        write_workbook(path, [list(frame), *escaped_frame.to_numpy().tolist()])
    else:
        delimiter = "," if suffix == "csv" else "\t"
        flat_frame.to_csv(path, sep=delimiter, index=False, lineterminator="\r\n")
    return path
