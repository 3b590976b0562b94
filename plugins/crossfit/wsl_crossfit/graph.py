"""Diffusion on the nearest-neighbor graph (Zhou et al. 2004), for features that form clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsl_crossfit.kernel import compute_squared_distances

NEIGHBOR_COUNT = 10
CONTINUATION_PROBABILITY = 0.9  # α


@dataclass(frozen=True)
class NeighborRegressor:
    centers: Tensor
    """(N, d) scaled features."""
    values: Tensor
    """(N, K)"""

    def predict(self, inputs: Tensor) -> Tensor:
        """Return (M, K) weighted means of the values of the centers nearest to (M, d) inputs."""
        weights, indices = _find_neighbors(compute_squared_distances(inputs, self.centers))
        return (weights[..., None] * self.values[indices]).sum(1) / weights.sum(1, keepdim=True)


class GraphDiffusion:
    """Implements `Smoother` in O(N³) time and O(N²) memory."""

    def __init__(self, inputs: Tensor, row_weights: Tensor, groups: Tensor) -> None:
        self.centers = inputs
        is_same_group = groups[:, None] == groups
        distances = compute_squared_distances(inputs, inputs).masked_fill_(is_same_group, torch.inf)
        weights, indices = _find_neighbors(distances, int(groups.bincount().max()))
        adjacency = distances.zero_().scatter_(1, indices, weights)
        adjacency = adjacency + adjacency.T
        degrees = adjacency.sum(1)
        laplacian = adjacency.mul_(-CONTINUATION_PROBABILITY)
        laplacian.diagonal().copy_(degrees)
        # A small dense term avoids subnormal numbers, and links disconnected components.
        laplacian -= 1e-9
        diffusion = torch.cholesky_inverse(torch.linalg.cholesky(laplacian))
        diffusion *= row_weights.clamp_min(1e-6)
        self.own_fractions = (diffusion.diagonal() / diffusion.sum(1))[:, None]
        diffusion.masked_fill_(is_same_group, 0)
        self.matrix = diffusion.div_(diffusion.sum(1, keepdim=True)).contiguous()

    def predict_leave_one_out(self, targets: Tensor) -> Tensor:
        return self.matrix @ targets

    def fit_regressor(self, targets: Tensor) -> NeighborRegressor:
        values = (self.matrix @ targets).lerp(targets, self.own_fractions)
        return NeighborRegressor(self.centers, values)


def _find_neighbors(squared_distances: Tensor, excluded_count: int = 1) -> tuple[Tensor, Tensor]:
    """Return (M, k) edge weights and column indices of the smallest entries of each row.

    At most `excluded_count` entries of a row may be infinite.
    """
    neighbor_count = min(NEIGHBOR_COUNT, squared_distances.shape[1] - excluded_count)
    nearest, indices = squared_distances.topk(neighbor_count, largest=False)
    return (-4 * nearest / nearest[:, -1:].clamp_min(1e-12)).exp(), indices
