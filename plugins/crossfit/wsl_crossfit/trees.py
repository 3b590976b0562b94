"""Gradient-boosted trees that maximize the marginal likelihood of the evidence.

Library implementations need one label per row. Here the gradient is the posterior minus the
prediction, so ambiguous rows train the trees too. Each tree has one output per class.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from wsl_crossfit.evidence import Supervision
from wsl_crossfit.kernel import sketch_columns

DEPTH = 4
BIN_COUNT = 64
LEARNING_RATE = 0.25
LEAF_PENALTY = 2.0
MAX_TREE_COUNT = 300
EARLY_STOPPING_TREE_COUNT = 12
MAX_SPLIT_ROW_COUNT, MAX_SPLIT_COLUMN_COUNT, MAX_SPLIT_OUTPUT_COUNT = 3000, 48, 4
"""Sizes of the random subsets, and of the gradient sketch, from which a tree's splits are found."""


@dataclass(frozen=True)
class TreeEnsemble:
    """T complete binary trees. The children of node i are 2i + 1 and 2i + 2."""

    split_columns: Tensor
    """(T, 2^depth - 1)"""
    thresholds: Tensor
    """(T, 2^depth - 1). A greater value goes to the second child."""
    leaf_values: Tensor
    """(T, 2^depth, K)"""

    def predict(self, features: Tensor) -> Tensor:
        """Return (M, K) logits for (M, d) unscaled features."""
        tree_count, split_count = self.split_columns.shape
        trees = torch.arange(tree_count, device=features.device)
        nodes = torch.zeros_like(trees).expand(len(features), -1)
        for _ in range(split_count.bit_length()):
            splits = nodes + trees * split_count
            values = features.gather(1, self.split_columns.take(splits))
            nodes = 2 * nodes + 1 + (values > self.thresholds.take(splits))
        leaves = nodes - split_count + trees * (split_count + 1)
        return embedding_bag(leaves, self.leaf_values.flatten(0, 1), mode="sum")


def concatenate_ensembles(ensembles: list[TreeEnsemble], multiplier: float = 1.0) -> TreeEnsemble:
    """Return an ensemble that predicts the sum of the logits of `ensembles` times `multiplier`."""
    return TreeEnsemble(
        torch.cat([ensemble.split_columns for ensemble in ensembles]),
        torch.cat([ensemble.thresholds for ensemble in ensembles]),
        torch.cat([ensemble.leaf_values for ensemble in ensembles]) * multiplier,
    )


def fit_trees(
    features: Tensor,
    supervision: Supervision,
    held_out_mask: Tensor,
    prior: Tensor,
    generator: torch.Generator,
) -> TreeEnsemble:
    """Boost from the (K,) `prior` until the likelihood of the held-out rows stops improving."""
    sample = features[:: len(features) // MAX_SPLIT_ROW_COUNT + 1]
    levels = torch.arange(1, BIN_COUNT + 1, device=features.device) / BIN_COUNT
    edges = sample.T.sort(1).values[:, (levels * (len(sample) - 1)).long()].contiguous()
    edges[:, -1] = torch.finfo(edges.dtype).max
    bins = torch.searchsorted(edges, features.T.contiguous())  # (d, N)
    training_rows = (~held_out_mask).nonzero()[:, 0]
    training_weights = (supervision.row_weights * ~held_out_mask)[:, None]

    log_prior = prior.clamp_min(1e-6).log()
    logits = log_prior.repeat(len(features), 1)
    trees: list[TreeEnsemble] = []
    best_count, best_likelihood = 0, -torch.inf
    while len(trees) < min(best_count + EARLY_STOPPING_TREE_COUNT, MAX_TREE_COUNT):
        predicted = logits.softmax(1)
        gradients = (supervision.compute_posterior(logits) - predicted) * training_weights
        hessians = predicted * (1 - predicted) * training_weights
        rows = training_rows[_sample_indices(training_rows, MAX_SPLIT_ROW_COUNT, generator)]
        columns = _sample_indices(bins, MAX_SPLIT_COLUMN_COUNT, generator)
        sketch = sketch_columns(gradients[rows], MAX_SPLIT_OUTPUT_COUNT, generator)
        statistics = torch.cat([sketch, hessians[rows].mean(1, keepdim=True)], 1)
        split_columns, split_bins, leaves = _grow_tree(bins[columns], rows, statistics)
        sums = logits.new_zeros(2**DEPTH, 2, len(prior))
        sums.index_add_(0, leaves, torch.stack([gradients, hessians], 1))
        values = LEARNING_RATE * (sums[:, 0] / (sums[:, 1] + LEAF_PENALTY)).clamp(-4, 4)
        logits += values[leaves]
        if not trees:
            values += log_prior
        split_columns = columns[split_columns]
        thresholds = edges[split_columns, split_bins]
        trees.append(TreeEnsemble(split_columns[None], thresholds[None], values[None]))
        likelihood = float(supervision.compute_marginal_log_likelihood(logits)[held_out_mask].sum())
        if likelihood > best_likelihood:
            best_count, best_likelihood = len(trees), likelihood
    return concatenate_ensembles(trees[:best_count])


def _grow_tree(bins: Tensor, rows: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split every node of each level greedily, using histograms.

    Args:
        bins: (d, N) bin indices.
        rows: (n,) indices of the rows that determine the splits.
        statistics: (n, C + 1) gradients of those rows, followed by their Hessian.

    Returns:
        Each node's column, each node's last bin on the left, and (N,) leaf indices.
    """
    nodes = torch.zeros_like(bins[0])
    row_bins = bins[:, rows]
    sources = statistics.T.contiguous()[:, None].expand(-1, len(bins), -1)
    columns, last_bins = [], []
    for level in range(DEPTH):
        histograms = statistics.new_zeros(len(sources), len(bins), 2**level * BIN_COUNT)
        histograms.scatter_add_(2, (row_bins + nodes[rows] * BIN_COUNT).expand_as(sources), sources)
        left = histograms.unflatten(2, (-1, BIN_COUNT)).cumsum(3)  # (C + 1, d, nodes, bins)
        gains = torch.stack(
            [
                side[:-1].square().sum(0) / (side[-1] + LEAF_PENALTY)
                for side in (left, left[..., -1:] - left)
            ]
        ).sum(0)
        best = gains.transpose(0, 1).flatten(1).argmax(1)
        columns.append(best // BIN_COUNT)
        last_bins.append(best % BIN_COUNT)
        nodes = 2 * nodes + (bins.gather(0, columns[-1][nodes][None])[0] > last_bins[-1][nodes])
    return torch.cat(columns), torch.cat(last_bins), nodes


def _sample_indices(items: Tensor, max_count: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(len(items), generator=generator)[:max_count].to(items.device)
