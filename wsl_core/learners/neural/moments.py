"""The mean and standard deviation of a dataset's inputs, computed in chunks."""

from collections.abc import Iterable

import torch
from torch import Tensor

from wsl_core.data.input_store import InputStore

CHUNK_VALUES = 2**21
"""The number of input values that are read at once."""


def compute_mean_std(inputs: InputStore) -> tuple[Tensor, Tensor]:
    """Return the mean and the population standard deviation, as float32 CPU tensors.

    They are (C, 1, 1) for images, with pixel values scaled to [0, 1], and (d,) for features.
    """
    chunks = inputs.iterate_chunks(max(1, CHUNK_VALUES // inputs.values_per_row))
    if inputs.array.ndim == 4:
        return _compute_channel_moments(chunks)
    return _compute_feature_moments(chunks)


def _compute_channel_moments(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute each channel's mean and std from a histogram, which needs no float copy."""
    histograms = [
        torch.stack([channel.flatten().bincount(minlength=256) for channel in chunk.unbind(1)])
        for chunk in chunks
    ]
    counts = torch.stack(histograms).sum(0).cpu()  # (C, 256)
    frequencies, values = counts / counts.sum(1, keepdim=True), torch.arange(256) / 255
    mean = (frequencies * values).sum(1, keepdim=True)
    std = (frequencies * (values - mean).square()).sum(1, keepdim=True).sqrt()
    return mean[..., None], std[..., None]


def _compute_feature_moments(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute each feature's mean and std by pooling the chunks' float64 moments."""
    chunk_moments = [
        (len(chunk), *torch.var_mean(chunk.cpu().double(), 0, correction=0)) for chunk in chunks
    ]
    row_counts, variances, means = zip(*chunk_moments, strict=True)
    weights = torch.tensor(row_counts, dtype=torch.float64) / sum(row_counts)
    mean = weights @ torch.stack(means)
    variance = weights @ (torch.stack(variances) + (torch.stack(means) - mean).square())
    return mean.float(), variance.sqrt().float()
