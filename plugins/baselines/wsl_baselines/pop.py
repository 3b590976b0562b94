"""POP: PRODEN on several views, with periodic removal of unlikely candidates (purification)."""

import math
from typing import override

import torch
from torch import nn

from wsl_baselines.proden import Proden
from wsl_baselines.specs.instance_dependent import PopOptions
from wsl_core import Batch, Output, Task, cross_entropy, normalize, pin_state_keys, restrict


class POP(Proden):
    options: PopOptions

    def __init__(self, task: Task, options: PopOptions) -> None:
        super().__init__(task, options)
        self.views = (options.first_view, *["strong"] * (options.views - 1))
        self.purified_mask = nn.Buffer(task.candidates.clone())  # C: (N, K)
        self.history = nn.Buffer(torch.zeros(options.window, *task.candidates.shape))  # H
        self.threshold = nn.Buffer(torch.tensor(options.theta))  # θ
        pin_state_keys(self, purified_mask="working", threshold="theta")

    @override
    def loss(self, batch: Batch) -> Output:
        view_logits = [self.net(view) for view in batch.views]
        losses = [cross_entropy(logits, self.weights[batch.index]) for logits in view_logits]
        return {"loss": torch.stack(losses).mean(), "logits": view_logits[0]}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        mask = self.purified_mask[batch.index] & batch.candidates
        # A selector may choose a label that purification removed; the selector takes precedence.
        mask = torch.where(mask.any(1, keepdim=True), mask, batch.candidates)
        self.weights[batch.index] = restrict(out["logits"], mask)

    @override
    def end_epoch(self, epoch: int) -> None:
        history_index = epoch % self.options.window
        self.history[history_index] = self.weights
        if epoch >= self.task.warmup and history_index == 0:
            self._purify_candidate_sets()

    @override
    def late_parts(self) -> dict[str, int]:
        window = self.options.window
        return {"Purification": math.ceil(self.task.warmup / window) * window + 1}

    def _purify_candidate_sets(self) -> None:
        """Remove the candidates whose mean weight is below θ times the row's maximum."""
        mean_weights = normalize(self.history.mean(0))
        ratios = mean_weights / mean_weights.amax(1, keepdim=True)
        new_mask = self.purified_mask & (ratios >= self.threshold)
        # A selector can move all of a row's weight outside C. That row keeps its top label.
        new_mask = torch.where(new_mask.any(1, keepdim=True), new_mask, ratios == 1)
        removed_count = (self.purified_mask & ~new_mask).sum()
        self.purified_mask.copy_(new_mask)
        self.weights.copy_(normalize(mean_weights * new_mask))
        if self.threshold < 0.4 and removed_count < 1e-4 * new_mask.numel():
            self.threshold.mul_(1 + self.options.growth)
