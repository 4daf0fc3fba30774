"""Parquet files."""

from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from hedgelens.datasets.tables import limits
from hedgelens.datasets.tables.records import build_frame
from hedgelens.datasets.tables.rows import (
    ColumnNames,
    Table,
    make_missing_header_error,
    normalize_column_name,
)
from hedgelens.errors import InputError


def read_parquet(path: Path, expected_names: ColumnNames) -> Table:
    """Read a Parquet file that has one of `expected_names`. Its text is not normalized."""
    try:
        with pq.ParquetFile(path) as file:
            if not {*map(normalize_column_name, file.schema_arrow.names)} & {*expected_names}:
                raise make_missing_header_error(path, expected_names)
            _check_decoded_size(path, file.metadata)
            records = file.read().to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    frame = build_frame(dict(enumerate(records, start=1)), expected_names, path)
    return Table(frame, frame)


def _check_decoded_size(path: Path, metadata: Any) -> None:
    """Apply the limits before decoding: run-length and dictionary encodings hide the true size."""
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in row_groups for index in range(group.num_columns)]
    limits.check_unpacked_size(path, sum(group.total_byte_size for group in row_groups))
    limits.check_count(path, metadata.num_rows, limits.MAX_PARQUET_ROW_COUNT, "rows")
    limits.check_table_shape(path, metadata.num_rows, metadata.num_columns)
    value_count = sum(chunk.num_values for chunk in chunks)
    limits.check_count(path, value_count, limits.MAX_PARQUET_VALUE_COUNT, "values")

    # Arrow cannot read a delta-encoded column as a dictionary.
    delta_paths = {chunk.path_in_schema for chunk in chunks if "DELTA" in str(chunk.encodings)}
    dictionary_paths = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    size = 0
    with pq.ParquetFile(path, read_dictionary=sorted(dictionary_paths - delta_paths)) as file:
        for index in range(metadata.num_row_groups):
            for batch in file.iter_batches(batch_size=1024, row_groups=[index]):
                size += sum(map(_measure_decoded_size, batch.columns))
                limits.check_unpacked_size(path, size)


def _measure_decoded_size(array: Any) -> int:
    """Return the bytes that an Arrow array would take with its dictionaries expanded."""
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_measure_decoded_size, array.flatten()))
    if pa.types.is_nested(array.type):
        return _measure_decoded_size(array.values)
    return array.nbytes
