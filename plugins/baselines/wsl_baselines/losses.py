"""Loss terms that several algorithms use. `logits`, `targets` and `candidate_mask` are (B, K)."""

from typing import override

import torch
from torch import Tensor

from wsl_core import Algorithm, Batch, Output, argmax_within, cross_entropy


class LogitLoss(Algorithm):
    """An algorithm whose loss depends only on one view's logits and the candidate mask."""

    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        """Return the scalar loss of a batch."""
        raise NotImplementedError

    @override
    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        return {"loss": self.compute_risk(logits, batch.candidates), "logits": logits}


def to_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Convert (B,) `labels` to a (B, K) bool mask, without the host sync of `F.one_hot`."""
    return labels[:, None] == torch.arange(class_count, device=labels.device)


def get_top_candidate_mask(scores: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the (B, K) one-hot mask of each row's candidate with the highest score."""
    return to_one_hot(argmax_within(scores, candidate_mask), scores.shape[1])


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is false everywhere."""
    return (values * mask).sum() / mask.sum().clamp_min(1)


def compute_row_cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the (B,) unreduced cross-entropy."""
    return -(targets * logits.log_softmax(1)).sum(1)


def compute_kl_divergence(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean over rows of KL(targets ‖ softmax(logits))."""
    return cross_entropy(logits, targets) + torch.xlogy(targets, targets).sum(1).mean()


def compute_non_candidate_loss(logits: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the mean over rows of −Σ_{j ∉ S} log(1 − p_j)."""
    return -((1 - logits.softmax(1) + 1e-7).log() * ~candidate_mask).sum(1).mean()


def compute_generalized_cross_entropy(logits: Tensor, exponent: float) -> Tensor:
    """Return (1 − p^a) / a, (B, K). Computing it from log p keeps the gradient finite at p = 0."""
    return (1 - (exponent * logits.log_softmax(1)).exp()) / exponent
