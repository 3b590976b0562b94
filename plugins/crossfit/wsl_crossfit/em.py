"""Expectation maximization in which no model predicts a row that it was fitted to.

Leave-one-out predictions alone are optimistic: a row's evidence changes its neighbors' targets,
which change its own prediction. One extra EM chain per fold therefore runs without that fold's
evidence. The parameters and the likelihood come from those chains, and the classifier and the
posterior from the last chain, which has all the evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from wsl_crossfit.evidence import Supervision
from wsl_crossfit.groups import find_first_rows
from wsl_crossfit.link import compute_link_terms, fit_term_weights
from wsl_crossfit.progress import ProgressLogger

FOLD_COUNT = 4
WARMUP_STEP_COUNT = 4
"""Steps before the first update of the evidence model, which would amplify early errors."""
MAX_BALANCING_WEIGHT = 1.0
"""With a higher weight of the last link term, a dominant class is explained as label noise."""
MIN_LOG_WEIGHT = 0.5
"""Keeps the features in use where the rows are too few to estimate the link."""


class Smoother(Protocol):
    """A regression on N fixed rows that is linear in its (N, C) targets."""

    def predict_leave_one_out(self, targets: Tensor) -> Tensor:
        """Return (N, C) predictions, each independent of the targets of its row's group."""


@dataclass(frozen=True)
class EmResult:
    smoothers: Sequence[Smoother]
    supervision: Supervision
    """With the fitted evidence model."""
    targets: Tensor
    """(N, K) regression targets, centered on `prior`."""
    prior: Tensor
    """(K,) class proportions."""
    scales: Tensor
    """(R,) standard deviation of each smoother's scores."""
    term_weights: Tensor
    """(2R + 1,) weights of the link terms."""
    logits: Tensor
    """(N, K) leave-one-out logits."""
    held_out_logits: Tensor
    """(N, K) logits from the chain without each row's fold."""
    row_log_likelihoods: Tensor
    """(N,) weighted log P(e | x) under `held_out_logits`."""

    @property
    def log_likelihood(self) -> float:
        return float(self.row_log_likelihoods.sum())


def assign_folds(supervision: Supervision, generator: torch.Generator) -> Tensor:
    """Return (N,) fold indices that keep each group together.

    The groups are stratified by their first row's most likely class, and by being labeled.
    """
    strata = (supervision.log_likelihood.argmax(1) + 1) * supervision.labeled_mask
    order = torch.randperm(len(strata), generator=generator).to(strata.device)
    order, first_rows = (
        order[strata[order].argsort(stable=True)],
        find_first_rows(supervision.groups),
    )
    ranks = (first_rows[order] == order).cumsum(0) - 1
    return ranks[order.argsort()][first_rows] % FOLD_COUNT


def run_em(
    smoothers: Sequence[Smoother],
    supervision: Supervision,
    folds: Tensor | None,
    step_count: int,
    *,
    restrict_link: bool = False,
    warmup_step_count: int = WARMUP_STEP_COUNT,
    progress: ProgressLogger | None = None,
) -> EmResult:
    """Alternate between regression on the posterior and updates of the link and evidence model.

    With `folds=None` only the last chain runs, and leave-one-out logits count as held out.
    `restrict_link` bounds the logarithmic terms until the last step. Use it where false candidates
    depend on the features: the likelihood then rewards merging classes that occur together.
    """
    device = supervision.row_weights.device
    rows = torch.arange(len(supervision.row_weights), device=device)
    chain_count = 1 if folds is None else FOLD_COUNT + 1
    own_chains = torch.zeros_like(rows) if folds is None else folds
    is_hidden = own_chains[:, None] == torch.arange(chain_count, device=device)
    is_hidden[:, -1] = False
    is_hidden = (is_hidden | ~supervision.labeled_mask[:, None])[..., None]  # (N, chains, 1)

    row_fractions = supervision.row_weights / supervision.row_weights.sum()
    posterior = supervision.log_likelihood.softmax(1)[:, None]
    visible = ~is_hidden * row_fractions[:, None, None]
    initial_prior = ((visible * posterior).sum(0) + 1e-9).log().softmax(1)
    posterior = torch.where(is_hidden, initial_prior, posterior)  # (N, chains, K)
    weights = torch.tensor([1.0, 0.0] * len(smoothers) + [0.0], device=device) / len(smoothers)
    bounds = torch.stack([weights * MIN_LOG_WEIGHT, torch.full_like(weights, torch.inf)])
    # With few rows per class, a held-out row's class looks rare, which rewards unseen classes.
    rows_per_class = supervision.labeled_mask.sum() / posterior.shape[2]
    bounds[1, -1] = MAX_BALANCING_WEIGHT * (rows_per_class / 10).clamp_max(1)
    restricted_bounds = bounds.clone()
    restricted_bounds[1, ::2] = weights[::2]
    for step in range(step_count):
        if progress:
            progress.report_stage(f"EM step {step + 1} of {step_count}")
        prior = torch.tensordot(row_fractions, posterior, 1)
        targets = posterior - prior
        scores = [
            smoother.predict_leave_one_out(targets.flatten(1)).view_as(targets)
            for smoother in smoothers
        ]
        scales = torch.stack([each.square().mean(0).mean(1, keepdim=True) for each in scores])
        scales = scales.sqrt().clamp_min(1e-4)
        terms = compute_link_terms(scores, prior, scales)
        is_last = step == step_count - 1
        weights = fit_term_weights(
            terms[:, rows, own_chains],
            supervision,
            weights,
            restricted_bounds if restrict_link and not is_last else bounds,
            step_count=8 if is_last else 2,
        )
        logits = torch.tensordot(weights, terms, 1)
        held_out_logits = logits[rows, own_chains]
        if step >= warmup_step_count or supervision.uses_anchors:
            supervision = supervision.update_evidence(held_out_logits)
        posterior = torch.where(is_hidden, logits, logits + supervision.log_likelihood[:, None])
        posterior = posterior.softmax(2).clamp_min(1e-12)
    return EmResult(
        smoothers,
        supervision,
        targets[:, -1],
        prior[-1],
        scales[:, -1, 0],
        weights,
        logits[:, -1],
        held_out_logits,
        supervision.compute_marginal_log_likelihood(held_out_logits),
    )


def is_improvement(row_gains: Tensor, groups: Tensor, margin: float = 0.0) -> bool:
    """Return whether (N,) gains in log-likelihood exceed one standard error plus `margin`.

    Each of the (N,) `groups` counts as one observation, since its rows are not independent.
    """
    sizes = groups.bincount()
    gains = row_gains.new_zeros(len(sizes)).index_add_(0, groups, row_gains / sizes[groups])
    gains = gains[sizes > 0]
    standard_error = (gains - gains.mean()).norm()
    return bool(gains.sum() > standard_error.clamp_min(1) + margin)
