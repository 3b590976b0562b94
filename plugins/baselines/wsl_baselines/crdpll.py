"""CRDPLL: a loss on non-candidates, plus consistency of three views with their joint prediction."""

from typing import override

import torch
from torch import nn

from wsl_baselines.losses import compute_kl_divergence, compute_non_candidate_loss
from wsl_baselines.proden import Proden
from wsl_baselines.specs.partial_labels import CrdpllOptions
from wsl_core import Batch, Output, Task, pin_state_keys, restrict


class CRDPLL(Proden):
    options: CrdpllOptions
    views = ("weak", "strong", "strong")

    def __init__(self, task: Task, options: CrdpllOptions) -> None:
        super().__init__(task, options)
        self.consistency_weight = nn.Buffer(torch.zeros(()))  # λ_e
        pin_state_keys(self, consistency_weight="consistency")

    @override
    def begin_epoch(self, epoch: int) -> None:
        ramp = min(epoch / (self.options.ramp * self.task.epochs), 1)
        self.consistency_weight.fill_(ramp * self.options.weight)

    @override
    def loss(self, batch: Batch) -> Output:
        view_logits = [self.net(view) for view in batch.views]
        weights = self.weights[batch.index]
        divergence = sum(compute_kl_divergence(logits, weights) for logits in view_logits)
        loss = compute_non_candidate_loss(view_logits[0], batch.candidates)
        return {
            "loss": loss + self.consistency_weight * divergence,
            "logits": view_logits[0],
            "mean_logits": torch.stack(view_logits).mean(0),
        }

    @override
    def update(self, batch: Batch, out: Output) -> None:
        # The softmax of the mean logits is the geometric mean of the three predictions.
        self.weights[batch.index] = restrict(out["mean_logits"], batch.candidates)

    @override
    def late_parts(self) -> dict[str, int]:
        return {"The consistency loss": 1} if self.options.weight else {}
