"""Grouping of the rows that share a value of an identifier column, such as patient_id."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wsl_core import count, listing
from wsl_datasets.tables.missing_labels import is_missing_marker
from wsl_datasets.tables.roles import has_personal_name
from wsl_datasets.tables.schema import (
    format_type_override,
    is_legacy,
    load_column_schemas,
    parse_type_overrides,
)
from wsl_datasets.tables.table import Table

MAX_GROUP_FRACTION = 0.5
"""A column that would put more of the rows in one group is not used for grouping."""


def read_group_ids(table: Table, splits: NDArray[Any]) -> NDArray[np.int64] | None:
    """Return (N,) integers that are equal for rows linked by unused identifier columns.

    Return None if no such column repeats a value. `splits` holds each row's split name.
    """
    group_ids = np.arange(len(splits))
    used_names: list[str] = []
    for name in _list_identifier_columns(table):
        if (first_rows := _find_first_rows(table, name, splits)) is None:
            continue
        merged = _merge_groups(group_ids, first_rows) if used_names else first_rows
        if np.bincount(merged).max() > MAX_GROUP_FRACTION * len(merged):
            table.notes.append(
                f"Rows with the same {name} may be in different splits, because it links over half "
                f"of the rows. To keep them together, pass {format_type_override(name, 'id')}."
            )
        else:
            group_ids, used_names = merged, [*used_names, name]
    if not used_names:
        return None
    table.notes.append(
        f"Rows with the same {listing(used_names)} count as having one id, in "
        f"{count(len(np.unique(group_ids)), 'group')}. If they are independent, pass "
        f"{format_type_override(used_names[0], 'ignore')}."
    )
    return group_ids


def _list_identifier_columns(table: Table) -> list[str]:
    """Return the unused identifier columns, starting with those that identify a person."""
    if is_legacy(table):
        return []
    overrides = parse_type_overrides(table.options)
    names = [
        table.require_column(schema.name)
        for schema in load_column_schemas(table)
        if schema.role == "unused"
        and (
            "id" in (schema.type, overrides.get(schema.name))
            # The columns of an image table have no inferred type.
            or (schema.type == "any" and has_personal_name(schema.name))
        )
    ]
    return sorted(names, key=lambda name: not has_personal_name(name))


def _find_first_rows(table: Table, name: str, splits: NDArray[Any]) -> NDArray[np.int64] | None:
    """Return the (N,) index of the first row with each row's value, or None if none repeats."""
    column = table.data[name]
    if pa.types.is_nested(column.type) or len(pc.unique(column)) == len(column):
        return None
    cells, codes = table.factorize_column(name)
    is_shared = np.bincount(codes) > 1
    for code in np.flatnonzero(is_shared).tolist():
        is_shared[code] = bool(cells[code].strip()) and not is_missing_marker(cells[code])
    split_codes = [codes[splits == split] for split in np.unique(splits)]
    is_numbered_per_split = len({each[0] for each in split_codes}) == 1 and all(
        np.bincount(each).max() == 1 for each in split_codes
    )
    if is_numbered_per_split or not is_shared.any():
        return None
    first_rows = np.unique(codes, return_index=True)[1]
    return np.where(is_shared[codes], first_rows[codes], np.arange(len(codes)))


def _merge_groups(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the connected components of two (N,) groupings whose values are below N."""
    from scipy.sparse import coo_array, csgraph

    size = len(first)
    graph = coo_array((np.ones(size, bool), (first, size + second)), shape=(2 * size, 2 * size))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1][first], np.int64)
