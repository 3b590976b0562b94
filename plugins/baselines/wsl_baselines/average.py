"""Average-based losses: a bounded loss, averaged over the candidates."""

from typing import override

from torch import Tensor

from wsl_baselines.losses import LogitLoss, compute_generalized_cross_entropy
from wsl_baselines.specs.partial_labels import GceOptions


class AbsMae(LogitLoss):
    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        return _average_over_candidates(2 * (1 - logits.softmax(1)), candidate_mask)


class AbsGce(LogitLoss):
    options: GceOptions

    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        losses = compute_generalized_cross_entropy(logits, self.options.exponent)
        return _average_over_candidates(losses, candidate_mask)


def _average_over_candidates(losses: Tensor, candidate_mask: Tensor) -> Tensor:
    """Average the (B, K) `losses` over each row's candidates, then over the rows."""
    return ((losses * candidate_mask).sum(1) / candidate_mask.sum(1)).mean()
