"""Rejection of rows of units or totals, which would otherwise become unlabeled examples."""

import shlex
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from wsl_core import InputError, listing
from wsl_datasets.options import split_names
from wsl_datasets.tables import numbers
from wsl_datasets.tables.table import ROLES, Table, get_role_names, is_text, normalize_name

TOTAL_PATTERN = r"^\s*((sub-?|.+ )?total|totals|sum|mean|average):?\s*$"
TOTAL_WORDS = ("total", "totals", "subtotal", "sub-total", "sub total", "grand total")
SAMPLE_ROW_COUNT = 100
MAX_FOOTER_ROWS = 10


def reject_units_row(table: Table, feature_names: Collection[str]) -> None:
    """Reject a first row with no id or class, and with text where later rows have numbers.

    `feature_names` are the normalized names of a model's columns, or empty for all columns.
    """
    if _has_role_value(table, 0, ROLES) or not all(map(is_text, table.data.schema)):
        return
    options, sample, units = table.options, table.data.slice(0, SAMPLE_ROW_COUNT), []
    excluded = set(map(normalize_name, split_names(options.text) + split_names(options.ignore)))
    for name, column in zip(map(normalize_name, sample.column_names), sample.columns, strict=True):
        first, *later = (normalize_name(cell or "") for cell in column.to_pylist())
        if numbers.is_numeric_text([first]):
            return
        is_feature = name not in excluded and (not feature_names or name in feature_names)
        is_unit = first == "-" or first not in numbers.MISSING_VALUES
        if is_feature and is_unit and numbers.is_numeric_text(later):
            units.append(first)
    # "-" is also a missing value, so it counts only if the row lacks the id that others have.
    if set(units) - {"-"} or (units and table.find_column(options.id or "id")):
        raise InputError(
            f"{_describe_row(table, 0)} looks like a row of units: it has {listing(units)} in "
            "numeric columns, and no id or class. Delete the row, or empty those cells."
        )


def reject_total_rows(table: Table) -> None:
    """Reject a row with no class that is named as a total, or is the sum or mean of those above.

    A row whose first cell only resembles such a name is kept, and listed in `table.notes`.
    """
    name, column = table.data.column_names[0], table.data.column(0)
    text_columns = map(normalize_name, split_names(table.options.text))
    if not is_text(column) or normalize_name(name) in text_columns:
        return
    rows = pc.indices_nonzero(pc.match_substring_regex(column, TOTAL_PATTERN, ignore_case=True))
    words = [normalize_name(cell).rstrip(":") for cell in column.take(rows).to_pylist()]
    word_counts, kept = Counter(words), []
    example_count = len(column) - len(rows)
    for index, (row, word) in enumerate(zip(rows.to_pylist(), words, strict=True)):
        # Excel names a subtotal after the group above it.
        subtotal = f"{normalize_name(column[row - 1].as_py() or '')} total" if row else None
        is_total = word in (*TOTAL_WORDS, subtotal)
        is_category = not is_total and word_counts[word] > 1  # Such as the grade "average".
        if is_category or _has_role_value(table, row, ("candidates", "label")):
            continue
        is_footer = 1 < example_count == row - index and row >= len(column) - MAX_FOOTER_ROWS
        if is_total or (is_footer and _is_aggregate(table, row, rows.to_pylist())):
            raise InputError(
                f"{_describe_row(table, row)} looks like a row of totals: {name} is "
                f"{column[row].as_py()!r}, and it has no class. Delete the row or, if it is an "
                f"example, pass --set {shlex.quote(f'table.text={name}')}."
            )
        kept.append(f"data row {row + 1} ({word})")
    if kept:
        table.notes.append(f"Read as examples, though named like totals: {listing(kept)}.")


def _is_aggregate(table: Table, row: int, summary_rows: list[int]) -> bool:
    """Return whether each number in `row` is, within 2%, its column's sum or mean."""
    matches = []
    for column in table.data.columns[1:]:
        values = numbers.parse_leniently(column)
        if np.isfinite(values[row]):
            examples = np.delete(values, summary_rows)
            total, value_count = np.nansum(examples), max(1, np.isfinite(examples).sum())
            matches.append(np.isclose(values[row], [total, total / value_count], rtol=0.02).any())
    return bool(matches) and all(matches)


def _has_role_value(table: Table, row: int, roles: Collection[str]) -> bool:
    """Return whether `row` has a value in a column with one of `roles`, or in an annotator's."""
    names = (name for role in roles for name in get_role_names(table.options, role))
    columns = [column for column in map(table.find_column, names) if column]
    for pattern in split_names(table.options.annotators):
        columns += table.match_columns(pattern)
    return any(table.get_cell(column, row) not in (None, "", "-", []) for column in columns)


def _describe_row(table: Table, row: int) -> str:
    if table.get_line_number:
        return f"Line {table.get_line_number(row)} of {table.source}"
    return f"Data row {row + 1} of {table.source}"
