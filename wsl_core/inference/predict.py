"""A finished run's predictions for new files."""

import math
from collections.abc import Iterator
from os import PathLike, fspath
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from wsl_core.config.overrides import flatten_overrides
from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.dataset import Rows
from wsl_core.data.loading import load_rows
from wsl_core.device import find_device, uses_bfloat16
from wsl_core.encoders.tabular import TabularEncoder
from wsl_core.inference.export import build_probability_columns
from wsl_core.inference.model import Model
from wsl_core.inference.serialization import load_model
from wsl_core.storage.run_directory import RunDirectory

IMAGE_BLOCK_MULTIPLIER = 16
"""Enlarges a block of uint8 images to 64 MiB, which fills several batches on a GPU."""


def predict(
    run: str | PathLike[str],
    data: Any,
    *,
    probabilities: bool = False,
    device: str = "auto",
    **options: Any,
) -> pa.Table:
    """Predict a label for every row of `data`, as `wsl predict` does.

    Args:
        run: The run directory, or its `Result`.
        data: The path of a table, an image, a directory of images or an array file; or a data
            frame.
        probabilities: Whether to add a column `p_CLASS` with the probability of each class.
        device: "auto", "cpu", "cuda" or "cuda:N".
        **options: The reader's options, as in `table={"encoding": "cp1252"}`.

    Returns:
        A table with the columns `id`, `label` and `confidence`. All but `id` are null for a row
        that could not be read, such as a corrupt image.

    Raises:
        InputError: `run` is not a finished run, or `data` does not match its training data.
    """
    model, rows = load_model_and_rows(run, data, device=device, **options)
    return pa.concat_tables(iterate_prediction_tables(model, rows, probabilities))


def load_model_and_rows(
    run: str | PathLike[str], data: Any, *, device: str = "auto", **options: Any
) -> tuple[Model, Rows]:
    """Load the model and the inputs that the arguments of `predict` name."""
    metadata = RunDirectory.open_finished(run).read_metadata()
    settings, schema = metadata["settings"], metadata["data"]["schema"]
    torch_device = find_device(device)
    bfloat16 = uses_bfloat16(settings.get("precision", "float32"), torch_device)
    model = load_model(run, bfloat16=bfloat16).to(torch_device)
    source = fspath(data) if isinstance(data, PathLike) else data
    rows = load_rows(
        source, model.shape, model.columns, flatten_overrides(options), settings, schema
    )
    model.report_anomalies(rows)
    return model, rows


def iterate_prediction_tables(
    model: Model, rows: Rows, includes_probabilities: bool
) -> Iterator[pa.Table]:
    """Yield the table that `predict` returns, in row blocks."""
    classes, ids = pa.array(model.classes), rows.split.names
    for block, probabilities in iterate_probabilities(model, rows):
        # Lazily decoded inputs mark their unusable rows as they are read.
        is_unusable = None if rows.unusable is None else rows.unusable[block]
        columns = {
            "id": ids[block],
            "label": classes.take(pa.array(probabilities.argmax(1), mask=is_unusable)),
            "confidence": pa.array(probabilities.max(1).astype(float).round(4), mask=is_unusable),
        }
        if includes_probabilities:
            columns |= build_probability_columns(model.classes, probabilities, is_unusable)
        yield pa.table(columns)


def iterate_probabilities(model: Model, rows: Rows) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield the slice of each block of `rows`, and its (B, K) probabilities."""
    input_size = math.prod(model.shape)
    if isinstance(model.encoder, TabularEncoder):
        input_size = max(input_size, model.encoder.feature_count)
    elif len(model.shape) > 1:
        input_size = math.ceil(input_size / IMAGE_BLOCK_MULTIPLIER)
    for block in iterate_row_blocks(len(rows.split), max(input_size, len(model.classes))):
        yield block, model.compute_probabilities(rows.split.inputs[block], rows.columns)
