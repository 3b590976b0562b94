"""FREDIS: periodically adds likely labels to the candidate sets and removes unlikely ones."""

import math
from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.losses import compute_kl_divergence, compute_non_candidate_loss
from wsl_baselines.proden import Proden
from wsl_baselines.specs.noisy import FredisOptions
from wsl_core import Batch, Output, Task, normalize, pin_state_keys, restrict


class FREDIS(Proden):
    options: FredisOptions

    def __init__(self, task: Task, options: FredisOptions) -> None:
        super().__init__(task, options)
        self.corrected_mask = nn.Buffer(task.candidates.clone())  # C: (N, K)
        self.posterior = nn.Buffer(torch.full(task.candidates.shape, 1 / task.num_classes))  # P
        self.original_set_sizes = nn.Buffer(task.candidates.sum(1, keepdim=True), persistent=False)
        self.add_threshold = nn.Buffer(torch.tensor(options.theta))  # θ
        self.remove_threshold = nn.Buffer(torch.tensor(options.delta))  # δ
        pin_state_keys(
            self, corrected_mask="working", add_threshold="theta", remove_threshold="delta"
        )

    def _get_candidate_mask(self, batch: Batch) -> Tensor:
        """Return the batch's (B, K) corrected sets, or a selector's label where it chose one."""
        is_selected = batch.candidates.sum(1, keepdim=True) < self.original_set_sizes[batch.index]
        return torch.where(is_selected, batch.candidates, self.corrected_mask[batch.index])

    @override
    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        loss = self.options.kl_weight * compute_kl_divergence(logits, self.weights[batch.index])
        negative_loss = compute_non_candidate_loss(logits, self._get_candidate_mask(batch))
        return {"loss": loss + self.options.negative_weight * negative_loss, "logits": logits}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        logits = self.net(batch.x)  # A second forward pass, with the updated parameters.
        self.weights[batch.index] = restrict(logits, self._get_candidate_mask(batch))
        self.posterior[batch.index] = logits.softmax(1)

    @override
    def end_epoch(self, epoch: int) -> None:
        if (epoch + 1) % self.options.interval == 0:
            self._correct_candidate_sets()

    @override
    def late_parts(self) -> dict[str, int]:
        return {"Correction of the candidate sets": self.options.interval}

    def _correct_candidate_sets(self) -> None:
        """Add labels within θ of the top posterior, and remove labels more than δ below it."""
        options, old_mask = self.options, self.corrected_mask
        gaps = self.posterior.amax(1, keepdim=True) - self.posterior
        has_posterior = gaps.any(1, keepdim=True)  # A row that a selector omitted is still uniform.
        addable = ~old_mask & has_posterior & (gaps < self.add_threshold)
        added = _subsample_mask(addable, options.changes)
        self._lower_remove_threshold(gaps[old_mask & (gaps > 0)], options.times * int(added.sum()))
        removable = old_mask & (gaps > self.remove_threshold)
        new_mask = (old_mask | added) & ~_subsample_mask(removable, options.times * options.changes)
        new_mask = torch.where(new_mask.any(1, keepdim=True), new_mask, old_mask)
        has_few_changes = (new_mask != old_mask).sum() < options.changes
        if self.add_threshold < 0.9 and self.remove_threshold > 0.1 and has_few_changes:
            self.add_threshold.add_(options.theta_step)
            self.remove_threshold.sub_(options.delta_step).clamp_(min=0)
        self.corrected_mask.copy_(new_mask)
        self.weights.copy_(normalize(self.posterior * (new_mask.to(gaps.dtype) + 1e-12)))

    def _lower_remove_threshold(self, gaps: Tensor, removal_count: int) -> None:
        """Lower δ in steps of `delta_step` until `removal_count` gaps, or all, exceed it; δ ≥ 0."""
        if removal_count := min(removal_count, len(gaps)):
            excess = float(self.remove_threshold - gaps.topk(removal_count).values[-1])
            step_count = max(math.floor(excess / self.options.delta_step) + 1, 0)
            self.remove_threshold.sub_(step_count * self.options.delta_step).clamp_(min=0)


def _subsample_mask(mask: Tensor, max_count: int) -> Tensor:
    """Return a copy of `mask` that keeps at most `max_count` true entries, chosen at random."""
    indices = mask.flatten().nonzero()[:, 0]
    dropped_indices = indices[torch.randperm(len(indices), device=mask.device)[max_count:]]
    return mask.flatten().index_fill(0, dropped_indices, False).view(mask.shape)
