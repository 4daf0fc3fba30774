"""Limits on what a table file may expand to. A small file can describe a very large table."""

from pathlib import Path

from hedgelens.errors import InputError

MAX_UNPACKED_BYTES = 1_000_000_000
MAX_CELL_COUNT = 20_000_000  # rows times columns
MAX_MERGED_CELL_COUNT = 5_000_000
MAX_PARQUET_ROW_COUNT = 5_000_000
MAX_PARQUET_VALUE_COUNT = 100_000_000  # counts each item of a nested list
MAX_COMPRESSION_RATIO = 200
_RATIO_EXEMPT_BYTES = 10_000_000


def check_count(path: Path, count: int, limit: int, unit: str) -> None:
    """Raise `InputError` if the file `path` has a `count` of `unit` that is over `limit`."""
    if count > limit:
        raise InputError(f"{path} has {count:,} {unit}, over the limit of {limit:,}.")


def check_table_shape(path: Path, row_count: int, column_count: int) -> None:
    """Raise `InputError` if a table of this shape has more than `MAX_CELL_COUNT` cells."""
    unit = f"cells ({row_count:,} rows by {column_count:,} columns)"
    check_count(path, row_count * column_count, MAX_CELL_COUNT, unit)


def check_unpacked_size(path: Path, size: int) -> None:
    """Raise `InputError` if `size`, in bytes, is over `MAX_UNPACKED_BYTES`."""
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES // 10**6} MB.")


def check_archive_size(path: Path, unpacked_size: int) -> None:
    """Raise `InputError` if the archive `path` unpacks to too many bytes, or is a zip bomb."""
    check_unpacked_size(path, unpacked_size)
    ratio = unpacked_size // path.stat().st_size
    if unpacked_size > _RATIO_EXEMPT_BYTES and ratio > MAX_COMPRESSION_RATIO:
        raise InputError(
            f"{path} unpacks to {ratio:,} times its size, over the limit of "
            f"{MAX_COMPRESSION_RATIO} times. Save the table as CSV."
        )
