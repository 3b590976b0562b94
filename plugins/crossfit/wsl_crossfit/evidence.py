"""The interface of an evidence model P(e | y), and the supervision of the training rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from wsl_crossfit.anchors import AnchorEstimate, estimate_from_anchors, is_predictive

MIN_SINGLE_LABEL_FRACTION = 0.8
MIN_ANCHOR_ROWS_PER_CLASS = 10


class Evidence(Protocol):
    """The weak labels e of N rows with an immutable estimate of P(e | y) for K classes."""

    @property
    def log_likelihood(self) -> Tensor:
        """(N, K) finite values of log P(e | y), which are 0 in a row without evidence."""

    @property
    def labeled_mask(self) -> Tensor:
        """(N,) mask of the rows that have evidence."""

    @property
    def candidate_mask(self) -> Tensor:
        """(N, K) mask of the classes that the evidence supports; all True without evidence."""

    @property
    def miss_probability(self) -> float:
        """The probability that a labeled row's true class is outside `candidate_mask`."""

    def select_rows(self, row_indices: Tensor) -> Self:
        """Return the evidence of a subset of the rows, with the same parameters."""

    def replace_candidates(self, candidate_mask: Tensor) -> Self:
        """Return the evidence of other rows with (M, K) sets, with the same parameters."""

    def update_parameters(self, prior: Tensor, row_weights: Tensor) -> Self:
        """Run one EM step, given (N, K) class probabilities that do not depend on the evidence."""

    def replace_miss_probability(self, probability: float) -> Self:
        """Return this model with `miss_probability` set to `probability`, within its bounds."""

    def create_restarts(self) -> list[Self]:
        """Return this model, then others with different initial parameters for EM."""

    def compute_residuals(self, posterior: Tensor) -> Tensor:
        """Return (N, C) residuals that the features cannot predict if the model is correct."""

    def describe_parameters(self) -> str:
        """Summarize the fitted parameters in one sentence."""


@dataclass(frozen=True)
class Supervision:
    """Evidence, verified labels and weights of the same N rows."""

    evidence: Evidence
    verified_labels: Tensor
    """(N,) class indices, or -1 where no label is verified."""
    row_weights: Tensor
    """(N,) nonnegative weights whose positive values have mean 1."""
    groups: Tensor
    """(N,) nonnegative group indices. No row is predicted from a row of its own group."""
    anchor_factor: float = 1.0
    """Multiplier of the anchor estimate of the miss probability."""

    @cached_property
    def labeled_mask(self) -> Tensor:
        """(N,) mask of the rows with a positive weight and with evidence or a verified label."""
        return (self.evidence.labeled_mask | (self.verified_labels >= 0)) & (self.row_weights > 0)

    @cached_property
    def log_likelihood(self) -> Tensor:
        """(N, K) log P(e | y), which is -inf for the classes that a verified label excludes."""
        return restrict_to_verified(self.evidence.log_likelihood, self.verified_labels)

    @cached_property
    def unverified_mask(self) -> Tensor:
        """(N,) mask of the labeled rows without a verified label."""
        return self.labeled_mask & (self.verified_labels < 0)

    @cached_property
    def has_single_labels(self) -> bool:
        """Whether nearly all unverified rows have one candidate."""
        set_sizes = self.evidence.candidate_mask[self.unverified_mask].sum(1)
        return bool((set_sizes == 1).sum() > MIN_SINGLE_LABEL_FRACTION * len(set_sizes))

    @cached_property
    def uses_anchors(self) -> bool:
        """Whether the miss probability is estimated from anchor rows instead of by EM."""
        min_row_count = MIN_ANCHOR_ROWS_PER_CLASS * self.evidence.candidate_mask.shape[1]
        has_enough_rows = int(self.unverified_mask.sum()) >= min_row_count
        return self.has_single_labels and has_enough_rows

    def estimate_noise(self, logits: Tensor) -> AnchorEstimate:
        """Estimate the unverified rows' miss probability, given (N, K) held-out `logits`."""
        rows = self.unverified_mask
        return estimate_from_anchors(
            logits[rows], self.evidence.candidate_mask[rows], self.row_weights[rows]
        )

    def is_predicted_by(self, logits: Tensor) -> bool:
        """Return whether (N, K) held-out `logits` predict the unverified rows' candidates."""
        rows = self.unverified_mask
        return is_predictive(logits[rows], self.evidence.candidate_mask[rows])

    def select_rows(self, row_indices: Tensor) -> Self:
        return type(self)(
            self.evidence.select_rows(row_indices),
            self.verified_labels[row_indices],
            self.row_weights[row_indices],
            self.groups[row_indices],
            self.anchor_factor,
        )

    def get_restart(self, index: int) -> Self:
        return replace(self, evidence=self.evidence.create_restarts()[index])

    def update_evidence(self, logits: Tensor) -> Self:
        """Run one EM step on the evidence model, given (N, K) held-out logits."""
        prior = restrict_to_verified(logits, self.verified_labels).softmax(1)
        evidence = self.evidence.update_parameters(prior, self.row_weights)
        if self.uses_anchors:
            probability = self.anchor_factor * self.estimate_noise(logits).miss_probability
            evidence = evidence.replace_miss_probability(probability)
        return replace(self, evidence=evidence)

    def compute_posterior(self, logits: Tensor) -> Tensor:
        """Return (N, K) probabilities P(y | x, e) for (N, K) logits of P(y | x)."""
        return (logits + self.log_likelihood).softmax(1)

    def compute_marginal_log_likelihood(self, logits: Tensor) -> Tensor:
        """Return (N,) values of log P(e | x), multiplied by the row weights."""
        return (logits.log_softmax(1) + self.log_likelihood).logsumexp(1) * self.row_weights


def restrict_to_verified(values: Tensor, verified_labels: Tensor) -> Tensor:
    """Return (N, K) `values` with -inf for the classes that a row's verified label excludes."""
    labels = verified_labels[:, None]
    classes = torch.arange(values.shape[1], device=values.device)
    return values.masked_fill((labels >= 0) & (labels != classes), -torch.inf)
