"""Validates input arrays and converts them to tensors."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsl_core import InputError
from wsl_crossfit.evidence import Evidence, Supervision
from wsl_crossfit.groups import split_large_groups


def convert_features(features: NDArray[np.float32]) -> Tensor:
    """Return a finite (N, d) float32 tensor, which shares memory with `features` if possible."""
    array = np.require(features, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    if array.ndim != 2 or array.shape[1] == 0:
        raise InputError(f"features has shape {array.shape}, expected (rows, at least 1 column).")
    if not (is_finite := np.isfinite(array)).all():
        row, column = np.argwhere(~is_finite)[0]
        raise InputError(
            f"features[{row}, {column}] is {array[row, column]}, expected a finite value."
        )
    return torch.from_numpy(array)


def convert_candidate_mask(candidate_mask: NDArray[np.bool_], row_count: int) -> Tensor:
    """Return a (`row_count`, K) bool tensor with K >= 2 and no empty row."""
    mask = np.array(candidate_mask, bool, order="C")
    if mask.ndim != 2 or len(mask) != row_count or mask.shape[1] < 2:
        raise InputError(
            f"candidate_mask has shape {mask.shape}, expected ({row_count}, at least 2 classes)."
        )
    if len(empty_rows := np.flatnonzero(~mask.any(1))):
        raise InputError(
            f"Row {empty_rows[0]} of candidate_mask has no candidate. Mark an unlabeled row by "
            "making every class a candidate."
        )
    return torch.from_numpy(mask)


def build_supervision(
    evidence: Evidence,
    verified_labels: NDArray[np.int64] | None,
    sample_weight: NDArray[np.floating] | None,
    groups: NDArray[np.int64] | None = None,
) -> Supervision:
    """Combine `evidence` with optional (N,) labels, weights and groups, on its device."""
    row_count, class_count = evidence.candidate_mask.shape
    labels = np.full(row_count, -1) if verified_labels is None else np.asarray(verified_labels)
    weights = np.ones(row_count) if sample_weight is None else np.asarray(sample_weight, float)
    groups = np.arange(row_count) if groups is None else np.asarray(groups)
    arrays = {"verified_labels": labels, "sample_weight": weights, "groups": groups}
    for name, array in arrays.items():
        if array.shape != (row_count,):
            raise InputError(f"{name} has shape {array.shape}, expected ({row_count},).")
    if len(invalid := labels[~np.isin(labels, np.arange(-1, class_count))]):
        raise InputError(
            f"verified_labels contains {invalid[0]}, expected a class index from 0 to "
            f"{class_count - 1}, or -1 for a row that is not verified."
        )
    if len(invalid := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise InputError(f"sample_weight contains {invalid[0]}, expected finite values >= 0.")
    if not weights.any():
        raise InputError("sample_weight is zero in every row, expected a positive value.")
    device = evidence.candidate_mask.device
    supervision = Supervision(
        evidence,
        torch.from_numpy(labels.astype(np.int64)).to(device),
        torch.from_numpy(weights / weights[weights > 0].mean()).to(device, torch.float32),
        split_large_groups(torch.tensor(groups)).to(device),
    )
    if not supervision.labeled_mask.any():
        raise InputError(
            "Every row with a positive weight has every class as a candidate and no verified "
            "label, so there is nothing to learn from."
        )
    return supervision
