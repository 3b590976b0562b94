"""Tests on candidate sets alone whether a horizontal flip preserves the class of images.

A nearest-neighbor vote scores each training image against its own candidate set, as it is and
flipped. Flips are safe if the vote is informative, and the flipped images score about as well.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from wsl_core.data.problem import Problem

MAX_ROWS = 2000
MAX_VOTE_CELLS = 2 * 10**7
"""Rows × classes. It lowers the number of rows for data with very many classes."""
NEIGHBOR_COUNT = 5
THUMBNAIL_SIDE = 32
MIN_Z_SCORE = 3
MIN_RETAINED_SCORE = 0.8
"""The fraction of the score above chance that flipped images must retain, over all classes."""
MIN_RETAINED_CLASS_SCORE = 0.6


def is_flip_safe(problem: Problem) -> bool:
    """Return whether the training rows show that horizontal flips do not change classes."""
    indices = problem.train_indices
    indices = indices[~problem.candidate_mask.all(1)[indices]]
    row_count = min(MAX_ROWS, MAX_VOTE_CELLS // problem.candidate_mask.shape[1])
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:row_count])
    if len(indices) <= 2 * NEIGHBOR_COUNT:
        return False
    images = _load_thumbnails(problem.dataset.train.inputs, indices)
    targets = F.normalize(torch.from_numpy(problem.candidate_mask[indices]).float(), p=1)
    original, flipped = _score_rows(images, targets)
    total = original.sum(1)
    if not _is_significant(total) or flipped.sum() < MIN_RETAINED_SCORE * total.sum():
        return False
    # A few mirror-image classes among many barely lower the total.
    is_lower = flipped.sum(0) < MIN_RETAINED_CLASS_SCORE * original.sum(0)
    return not (is_lower & _is_significant(original - flipped)).any()


def _load_thumbnails(inputs: NDArray[Any], indices: NDArray[Any]) -> Tensor:
    """Return the rows at `indices` as (N, C, 32, 32) floats."""
    thumbnails = []
    for chunk in np.array_split(indices, -(-len(indices) // 32)):
        images = torch.from_numpy(np.array(inputs[chunk])).permute(0, 3, 1, 2)
        thumbnails.append(F.interpolate(images, THUMBNAIL_SIDE, mode="bilinear", antialias=True))
    return torch.cat(thumbnails).float().contiguous()


def _compute_descriptors(images: Tensor) -> list[Tensor]:
    """Return (N, d) colors on a grid, and gradient histograms on a grid and for the whole image."""
    dy, dx = torch.gradient(images.mean(1), dim=(1, 2))
    angles = torch.arange(8).view(1, 8, 1, 1) * torch.pi / 4
    responses = (dx[:, None] * angles.cos() + dy[:, None] * angles.sin()).relu().square()
    histograms = [F.adaptive_avg_pool2d(responses, side).sqrt().flatten(1) for side in (4, 1)]
    return [F.adaptive_avg_pool2d(images, 8).flatten(1), *map(F.normalize, histograms)]


def _score_rows(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, K) agreement above chance with the neighbors, as is and after a flip."""
    references = _compute_descriptors(images)
    means = [descriptor.mean(0) for descriptor in references]

    def embed(descriptors: list[Tensor]) -> Tensor:
        return torch.cat([F.normalize(d - m) for d, m in zip(descriptors, means, strict=True)], 1)

    keys, scores = embed(references), []
    # An image's duplicates, itself included, would favor the original over its flip.
    is_duplicate = torch.cdist(keys, keys) < 0.02
    centered = targets - targets.mean(0)
    for queries in (keys, embed(_compute_descriptors(images.flip(3)))):
        similarity = (queries @ keys.T).masked_fill(is_duplicate, -torch.inf)
        neighbors = similarity.topk(NEIGHBOR_COUNT).indices
        scores.append(centered * F.embedding_bag(neighbors, centered, mode="mean"))
    return scores[0], scores[1]


def _is_significant(values: Tensor) -> Tensor:
    """Return whether the mean over rows is above 0 by `MIN_Z_SCORE` standard errors."""
    is_significant: Tensor = values.mean(0) * len(values) ** 0.5 > MIN_Z_SCORE * values.std(0)
    return is_significant
