"""Detection of the header row, and removal of blank rows and of repeated headers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wsl_core import InputError, count, listing
from wsl_datasets.tables.table import Table, is_text, normalize_name

HEADER_SEARCH_ROWS = 50


def find_header_index(rows: Sequence[Sequence[str]], known_columns: Collection[str]) -> int:
    """Find the row with the most `known_columns`, then the most cells. Titles may precede it."""
    names = [{normalize_name(c.strip("\"' ")) for c in r} - {""} for r in rows[:HEADER_SEARCH_ROWS]]

    def score_row(index: int) -> tuple[int, int]:
        known_count = len(names[index].intersection(known_columns))
        return known_count, len(names[index]) if known_count else bool(names[index])

    best = max(range(len(names)), key=score_row)
    # If two tables were concatenated, the first is not the title of a wider second one.
    return next((i for i in range(best - 1) if len(names[i]) > 1 and names[i] <= names[best]), best)


def drop_blank_rows_and_columns(columns: Sequence[Any], header: Sequence[str]) -> pa.Table:
    """Build a table without the empty rows and empty unnamed columns of a spreadsheet."""
    kept = [i for i, c in enumerate(columns) if header[i].strip() or c.null_count < len(c)]
    data = pa.table([columns[i] for i in kept], [header[i] for i in kept])
    blank_mask = None
    for column in data.columns:
        empty_mask = pc.fill_null(pc.utf8_is_space(column), True)
        blank_mask = empty_mask if blank_mask is None else pc.and_(blank_mask, empty_mask)
        if not pc.any(blank_mask).as_py():
            return data
    return data if blank_mask is None else data.filter(pc.invert(blank_mask))


def describe_skipped_rows(path: Path, title_count: int, blank_count: int) -> list[str]:
    """Return a note, if any is needed, on the non-empty rows above the header and blank rows."""
    items = [f"{count(title_count, 'row')} above the header"] if title_count else []
    items += [count(blank_count, "blank row")] if blank_count else []
    return [f"Skipped {' and '.join(items)} in {path.name}."] if items else []


def drop_repeated_headers(table: Table) -> Table:
    """Remove copies of the header, as in concatenated files. Reject one in another order."""
    columns = {key: name for name in table.data.column_names if (key := normalize_name(name))}
    # A numeric data row may equal a numeric header.
    if len(columns) < 2 or not re.search(r"[^\W\d]", "".join(columns)):
        return table
    rows = np.arange(len(table.data))
    spellings = pa.array([*columns, *map(str.strip, columns.values())])
    for name in columns.values():
        if not is_text(table.data[name]):
            return table
        cells = pc.utf8_trim(table.data[name].take(rows), '\ufeff" ')
        matches = pc.or_(pc.is_in(cells, spellings), pc.is_in(pc.utf8_lower(cells), spellings))
        if not len(rows := rows[matches.to_numpy()]):
            return table
    for row in rows.tolist():
        header = [
            normalize_name(table.get_cell(c, row).strip('\ufeff" ')) for c in columns.values()
        ]
        if header != list(columns):
            raise InputError(
                f"{table.source}, data row {row + 1}, is a second header, with the columns in "
                f"another order: {listing(header)}. Use one column order throughout the file."
            )
    table.notes.append(f"Skipped the header, repeated in {count(len(rows), 'row')}.")
    data = table.data.filter(~np.isin(np.arange(len(table.data)), rows))
    return replace(table, data=data, get_line_number=None)
