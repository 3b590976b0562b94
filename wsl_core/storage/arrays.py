"""Reads and validates a run's safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsl_core.errors import InputError
from wsl_core.storage.checksums import read_verified

ArraySchema = Mapping[str, tuple[type, str]]
"""Each array's dtype, and one letter for each of its axes. int64 arrays hold class indices."""


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        return safetensors.numpy.load(read_verified(path))
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that NumPy lacks.
        raise InputError(f"{path} is corrupt: {error}.") from None


def validate_arrays(
    path: Path, arrays: Mapping[str, NDArray[Any]], schema: ArraySchema, **axis_sizes: int
) -> None:
    """Raise unless `arrays` match `schema`. Axes with one letter must agree, and K is required."""
    if mismatched := arrays.keys() ^ schema.keys():
        name = min(mismatched)
        raise InputError(
            f"{path} is corrupt: {name} is {'extra' if name in arrays else 'missing'}."
        )
    for name, (dtype, axes) in schema.items():
        array = arrays[name]
        shape = tuple(axis_sizes.setdefault(*pair) for pair in zip(axes, array.shape, strict=False))
        is_valid = array.dtype == dtype and array.ndim == len(axes) and array.shape == shape
        if not is_valid or (
            dtype is np.int64 and ((array < -1) | (array >= axis_sizes["K"])).any()
        ):
            raise InputError(f"{path} is corrupt: {name} is inconsistent with the rest of the run.")
