"""Parsing of columns whose cells are numeric lists of one length, such as embeddings."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wsl_datasets.tables.table import is_text


def parse_vectors(column: pa.ChunkedArray) -> NDArray[Any] | None:
    """Return (width, N) values, NaN for an empty cell, or None if the cells are not vectors."""
    if not is_text(column) and not hasattr(column.type, "value_type"):
        return None
    if is_text(column):
        if not pc.all(pc.match_substring_regex(column, r"(?s)^\s*([\[(].*[\])]\s*)?$")).as_py():
            return None
        cells = pc.utf8_trim(column, "[]() \t\r\n")
        column = pc.split_pattern_regex(cells, r"\s*[,;]\s+|\s*;\s*|\s+|,")
    try:
        lists = column.cast(pa.large_list(pa.large_string() if _has_text(column) else pa.float64()))
        lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
        elements = pc.list_flatten(lists)
        if is_text(elements):
            is_missing = pc.is_in(elements, pa.array(["", "None", "null"], pa.large_string()))
            elements = pc.if_else(is_missing, None, elements)
        values = elements.cast(pa.float64()).to_numpy()
    except pa.ArrowException:
        return None
    width = int(lengths.max())
    is_complete = np.repeat(lengths == width, lengths)
    if np.isnan(values).all() or not np.isnan(values[~is_complete]).all():
        return None
    vectors = np.full((len(column), width), np.nan)
    vectors[lengths == width] = values[is_complete].reshape(-1, width)
    return vectors.T


def _has_text(column: pa.ChunkedArray) -> bool:
    return getattr(column.type, "value_type", None) in (pa.string(), pa.large_string())
