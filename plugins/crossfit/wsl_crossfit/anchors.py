"""Estimates the rate of wrong labels from anchor rows: the most confident held-out predictions.

With single labels, label noise and class overlap have nearly the same likelihood, so the EM
estimate drifts toward zero. The order of the rows by confidence separates the two: disagreements
due to overlap concentrate in the least confident rows, and those due to noise are uniform.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MIN_PREDICTIVE_Z_SCORE = 3.0
MAX_TREND_Z_SCORE = 1.5
ANCHOR_REDUCTION_FACTOR = 0.8
MIN_ANCHOR_COUNT = 30
MIN_ANCHOR_FRACTION = 0.1
MAX_SEPARATED_ERROR_RATE = 0.12
MIN_PLATEAU_ROW_COUNT = 200
MIN_PLATEAU_FRACTION = 0.25
NEGLIGIBLE_RATE = 0.01


@dataclass(frozen=True)
class AnchorEstimate:
    miss_probability: float
    """0 if the features do not predict the labels."""
    is_reliable: bool
    """False if class overlap, instead of noise, may explain the disagreements of the anchors."""
    explains_disagreements: bool = False
    """Whether the labels are noisy, and that noise accounts for nearly every disagreement."""


def is_predictive(logits: Tensor, candidate_mask: Tensor) -> bool:
    """Return whether (N, K) held-out `logits` correlate significantly with the (N, K) labels."""
    probabilities, labels = logits.softmax(1), candidate_mask.float()
    products = ((probabilities - probabilities.mean(0)) * (labels - labels.mean(0))).sum(1)
    return bool(products.sum() > MIN_PREDICTIVE_Z_SCORE * products.norm())


def estimate_from_anchors(
    logits: Tensor, candidate_mask: Tensor, row_weights: Tensor
) -> AnchorEstimate:
    """Return the weighted fraction of the anchor rows whose predicted class is not a candidate.

    The anchors are the longest prefix of the rows, in order of decreasing margin of the (N, K)
    held-out `logits`, in which the disagreement rate has no significant upward trend.
    """
    if not is_predictive(logits, candidate_mask):
        return AnchorEstimate(0.0, is_reliable=True)
    row_count, class_count = logits.shape
    top = logits.topk(2)
    order = (top.values[:, 1] - top.values[:, 0]).argsort(stable=True)
    disagreements = (~candidate_mask.gather(1, top.indices[:, :1]))[order, 0].float()
    count, min_count = row_count, max(MIN_ANCHOR_COUNT, MIN_ANCHOR_FRACTION * row_count)
    while count * ANCHOR_REDUCTION_FACTOR >= min_count and _has_upward_trend(disagreements[:count]):
        count = int(count * ANCHOR_REDUCTION_FACTOR)
    weights = row_weights[order]
    anchor_rate = float(weights[:count] @ disagreements[:count] / weights[:count].sum())
    overall_rate = float(weights @ disagreements / weights.sum())
    # Under uniform noise, overall_rate = anchor_rate + error_slope * the classifier's error rate.
    error_slope = 1 - anchor_rate * class_count / (class_count - 1)
    is_separated = overall_rate - anchor_rate < MAX_SEPARATED_ERROR_RATE * error_slope
    has_plateau = (
        count >= max(MIN_PLATEAU_ROW_COUNT, MIN_PLATEAU_FRACTION * row_count)
        and anchor_rate < overall_rate / 2
    )
    return AnchorEstimate(
        anchor_rate,
        is_reliable=is_separated or has_plateau or anchor_rate < NEGLIGIBLE_RATE,
        explains_disagreements=overall_rate - anchor_rate < NEGLIGIBLE_RATE < anchor_rate,
    )


def _has_upward_trend(values: Tensor) -> bool:
    """Run a one-sided Cochran-Armitage test on (N,) binary `values`."""
    ranks = torch.linspace(-1, 1, len(values), device=values.device)
    return bool(ranks @ values > MAX_TREND_Z_SCORE * ranks.norm() * values.std())
