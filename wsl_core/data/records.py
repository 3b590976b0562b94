"""Reads a finished run's training rows again, in the form that a person can review."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core.data.dataset import Source
from wsl_core.data.loading import is_frame, load_dataset
from wsl_core.errors import InputError


def load_records(
    data: Any, metadata: Mapping[str, Any], split_indices: NDArray[np.int64]
) -> dict[str, Any]:
    """Return the input columns of the training split's rows at `split_indices`.

    `data` is loaded with the reader options in `metadata`, a run's `config.json`.

    Raises:
        InputError: `data` cannot be read, or its ids or inputs are not those of the run.
    """
    data, settings = fspath(data) if isinstance(data, PathLike) else data, metadata["settings"]
    overrides = {key: value for key, value in settings.items() if "." in key and value is not None}
    if defaults := metadata["data"]["schema"].get("defaults"):
        overrides["defaults"] = defaults
    reader, dataset = load_dataset(overrides | {"data": data})
    split = dataset.train
    is_same = split.rows_fingerprint == metadata["data"].get("rows_fingerprint")
    is_same = is_same or dataset.fingerprint == metadata["fingerprints"]["data"]  # Begun by 0.2.0.
    if not is_same or split_indices.max(initial=0) >= len(split):
        raise InputError(
            f"The rows of {dataset.name} have changed since the run. Pass the original as --data."
        )
    if reader.spec.records:
        source = Source(reader.name, None, dataset.schema, data if is_frame(data) else None)
        read_records = reader.spec.import_object(reader.spec.records)
        if (records := read_records(source, reader.options, split_indices)) is not None:
            return dict(records)
    if split.inputs.ndim > 2:
        return {}
    columns = {}
    for index, values in enumerate(split.inputs[split_indices].T):
        column = dataset.columns[index] if dataset.columns else None
        array = pa.array(values.astype(float) + (column.offset if column else 0), from_pandas=True)
        if column and column.categories:
            array = pa.array(column.categories).take(array.cast(pa.int64()))
        columns[column.name if column else f"x{index}"] = array
    return columns
