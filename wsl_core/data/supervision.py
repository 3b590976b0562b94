"""The weak labels that a learner trains on, and the mean that metrics use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Supervision:
    """The weak labels of the training rows. True labels are never included.

    Attributes:
        candidate_mask: (N, K) bool. A row with every class as a candidate is unlabeled.
        verified_labels: (N,) class indices that a person confirmed, or −1. None if there are none.
            A verified row's only candidate is its verified label.
        sample_weight: (N,) non-negative row weights, or None for equal weights.
        groups: (N,) integers that are equal for rows with the same id or identical inputs, or None.
            A learner that cross-validates must hold out such rows together.
    """

    candidate_mask: NDArray[np.bool_]
    verified_labels: NDArray[np.int64] | None = None
    sample_weight: NDArray[np.floating] | None = None
    groups: NDArray[np.int64] | None = None


def compute_mean(values: NDArray[Any]) -> float | None:
    """Return the float64 mean, or None for an empty array."""
    return float(values.mean(dtype=np.float64)) if len(values) else None
