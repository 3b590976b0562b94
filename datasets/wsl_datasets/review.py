"""The file reader's part of the review loop: the inputs to show, and the verified labels."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wsl_core import Dataset, InputError, Source, as_path
from wsl_datasets.files import read_table
from wsl_datasets.options import TableOptions
from wsl_datasets.readers import arrays, frames, table_files
from wsl_datasets.readers.joins import add_splits_from_paths
from wsl_datasets.tables.dataset_builder import read_splits
from wsl_datasets.tables.images import ImageColumn, is_embedded
from wsl_datasets.tables.roles import describe_role_columns
from wsl_datasets.tables.schema import expand_type_overrides
from wsl_datasets.tables.table import Table
from wsl_datasets.tables.verified import merge_verified_tables


def read_records(
    source: Source, options: TableOptions, split_indices: NDArray[np.int64]
) -> dict[str, Any] | None:
    """Return the original cells of the training split's rows, or None for a file of arrays.

    Image paths are made absolute. Ids, splits, labels, vectors and embedded images are omitted.
    """
    path = as_path(source.name)
    if path.suffix.lower() in arrays.SUFFIXES and path.is_file():
        return None
    table = read_table(source, expand_type_overrides(options))
    table.schema |= source.schema
    table = add_splits_from_paths(table)
    rows = np.flatnonzero(read_splits(table) != "test")[split_indices]
    roles = {name: schema.role for name, schema in describe_role_columns(table).items()}
    columns: dict[str, Any] = {}
    for name, column in zip(table.data.column_names, table.data.columns, strict=True):
        if roles.get(name) == "image" and not is_embedded(column):
            paths = ImageColumn(table, name).iterate_sources(rows)
            columns[name] = pa.array([str(Path(str(p)).absolute()) for p in paths], pa.string())
        elif name.strip() and roles.get(name) in (None, "ignored", "annotator"):
            with suppress(pa.ArrowException):  # A nested or binary column has no text form.
                columns[name] = _convert_cells(column.take(rows))
    return columns


def _convert_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `cells` to a type that every output format has: a number or text."""
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_finite(cells), cells, None)
    return cells if pa.types.is_integer(cells.type) else cells.cast(pa.string())


def add_verified_labels(sources: Sequence[Source], dataset: Dataset) -> Dataset:
    """Return `dataset` with the verified labels in `sources`."""
    tables = (table for source in sources for table in _iterate_verified_tables(source))
    return merge_verified_tables(tables, dataset)


def _iterate_verified_tables(source: Source) -> Iterator[Table]:
    """Yield the table in a data frame or a file, or each table file in a directory."""
    path, options = as_path(source.name), TableOptions()
    if source.data is not None:
        yield frames.read_table(source.data, options)
        return
    try:
        # A spreadsheet program keeps a lock file, ~$NAME or .~lock.NAME#, next to an open file.
        files = sorted(path.glob("[!.~]*")) if source.name and path.is_dir() else [path]
        files = [f for f in files if f.suffix.lower() in table_files.READERS and f.is_file()]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not files:
        raise InputError(
            f"--verified is {source.name!r}; expected an existing table file "
            f"({', '.join(table_files.READERS)}), or a directory that has some."
        )
    for file in files:
        yield table_files.read_table(file, options, ("id", "verified"))
