"""Losses for multiple complementary labels, which treat a row's non-candidates as one set.

A full candidate set has no complementary label. Its loss is zero, and still counts in the mean.
"""

from typing import override

import torch
from torch import Tensor

from wsl_baselines.losses import LogitLoss, compute_generalized_cross_entropy
from wsl_baselines.specs.partial_labels import GceOptions


class Exp(LogitLoss):
    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        losses = (-(logits.softmax(1) * candidate_mask).sum(1)).exp()
        return _compute_upper_bound_risk(losses, candidate_mask)


class MclLog(LogitLoss):
    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        candidate_logits = logits.masked_fill(~candidate_mask, -torch.inf)
        losses = logits.logsumexp(1) - candidate_logits.logsumexp(1)
        return _compute_upper_bound_risk(losses, candidate_mask)


class MclGce(LogitLoss):
    options: GceOptions

    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        losses = compute_generalized_cross_entropy(logits, self.options.exponent)
        return _compute_unbiased_risk(losses, candidate_mask)


class MclMse(LogitLoss):
    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        losses = probabilities.square().sum(1, keepdim=True) - 2 * probabilities + 1
        return _compute_unbiased_risk(losses, candidate_mask)


def _compute_upper_bound_risk(losses: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the mean of the (B,) `losses`, each scaled by (K − 1) / its non-candidate count."""
    excluded_counts = (~candidate_mask).sum(1)
    risks = losses * (candidate_mask.shape[1] - 1) / excluded_counts.clamp_min(1)
    return (risks * (excluded_counts > 0)).mean()


def _compute_unbiased_risk(losses: Tensor, candidate_mask: Tensor) -> Tensor:
    """Estimate the supervised risk from (B, K) per-class `losses`. The result can be negative."""
    excluded_counts = (~candidate_mask).sum(1)
    included, excluded = (losses * candidate_mask).sum(1), (losses * ~candidate_mask).sum(1)
    risks = included - excluded * (candidate_mask.sum(1) - 1) / excluded_counts.clamp_min(1)
    return (risks * (excluded_counts > 0)).mean()
