"""Estimates class proportions from candidate sets, and moves posteriors toward them."""

import torch
from torch import Tensor

from wsl_core import normalize, restrict

BALANCE_ITERATIONS = 5
MAX_DISPERSION = 3
"""The dispersion is about 1 for independent wrong labels, and tens for instance-dependent ones."""
MAX_COMPARED_CLASSES = 256
"""Bounds the covariance matrix from which the dispersion is estimated."""


def estimate_class_proportions(candidate_mask: Tensor) -> Tensor:
    """Return (K,) positive proportions, estimated from the (N, K) candidate mask alone."""
    is_used = candidate_mask.any(0)
    proportions = torch.where(is_used, 1.0, 1e-6)
    if is_used.sum() > 1:
        proportions[is_used] = _estimate_from_frequencies(
            _drop_unlabeled_rows(candidate_mask[:, is_used])
        )
    return normalize(proportions)


def _drop_unlabeled_rows(candidate_mask: Tensor) -> Tensor:
    """Drop the full sets in excess of the fraction q^(K − 1) that random wrong labels produce."""
    is_full, wrong_class_count = candidate_mask.all(1), candidate_mask.shape[1] - 1
    partial_sets, full_sets = candidate_mask[~is_full], candidate_mask[is_full]
    wrong_label_count = int(partial_sets.sum()) - len(partial_sets)
    full_count = 0.0
    for _ in range(100):  # q and the expected count depend on each other.
        row_count = max(len(partial_sets) + full_count, 1)
        q = (wrong_label_count / wrong_class_count + full_count) / row_count
        full_count = min(len(full_sets), row_count * q**wrong_class_count)
    return torch.cat([partial_sets, full_sets[: round(full_count)]])


def _estimate_from_frequencies(candidate_mask: Tensor) -> Tensor:
    """Return the method-of-moments estimate of the (K,) proportions.

    If each wrong label is a candidate with probability q, class k is one with frequency
    q + (1 − q) π_k, which gives π_k. The estimate is shrunk toward the uniform distribution by its
    variance (James-Stein), and entirely if the sets contradict that model: a class that is often a
    wrong candidate would otherwise be estimated as frequent.
    """
    class_count = candidate_mask.shape[1]
    row_count = max(len(candidate_mask), 1)
    frequencies = candidate_mask.sum(0) / row_count
    scale = (class_count - frequencies.sum()) / (class_count - 1)  # 1 − q
    excess = frequencies - frequencies.mean()  # (1 − q) (π − 1 / K)
    variance = (frequencies * (1 - frequencies)).mean() / row_count
    dispersion = _estimate_dispersion(candidate_mask, frequencies, excess + scale / class_count)
    weight = (1 - variance / excess.var().clamp_min(1e-12)).clamp_min(0)
    pair_count = class_count * (class_count - 1) / 2
    weight *= dispersion <= MAX_DISPERSION + 10 / pair_count  # Few pairs give a noisy statistic.
    # Half a standard error keeps a rare class from being estimated at zero.
    floor = weight * variance.sqrt() / 2 + 1e-6
    return normalize((weight * excess + scale / class_count).clamp_min(0) + floor)


def _estimate_dispersion(candidate_mask: Tensor, frequencies: Tensor, signal: Tensor) -> Tensor:
    """Return χ² per degree of freedom of the covariances between candidates.

    Under the model, classes j and k have the covariance −signal[j] · signal[k].
    """
    columns = frequencies.argsort(descending=True, stable=True)[:MAX_COMPARED_CLASSES]
    mask = candidate_mask[:, columns].float()
    frequencies, signal = frequencies[columns], signal[columns]
    row_count, variances = max(len(mask), 1), frequencies * (1 - frequencies)
    residuals = mask.T @ mask / row_count - frequencies.outer(frequencies) + signal.outer(signal)
    observed, expected = residuals.triu(1).square().sum(), variances.outer(variances).triu(1).sum()
    return row_count * observed / expected.clamp_min(1e-12)


def balance_posteriors(
    logits: Tensor, candidate_mask: Tensor, proportions: Tensor, strength: float
) -> Tensor:
    """Return the softmax of (..., N, K) `logits` over the candidates, with a bias for each class.

    The bias moves the mean posterior toward `proportions`: not at all at `strength` 0, and fully
    at 1 (Sinkhorn). In between, confident rows limit the effect of a wrong estimate.
    """
    bias = torch.zeros_like(proportions)
    for _ in range(BALANCE_ITERATIONS):
        mass = restrict(logits + bias, candidate_mask).mean(-2, keepdim=True)
        bias = strength * (bias + (proportions / mass.clamp_min(1e-8)).log())
    return restrict(logits + bias, candidate_mask)
