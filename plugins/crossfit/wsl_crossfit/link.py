"""The link function from regression scores to logits, and the fit of its weights."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from wsl_crossfit.evidence import Supervision

SOFTPLUS_WIDTH = 0.5
"""In standard deviations of the scores."""
WEIGHT_PENALTY = 0.1
MAX_STEP = 0.5
MAX_FIT_ROW_COUNT = 4096


def compute_link_terms(scores: list[Tensor], prior: Tensor, scales: Tensor) -> Tensor:
    """Return (2R + 1, ..., K) terms whose weighted sum is the logits.

    A regressor's probability estimate is `prior + scores`. Its logarithm is the right logit where
    classes overlap or are imbalanced, and the score itself where they are separable. The last term
    offsets the shrinkage of rare classes.

    Args:
        scores: (..., K) outputs of each of R regressors, fitted to targets centered on `prior`.
        prior: (..., K) class proportions.
        scales: (R, ...) standard deviations of the scores.
    """
    terms = []
    for regressor_scores, scale in zip(scores, scales, strict=True):
        estimates = (regressor_scores + prior) / (SOFTPLUS_WIDTH * scale)
        terms += [softplus(estimates.clamp_min(-30)).log(), regressor_scores / scale]
    return torch.stack([*terms, -(prior + 1e-3).log().expand_as(terms[0])])


def fit_term_weights(
    terms: Tensor, supervision: Supervision, weights: Tensor, bounds: Tensor, step_count: int
) -> Tensor:
    """Improve (T,) `weights` of (T, N, K) held-out logit terms by projected Newton steps.

    The objective is the marginal log-likelihood of the evidence, with a small L2 penalty.
    `bounds` has shape (2, T): the lower bounds, then the upper bounds.
    """
    rows = supervision.labeled_mask.nonzero()[:, 0]
    rows = rows[:: len(rows) // MAX_FIT_ROW_COUNT + 1]
    terms, log_likelihood = terms[:, rows], supervision.log_likelihood[rows]
    terms = terms - terms.mean(2, keepdim=True)
    row_weights = supervision.row_weights[rows]
    for _ in range(step_count):
        logits = torch.tensordot(weights, terms, 1)
        prior, posterior = logits.softmax(1), (logits + log_likelihood).softmax(1)
        prior_means, posterior_means = (terms * prior).sum(2), (terms * posterior).sum(2)
        gradient = (posterior_means - prior_means) @ row_weights - WEIGHT_PENALTY * weights
        hessian = (
            (terms * ((prior - posterior) * row_weights[:, None])).flatten(1) @ terms.flatten(1).T
            - (prior_means * row_weights) @ prior_means.T
            + (posterior_means * row_weights) @ posterior_means.T
        )
        is_free = torch.where(gradient > 0, weights < bounds[1], weights > bounds[0])
        # The objective is not concave. Absolute eigenvalues make the step an ascent direction.
        values, vectors = torch.linalg.eigh(hessian * is_free * is_free[:, None])
        step = vectors @ (vectors.T @ (gradient * is_free) / (values.abs() + WEIGHT_PENALTY))
        step /= (step.abs().max() / MAX_STEP).clamp_min(1)
        weights = (weights + step * is_free).clamp(bounds[0], bounds[1])
    return weights
