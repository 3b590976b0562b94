"""Conversion of 0/1 indicators, in several columns or in one vector, to sets of class names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from wsl_core import InputError, listing
from wsl_datasets.options import split_names
from wsl_datasets.tables.table import Table, normalize_name, normalize_whitespace

INDICATOR_VALUES = {
    **dict.fromkeys(("0", "0.", "0.0", "false"), False),
    **dict.fromkeys(("1", "1.", "1.0", "true"), True),
}
COLUMN_VALUES = INDICATOR_VALUES | {"": False, "no": False, "yes": True, "x": True}


def merge_indicator_columns(table: Table) -> Table:
    """Replace the columns in `table.candidates=a|b|c` by one column of sets, with that name."""
    option = table.options.candidates or ""
    if len(names := split_names(option)) < 2 or table.find_column(option):
        return table
    columns = list(dict.fromkeys(map(table.require_column, names)))
    mask = np.empty((len(table.data), len(columns)), bool)
    for index, column in enumerate(columns):
        cells, codes = table.factorize_column(column)
        values = [COLUMN_VALUES.get(normalize_name(cell)) for cell in cells]
        if None in values:
            reason = "is not 0 or 1. For columns of class names, use --set table.annotators."
            raise table.make_cell_error(column, (codes == values.index(None)).argmax(), reason)
        mask[:, index] = np.array(values)[codes]
    classes = list(map(normalize_whitespace, columns))
    offsets = np.concatenate([[0], mask.sum(1).cumsum()])
    sets = pa.LargeListArray.from_arrays(offsets, pa.array(classes).take(mask.nonzero()[1]))
    table.notes.append(f"Sets: the 0/1 columns {listing(columns)}.")
    data = table.data.drop_columns(columns).append_column(option, sets)
    return replace(table, data=data, declared_classes=classes)


def parse_indicator_vectors(
    table: Table, column: str, cells: list[list[str]], declared: Sequence[str]
) -> tuple[list[list[str]], list[str]] | None:
    """Return the class names in each of `cells`, and all classes, if the cells are 0/1 vectors.

    The positions are the `declared` classes, or else are named 0, 1, and so on.
    """
    vectors = []
    for cell in cells:
        vectors.append([INDICATOR_VALUES.get(item) for item in " ".join(cell).lower().split()])
        if None in vectors[-1]:
            return None
    lengths = set(map(len, vectors)) - {0}
    # With the classes 0 and 1, a set has one or two names.
    if max(lengths, default=0) < 2 or lengths == {1, 2} or sum(map(bool, vectors)) < 2:
        return None
    classes = list(declared) or [str(index) for index in range(max(lengths))]
    if lengths != {len(classes)}:
        raise InputError(
            f"Column {column} of {table.source} has 0/1 vectors of length "
            f"{listing(list(map(str, sorted(lengths))))}; expected {len(classes)}, one per class."
        )
    return [[classes[k] for k, value in enumerate(vector) if value] for vector in vectors], classes
