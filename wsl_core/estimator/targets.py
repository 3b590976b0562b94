"""Parses the candidate sets, verified labels and row weights that the estimator takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from wsl_core.errors import InputError


def parse_candidates(
    candidates: Any, extra_classes: Iterable[Any] = ()
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the class names and the (N, K) mask. A data frame's columns name its classes.

    `extra_classes` are added to the classes, unless `candidates` is a 0/1 matrix.
    """
    if candidates is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    column_names = getattr(candidates, "columns", None)
    rows = candidates.toarray() if sparse.issparse(candidates) else candidates
    if column_names is not None or not isinstance(rows, Iterable):
        rows = np.asarray(rows)
    is_matrix = isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.shape[1] > 1
    if not is_matrix:
        cells = rows.ravel() if isinstance(rows, np.ndarray) else rows
        rows = [_parse_candidate_set(cell) for cell in cells]
    if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1:
        matrix = np.asarray(rows)
        if matrix.dtype.kind in "biufO" and np.isin(matrix, (0, 1)).all():
            names = range(matrix.shape[1]) if column_names is None else column_names
            return np.asarray(names), matrix > 0
        if is_matrix:
            raise InputError("A matrix of candidates must hold only 0 and 1. Give names as lists.")
    unique_names = {name for row in rows for name in row}.union(extra_classes)
    if len({isinstance(name, str) for name in unique_names}) > 1:
        raise InputError("The class names mix strings and numbers. Use one type for all of them.")
    classes = sorted(unique_names)
    if classes[:2] == [-1, 0]:
        raise InputError("-1 could be a class or no label. Give None or [] for an unlabeled row.")
    return np.array(classes), MultiLabelBinarizer(classes=classes).fit_transform(rows) > 0


def parse_verified_names(verified: Any, row_count: int) -> dict[int, Any]:
    """Return the class name of each verified row, by row index."""
    names = np.asarray(verified, object)
    if names.shape != (row_count,):
        raise InputError(f"verified has shape {names.shape}, expected ({row_count},).")
    return {row: name for row, name in enumerate(names) if not _is_missing(name) and name != ""}


def encode_verified_names(
    names: dict[int, Any], classes: NDArray[Any], row_count: int
) -> NDArray[np.int64]:
    """Return the (N,) indices of `names` in `classes`, with −1 for the other rows."""
    class_indices = {name: index for index, name in enumerate(classes.tolist())}
    labels = np.full(row_count, -1)
    for row, name in names.items():
        if name not in class_indices:
            raise InputError(
                f"verified[{row}] is {name!r}, which is not a column of y. Give None for a row "
                "that is not verified."
            )
        labels[row] = class_indices[name]
    return labels


def parse_sample_weight(sample_weight: Any, row_count: int) -> NDArray[np.float64] | None:
    """Return the (N,) weights, or None if they are all equal."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight has shape {weights.shape}, expected ({row_count},).")
    if len(invalid := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise InputError(f"sample_weight contains {invalid[0]}, expected finite values >= 0.")
    if not weights.any():
        raise InputError("sample_weight is zero in every row, expected a positive value.")
    return weights if np.ptp(weights) else None


def _parse_candidate_set(cell: Any) -> list[Any]:
    """Return the class names in a `|`-separated string, an iterable or a scalar."""
    if isinstance(cell, str):
        if "|" not in cell and {",", ";"} & set(cell):
            raise InputError(f"{cell!r} could be one name or several. Give a list, or write a|b.")
        return [name.strip() for name in cell.split("|") if name.strip()]
    if isinstance(cell, Iterable):
        return list(cell)
    if _is_missing(cell):
        return []
    if isinstance(cell, float | np.floating) and not float(cell).is_integer():
        raise InputError(f"y contains the continuous value {cell}, expected a class name.")
    return [cell]


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    return not np.isscalar(value) or bool(value != value)
