"""Detects evidence that depends on the features given the class, and corrects the confidence.

Segments of one image or faces in one scene share their false candidates. The evidence model counts
such rows as independent, which overstates the confidence without lowering the likelihood.
The slopes below are empirical: they were fitted on the Lost, MSRCv2 and BirdSong datasets.
"""

import torch
from torch import Tensor

from wsl_crossfit.em import EmResult
from wsl_crossfit.evidence import Supervision

MIN_DEPENDENCE = 0.15
PREDICTION_TEMPERATURE_SLOPE = 0.16
CANDIDATE_TEMPERATURE_SLOPE = 1.15
MAX_FALSE_CANDIDATE_COUNT = 3.0


def measure_dependence(result: EmResult) -> float:
    """Return the correlation of the evidence residuals with their leave-one-out predictions.

    Values below `MIN_DEPENDENCE`, or within sampling error of zero, are returned as 0.
    """
    supervision = result.supervision
    if supervision.uses_anchors:  # Single labels have no false candidates to share.
        return 0.0
    residuals = supervision.evidence.compute_residuals(supervision.compute_posterior(result.logits))
    residuals = residuals * (supervision.row_weights > 0)[:, None]
    predicted = result.smoothers[0].predict_leave_one_out(residuals)
    predicted = predicted * supervision.labeled_mask[:, None]
    products = (residuals * predicted).sum(1)
    correlation = float(products.sum() / (residuals.norm() * predicted.norm()).clamp_min(1e-6))
    is_significant = products.sum() > 4 * products.norm()
    return correlation if is_significant and correlation >= MIN_DEPENDENCE else 0.0


def needs_restricted_link(result: EmResult) -> bool:
    """Return whether the evidence is dependent, and no class is frequent enough to need the link.

    A bounded link cannot represent a dominant class, and would explain its rows as misses.
    """
    has_dominant_class = float(result.prior.max()) > min(0.5, 6 / len(result.prior))
    return not has_dominant_class and measure_dependence(result) > 0


def compute_temperatures(supervision: Supervision, dependence: float) -> tuple[float, float]:
    """Return the temperatures for predictions and for the posterior within a candidate set."""
    set_sizes = supervision.evidence.candidate_mask.sum(1)[supervision.labeled_mask]
    strength = dependence * min(float(set_sizes.float().mean()) - 1, MAX_FALSE_CANDIDATE_COUNT)
    return 1 + PREDICTION_TEMPERATURE_SLOPE * strength, 1 + CANDIDATE_TEMPERATURE_SLOPE * strength


def temper_candidates(posterior: Tensor, candidate_mask: Tensor, temperature: float) -> Tensor:
    """Flatten the (N, K) posterior within each candidate set, keeping the set's total mass."""
    inside = posterior * candidate_mask
    tempered = inside ** (1 / temperature)
    tempered *= inside.sum(1, keepdim=True) / tempered.sum(1, keepdim=True).clamp_min(1e-30)
    is_tempered = candidate_mask & ~candidate_mask.all(1, keepdim=True)
    return torch.where(is_tempered, tempered, posterior)
