"""Parsing of verified labels, from a column of the data or from a table of ids and labels."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wsl_core import Dataset, Split, count, listing
from wsl_datasets.tables.classes import FORMULA_ESCAPE_PATTERN
from wsl_datasets.tables.missing_labels import is_missing_marker
from wsl_datasets.tables.table import Table, normalize_name

log = logging.getLogger("wsl")

NUMBER_PATTERN = re.compile(r"\+?(-?)0*(\d{1,50})(?:\.0|(\.\d*[1-9])0*)?")
"""Excludes 1.000 and 1,000, which may have a thousands separator."""


class NameIndex:
    """Finds a class name or an id, also after a spreadsheet has reformatted it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact_indices = {name: index for index, name in enumerate(names)}

    def find_index(self, cell: str) -> int | None:
        """Return the index of `cell`, or else of the only name with the same normalized form."""
        for text in (cell, FORMULA_ESCAPE_PATTERN.sub("", cell)):
            if text in self._exact_indices:
                return self._exact_indices[text]
        matches = self._indices_by_key.get(self._make_key(cell), [])
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _indices_by_key(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            indices[self._make_key(name)].append(index)
        return indices

    @staticmethod
    def _make_key(name: str) -> str:
        """Normalize letter case and whitespace, and a number's leading and trailing zeros."""
        key = normalize_name(FORMULA_ESCAPE_PATTERN.sub("", name))
        number = NUMBER_PATTERN.fullmatch(key)
        return f"{number[1]}{number[2]}{number[3] or ''}" if number else key


def parse_verified_column(
    table: Table, column: str, class_names: Sequence[str], hint: str = ""
) -> NDArray[np.int64]:
    """Return the (N,) class indices in `column`, with -1 for a blank cell or a marker such as ?."""
    cells, codes = table.factorize_column(column)
    classes, indices = NameIndex(class_names), []
    for code, cell in enumerate(cells):
        index = classes.find_index(cell)
        if index is None and cell.strip() and not is_missing_marker(cell):
            reason = (
                f"is not one of the classes ({listing(class_names)}). Fix it, leave it empty, or "
                f"list every class with --set 'table.classes=a|b|c'.{hint}"
            )
            raise table.make_cell_error(column, (codes == code).argmax(), reason)
        indices.append(-1 if index is None else index)
    labels: NDArray[np.int64] = np.array(indices, np.int64)[codes]
    return labels


def merge_verified_tables(tables: Iterable[Table], dataset: Dataset) -> Dataset:
    """Return `dataset` with the labels of `tables`, which have the columns id and verified."""
    splits = [split for split in (dataset.train, dataset.test) if split]
    indexes = [NameIndex(split.unique_names) for split in splits]
    labels = [_copy_verified_labels(split) for split in splits]
    origins: dict[tuple[int, int], str] = {}
    for table in tables:
        id_column, column = map(table.require_column, ("id", "verified"))
        ids, codes = table.factorize_column(id_column)
        new_labels = parse_verified_column(table, column, dataset.classes)
        if new_labels.max() < 0:
            log.warning("%s has no labels in its %s column.", table.source, column)
        for row in np.flatnonzero(new_labels >= 0).tolist():
            split_index, index = location = _locate_id(ids[codes[row]], splits, indexes, table, row)
            if (previous := labels[split_index][index]) not in (-1, new_labels[row]):
                reason = (
                    f"conflicts with {dataset.classes[previous]!r} for the id {ids[codes[row]]!r} "
                    f"in {origins.get(location, dataset.name)}. Empty one of the two cells."
                )
                raise table.make_cell_error(column, row, reason)
            labels[split_index][index] = new_labels[row]
            origins[location] = f"{table.source}, data row {row + 1}"
    train, *test = (
        replace(split, verified=verified) if verified.max() >= 0 else split
        for split, verified in zip(splits, labels, strict=True)
    )
    return replace(dataset, train=train, test=test[0] if test else None)


def _copy_verified_labels(split: Split) -> NDArray[np.int64]:
    return np.full(len(split), -1) if split.verified is None else split.verified.astype(np.int64)


def _locate_id(
    row_id: str, splits: Sequence[Split], indexes: Sequence[NameIndex], table: Table, row: int
) -> tuple[int, int]:
    """Return the index of the first split with `row_id`, and of the row in it.

    `table` and `row` are the location that an error cites.
    """
    for split_index, (split, name_index) in enumerate(zip(splits, indexes, strict=True)):
        if (index := name_index.find_index(row_id)) is not None:
            return split_index, index
        if row_id and (row_count := split.names.count(row_id)):
            reason = (
                f"is the id of {count(row_count, 'row')}. Write {row_id}#1 for the first of them, "
                "as `wsl labels --review` does, or add a verified column to the data."
            )
            break
    else:
        reason = f"is not an id of the data, whose ids are {listing(splits[0].names, 3)}."
    raise table.make_cell_error(table.require_column("id"), row, reason)
