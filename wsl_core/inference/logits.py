"""A predictor's logits in row blocks, so that memory does not grow with rows × classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.input_store import InputStore
from wsl_core.learners.base import Predictor
from wsl_core.learners.neural.predictor import NeuralPredictor


def iterate_logits(
    predictor: Predictor, inputs: NDArray[Any] | InputStore, class_count: int
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield the slice of each block of the encoded `inputs`, and its (B, K) logits."""
    for rows in iterate_row_blocks(len(inputs), class_count):
        if isinstance(inputs, InputStore):
            assert isinstance(predictor, NeuralPredictor)
            yield rows, predictor.predict_logits(inputs, np.arange(rows.start, rows.stop))
        else:
            yield rows, predictor.predict_logits(inputs[rows])
