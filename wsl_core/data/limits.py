"""Limits on a dataset's size and input values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.errors import InputError

MAX_ROWS = 10**8
MAX_CLASSES = 10**5
MAX_FEATURES = 10**6
MAX_IMAGE_SIDE = 4096
MAX_MASK_CELLS = 2 * 10**9
"""Rows × classes. An algorithm's per-row state is a float32 tensor of that size."""
MAX_FEATURE_CELLS = 4 * 10**9
MAX_FEATURE_MAGNITUDE = np.float32(1e18)
"""The square of a feature must be a finite float32."""


def refuse_too_large(name: str, rows: int, classes: int, shape: Sequence[int] = ()) -> None:
    """Validate a dataset's dimensions against the size limits, before its arrays are allocated.

    Args:
        name: The dataset's name, for the error message.
        rows: The number of rows.
        classes: The number of classes.
        shape: The shape of one row: (d,) for features, or (H, W, ...) for images.

    Raises:
        InputError: A limit is exceeded.
    """
    feature_count = shape[0] if len(shape) == 1 else 0
    side = max(shape[:2]) if len(shape) > 1 else 0
    for size, limit, description in (
        (rows, MAX_ROWS, f"{rows:,} rows"),
        (classes, MAX_CLASSES, f"{classes:,} classes"),
        (rows * classes, MAX_MASK_CELLS, f"{rows:,} rows × {classes:,} classes"),
        (feature_count, MAX_FEATURES, f"{feature_count:,} features"),
        (rows * feature_count, MAX_FEATURE_CELLS, f"{rows:,} rows × {feature_count:,} features"),
        (side, MAX_IMAGE_SIDE, f"images with a side of {side:,} pixels"),
    ):
        if size > limit:
            raise InputError(f"{name} has {description}; the limit is {limit:,}.")


def find_inputs_error(inputs: NDArray[Any]) -> str | None:
    """Describe why `inputs` is not a valid image or feature array, or return None if it is."""
    if inputs.size and inputs.ndim == 4 and inputs.dtype == np.uint8 and inputs.shape[3] in (1, 3):
        return None
    if not inputs.size or inputs.ndim != 2 or inputs.dtype.kind not in "biuf":
        return (
            "inputs must be (N, H, W, 1 or 3) uint8 images or (N, d) numbers, "
            f"not {inputs.shape} {inputs.dtype}"
        )
    if compute_max_magnitude(inputs) > float(MAX_FEATURE_MAGNITUDE):
        is_too_large = (inputs > MAX_FEATURE_MAGNITUDE) | (inputs < -MAX_FEATURE_MAGNITUDE)
        if len(rows := np.flatnonzero((is_too_large & np.isfinite(inputs)).any(1))):
            return f"row {rows[0]} has a number beyond ±1e18"
    return None


def compute_max_magnitude(values: NDArray[Any]) -> float:
    """Return the largest absolute value, ignoring NaN, without a copy of `values`."""
    return max(float(np.fmax.reduce(values, None)), -float(np.fmin.reduce(values, None)))
