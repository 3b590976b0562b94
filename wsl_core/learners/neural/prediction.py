"""Chunked, eval-mode inference on the rows of an `InputStore`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wsl_core.data.input_store import InputStore, to_float
from wsl_core.learners.neural.network import Network


def forward_with_flips(network: nn.Module, x: Tensor, flips: bool) -> Tensor:
    """Return (B, K) logits. With `flips`, average those of each image and its horizontal flip."""
    logits: Tensor = network(x)
    return (logits + network(x.flip(3))) / 2 if flips and x.ndim == 4 else logits


def predict_logits(
    network: nn.Module,
    inputs: InputStore,
    rows: NDArray[np.int64] | None = None,
    flips: bool = False,
) -> Tensor:
    """Return the (N, K) logits of the unaugmented rows at the indices `rows`, by default all."""
    return _map_rows(partial(forward_with_flips, network, flips=flips), network, inputs, rows)


def extract_features(network: Network, inputs: InputStore) -> Tensor:
    """Return the (N, d) features of the unaugmented rows."""
    return _map_rows(network.features, network, inputs, None)


@torch.no_grad()
def _map_rows(
    forward: Callable[[Tensor], Tensor],
    network: nn.Module,
    inputs: InputStore,
    row_indices: NDArray[np.int64] | None,
) -> Tensor:
    """Concatenate `forward` over chunks of `inputs`, with `network` temporarily in eval mode."""
    chunk_values = 2**18 if inputs.device.type == "cpu" else 3 * 2**20
    chunk_size = max(16, min(chunk_values // inputs.values_per_row, 4096))
    row_count = len(inputs if row_indices is None else row_indices)
    if getattr(network, "compiled", False):  # Pad the last chunk: a new size would recompile.
        row_indices = np.resize(
            np.arange(row_count) if row_indices is None else row_indices,
            math.ceil(row_count / chunk_size) * chunk_size,
        )
    training_modes = {module: module.training for module in network.modules()}
    network.eval()
    outputs = [forward(to_float(chunk)) for chunk in inputs.iterate_chunks(chunk_size, row_indices)]
    for module, is_training in training_modes.items():
        module.training = is_training
    return torch.cat(outputs)[:row_count]
