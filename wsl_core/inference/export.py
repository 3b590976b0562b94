"""Writes a table of labels or predictions, block by block."""

import csv
import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core.errors import InputError
from wsl_core.formatting import escape_csv_formula

log = logging.getLogger("wsl")

MAX_BATCH_CELLS = 2**16
"""The number of cells that are converted to Python objects at a time."""

TableWriter = Callable[[Iterable[pa.Table], BinaryIO], None]
"""Writes one or more tables that share a schema to a file, as a single table."""


def build_probability_columns(
    classes: Sequence[Any], probabilities: NDArray[Any], null_mask: NDArray[np.bool_] | None = None
) -> dict[str, pa.Array]:
    """Return a column `p_CLASS` for each class of the (B, K) `probabilities`."""
    columns = np.ascontiguousarray(probabilities.T, float).round(6)
    return {
        f"p_{name}": pa.array(column, mask=null_mask)
        for name, column in zip(classes, columns, strict=True)
    }


def get_table_writer(suffix: str) -> TableWriter:
    """Return the writer of the format with the file `suffix`."""
    match suffix.lower():
        case ".parquet":
            return _write_parquet
        case ".jsonl":
            return _write_json_lines
        case ".csv":
            return partial(_write_delimited, delimiter=",")
        case ".tsv":
            return partial(_write_delimited, delimiter="\t")
    raise InputError(f"--out must end in .csv, .tsv, .jsonl or .parquet, not {suffix!r}.")


def _write_parquet(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    from pyarrow import parquet

    schema, tables = _peek_schema(tables)
    with parquet.ParquetWriter(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_json_lines(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    for batch in _iterate_batches(tables):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in batch.to_pylist())
        file.write("".join(lines).encode())


def _write_delimited(tables: Iterable[pa.Table], file: BinaryIO, delimiter: str) -> None:
    """Write CSV or TSV. Formula-like cells are escaped, with one warning."""
    escaped_example = None

    def format_cell(value: Any) -> str:
        nonlocal escaped_example
        if value is None:
            return ""
        value = "|".join(value) if isinstance(value, list) else value
        text = value if isinstance(value, str) else str(value).lower()
        if (cell := escape_csv_formula(text)) != text:
            escaped_example = escaped_example or text
        return cell

    def write_rows(rows: Iterable[Iterable[Any]]) -> None:
        writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter)
        writer.writerows(map(format_cell, row) for row in rows)
        file.write(buffer.getvalue().encode())

    schema, tables = _peek_schema(tables)
    write_rows([schema.names])
    for batch in _iterate_batches(tables):
        write_rows(zip(*(column.to_pylist() for column in batch.columns), strict=True))
    if escaped_example:
        log.warning(
            "Cells such as %s get a leading apostrophe, so that no spreadsheet evaluates them. "
            "A .jsonl or .parquet --out is exact.",
            escaped_example[:40],
        )


def _peek_schema(tables: Iterable[pa.Table]) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the first table's schema, and an iterator over all of `tables`."""
    first = next(remaining := iter(tables))
    return first.schema, chain([first], remaining)


def _iterate_batches(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    for table in tables:
        yield from table.to_batches(max(1, MAX_BATCH_CELLS // table.num_columns))
