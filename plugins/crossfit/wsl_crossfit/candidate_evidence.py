"""A generative model of candidate sets, of which single labels are a special case.

The true class is kept as a candidate, replaced by a uniformly sampled other class, or dropped.
Each remaining class c then becomes a false candidate independently, with probability r_c.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

INITIAL_MISS_PROBABILITY = 0.002
RESTART_MISS_PROBABILITY = 0.2
MAX_MISS_FRACTION = 0.8
"""Upper bound on the miss probability, as a fraction of that of a uniformly random label."""
MISS_PSEUDOCOUNT, KEEP_PSEUDOCOUNT = 0.05, 10.0
"""Dirichlet prior on the outcomes for the true class."""
FALSE_CANDIDATE_PSEUDOCOUNT = 2.0
"""Strength of the prior that shrinks each r_c toward the mean over the classes."""


@dataclass(frozen=True)
class CandidateEvidence:
    """Implements `Evidence` for (N, K) candidate sets. A full set is an unlabeled row."""

    candidate_mask: Tensor
    false_candidate_probabilities: Tensor
    """(K,) r_c."""
    replace_probability: float = INITIAL_MISS_PROBABILITY / 2
    drop_probability: float = INITIAL_MISS_PROBABILITY / 2

    @classmethod
    def from_mask(cls, candidate_mask: Tensor) -> Self:
        """Initialize every r_c from the mean set size."""
        class_count = candidate_mask.shape[1]
        sizes = candidate_mask.sum(1)
        sizes = sizes[sizes < class_count]
        probability = ((sizes - 1).sum() + 1) / (len(sizes) * (class_count - 1) + 2)
        return cls(candidate_mask, probability.expand(class_count))

    @cached_property
    def labeled_mask(self) -> Tensor:
        return ~self.candidate_mask.all(1)

    @cached_property
    def log_likelihood(self) -> Tensor:
        false = self.false_candidate_probabilities
        log_background = self.candidate_mask.float() @ false.logit() + (-false).log1p().sum()
        return (self._ratios.log() + log_background[:, None]) * self.labeled_mask[:, None]

    @property
    def miss_probability(self) -> float:
        # A replaced class can reenter the set as a false candidate.
        reentry_probability = float(self.false_candidate_probabilities.mean())
        return self.drop_probability + self.replace_probability * (1 - reentry_probability)

    def select_rows(self, row_indices: Tensor) -> Self:
        return self.replace_candidates(self.candidate_mask[row_indices])

    def replace_candidates(self, candidate_mask: Tensor) -> Self:
        return replace(self, candidate_mask=candidate_mask)

    def update_parameters(self, prior: Tensor, row_weights: Tensor) -> Self:
        class_count = prior.shape[1]
        inside, false = self.candidate_mask.float(), self.false_candidate_probabilities
        weights = row_weights * self.labeled_mask
        scaled = prior * (weights / (prior * self._ratios).sum(1))[:, None]
        # (K,) expected counts of each class being kept, being the replacement, and being dropped.
        inside_sums = (scaled * inside).sum(0)
        kept = self._keep_probability * inside_sums / false
        replacements = (scaled.sum(1) @ inside - inside_sums).clamp_min(0) / false
        replacements *= self.replace_probability / (class_count - 1)
        dropped = self.drop_probability * (scaled.sum(0) - inside_sums).clamp_min(0) / (1 - false)

        total = weights.sum()
        successes = (weights @ inside - kept - replacements).clamp_min(0)
        trials = (total - kept - replacements - dropped).maximum(successes)
        mean = (successes.sum() + 1) / (trials.sum() + 2)
        false = (successes + FALSE_CANDIDATE_PSEUDOCOUNT * mean) / (
            trials + FALSE_CANDIDATE_PSEUDOCOUNT
        )
        misses = torch.stack([replacements.sum(), dropped.sum()]) + MISS_PSEUDOCOUNT
        misses /= total + KEEP_PSEUDOCOUNT
        misses *= (MAX_MISS_FRACTION * (1 - 1 / class_count) / misses.sum()).clamp_max(1)
        return type(self)(self.candidate_mask, false.clamp(1e-6, 1 - 1e-6), *misses.tolist())

    def replace_miss_probability(self, probability: float) -> Self:
        max_total = MAX_MISS_FRACTION * (1 - 1 / self.candidate_mask.shape[1])
        factor = min(
            max(probability, INITIAL_MISS_PROBABILITY) / self.miss_probability,
            max_total / (1 - self._keep_probability),
        )
        return replace(
            self,
            replace_probability=self.replace_probability * factor,
            drop_probability=self.drop_probability * factor,
        )

    def create_restarts(self) -> list[Self]:
        half = RESTART_MISS_PROBABILITY / 2
        return [self, replace(self, replace_probability=half, drop_probability=half)]

    def compute_residuals(self, posterior: Tensor) -> Tensor:
        """Return (N, K) deviations of the false candidates from their mean frequency."""
        inside = self.candidate_mask.float()
        # A single label has no false candidate unless it is wrong, which is a miss instead.
        is_false = (1 - posterior) * (self.labeled_mask * (posterior * inside).sum(1))[:, None]
        frequencies = (is_false * inside).sum(0) / is_false.sum(0).clamp_min(1e-6)
        return is_false * (inside - frequencies)

    def describe_parameters(self) -> str:
        false, miss = self.false_candidate_probabilities, self.miss_probability
        if (self.candidate_mask.sum(1)[self.labeled_mask] == 1).all():
            return f"An estimated {miss:.1%} of the labels are wrong."
        return (
            f"An estimated {miss:.1%} of the candidate sets miss the true class. A wrong class is "
            f"a candidate with probability {float(false.min()):.1%} to {float(false.max()):.1%}."
        )

    @property
    def _keep_probability(self) -> float:
        return 1 - self.replace_probability - self.drop_probability

    @cached_property
    def _ratios(self) -> Tensor:
        """(N, K) P(set | y), divided by the probability of the set as false candidates only."""
        inside, false = self.candidate_mask.float(), self.false_candidate_probabilities
        per_class = self.replace_probability / (inside.shape[1] - 1)
        outside_ratios = self.drop_probability / (1 - false)
        inside_ratios = (self._keep_probability - per_class) / false
        replaced = per_class * (inside @ false.reciprocal())
        return torch.where(self.candidate_mask, inside_ratios, outside_ratios) + replaced[:, None]
