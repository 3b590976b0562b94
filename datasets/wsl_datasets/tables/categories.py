"""Encoding of text columns as category indices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core import listing
from wsl_datasets.tables import dates
from wsl_datasets.tables.numbers import MISSING_VALUES
from wsl_datasets.tables.schema import ColumnSchema
from wsl_datasets.tables.table import (
    Table,
    normalize_name,
    normalize_whitespace,
    strip_float_suffix,
)

BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1"), "true"),
    **dict.fromkeys(("false", "no", "n", "f", "0"), "false"),
}
MAX_SYMBOL_LENGTH = 2
"""Values up to this length, such as AA and Aa, are distinct if they differ in letter case."""


def infer_case_sensitivity(table: Table, name: str) -> bool:
    """Return whether letter case distinguishes a column's values, and report any merge."""
    spellings = defaultdict(set)
    for cell in map(normalize_whitespace, table.factorize_column(name)[0]):
        spellings[cell.casefold()].add(cell)
    groups = {key: sorted(group) for key, group in spellings.items() if len(group) > 1}
    has_symbols = any(len(key) <= MAX_SYMBOL_LENGTH for key in groups) and not is_boolean(spellings)
    if table.options.case == "keep" or (table.options.case is None and has_symbols):
        return bool(groups)
    if groups:
        table.notes.append(
            f"In {name}, read as one value: {listing([' = '.join(g) for g in groups.values()])}. "
            "--set table.case=keep makes values case-sensitive."
        )
    return False


def is_boolean(cells: Iterable[str]) -> bool:
    """Return whether the non-empty `cells` are one spelling of true and at most one of false."""
    values = set(map(normalize_name, cells)) - {""}
    pairs = ({"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"})
    return bool(values) and any(values <= pair for pair in pairs)


def encode_categories(
    table: Table, name: str, schema: ColumnSchema, model_categories: Sequence[str] | None = None
) -> tuple[tuple[str, ...], NDArray[Any]]:
    """Return a column's sorted categories, and each row's index into them (NaN if empty)."""
    unique_cells, codes = table.factorize_column(name)
    normalize = normalize_whitespace if schema.is_case_sensitive else normalize_name
    values = list(map(normalize, unique_cells))
    if model_categories and schema.type == "boolean":
        spellings = {BOOLEANS.get(category, category): category for category in model_categories}
        values = [spellings.get(BOOLEANS.get(strip_float_suffix(v), v), v) for v in values]
    if model_categories:
        values = _match_model_categories(table, name, values, codes, model_categories)
    categories = sorted(set(values) - {""})
    indices = {category: index for index, category in enumerate(categories)}
    return tuple(categories), np.array([indices.get(value, np.nan) for value in values])[codes]


def _match_model_categories(
    table: Table, name: str, values: list[str], codes: NDArray[Any], categories: Sequence[str]
) -> list[str]:
    """Replace each of `values` by the model's spelling of it, and report the unknown ones."""
    spellings = {_canonicalize_category(c): c for c in categories} | {c: c for c in categories}
    values = [spellings.get(v) or spellings.get(_canonicalize_category(v), v) for v in values]
    unknown = [value for value in values if value and value not in spellings]
    expected = [category for category in categories if category not in MISSING_VALUES]
    if dates.has_format_mismatch(values, expected) and (
        date := next(filter(dates.is_date, unknown), None)
    ):
        reason = f"is not in the model's date format. Write it like {expected[0]}."
        raise table.make_cell_error(name, (codes == values.index(date)).argmax(), reason)
    if unknown:
        table.notes.append(
            f"In {name}, values not seen in training are read as empty: "
            f"{listing(sorted(set(unknown)))}."
        )
    return values


def _canonicalize_category(value: str) -> object:
    """Return a key that is equal for 2024-03-14 and 2024-03-14 00:00:00, and for 7 and 7.0."""
    return dates.parse_iso_date(value) or strip_float_suffix(value)
