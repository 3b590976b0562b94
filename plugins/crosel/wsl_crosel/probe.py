"""A linear probe that infers labels by EM, predicting each row from the other rows only.

Ridge regression has closed-form leave-one-out predictions, so a row's target does not affect its
own prediction.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from wsl_core import compute_candidate_loss, normalize

RIDGE_PENALTY = 1.0
"""For features of unit norm."""
EM_ITERATIONS, EM_STEP = 8, 0.7
SHARPENING_FACTOR = 1.5
"""Multiplies the calibrated logits."""
MAX_CALIBRATION_ROWS = 4096


def fit_probe(
    features: Tensor, candidate_mask: Tensor, to_posteriors: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return (N, K) leave-one-out logits.

    Args:
        features: (N, d). They are standardized in place.
        candidate_mask: The (N, K) candidate mask.
        to_posteriors: The E-step, from logits to probabilities over each row's candidates.
    """
    predict = build_leave_one_out_ridge(features)
    targets = normalize(candidate_mask.float())
    for _ in range(EM_ITERATIONS):
        scores = predict(targets - targets.mean(0))
        logits = SHARPENING_FACTOR * calibrate_scores(scores, candidate_mask)
        targets = targets.lerp(to_posteriors(logits), EM_STEP)
    return logits


def build_leave_one_out_ridge(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Standardize `features` in place. Return a map from (N, K) targets to their predictions."""
    std, mean = torch.std_mean(features, 0, correction=0)
    features.sub_(mean).div_(std + 1e-6)
    features.div_(features.norm(dim=1, keepdim=True).clamp_min(1e-6))
    gram = features.T @ features
    gram.diagonal().add_(RIDGE_PENALTY)
    # The hat matrix is basis.T @ basis.
    basis = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), features.T, upper=False)
    leverage = basis.norm(dim=0).square()[:, None]
    return lambda targets: (basis.T @ (basis @ targets) - leverage * targets) / (1 - leverage)


def calibrate_scores(scores: Tensor, candidate_mask: Tensor) -> Tensor:
    """Scale (N, K) `scores` by the factor that maximizes the likelihood of the candidate sets."""
    row_indices = (~candidate_mask.all(1)).nonzero()[:, 0]
    row_indices = row_indices[:: len(row_indices) // MAX_CALIBRATION_ROWS + 1]
    sample, mask = scores[row_indices], candidate_mask[row_indices]
    factors = torch.logspace(0, 2.5, 24, device=scores.device)
    losses = torch.stack([compute_candidate_loss(factor * sample, mask) for factor in factors])
    return scores * factors[losses.argmin()]
