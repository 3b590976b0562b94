"""ALIM: PiCO in which a non-candidate has λ times the weight of a candidate, instead of zero."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.contrastive import BASE_TEMPERATURE, ContrastivePool
from wsl_baselines.losses import get_top_candidate_mask
from wsl_baselines.pico import PiCO
from wsl_baselines.specs.noisy import AlimOptions
from wsl_core import Batch, MixUp, Output, Task, cross_entropy, normalize, pin_state_keys

UNSET = -1.0
"""The score ratio of a row that no batch of this epoch has contained."""


class ALIM(PiCO):
    options: AlimOptions

    def __init__(self, task: Task, options: AlimOptions) -> None:
        super().__init__(task, options)
        self.mixup = MixUp(options.alpha)
        self.non_candidate_weight = nn.Buffer(torch.zeros(()))  # λ
        # (N,): the top candidate's score divided by the top non-candidate's, in this epoch.
        self.score_ratios = nn.Buffer(torch.full((task.num_rows,), UNSET))
        pin_state_keys(self, non_candidate_weight="doubt", score_ratios="margins")

    @override
    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.mixup.refill()
        self.score_ratios.fill_(UNSET)

    @override
    def loss(self, batch: Batch) -> Output:
        options, mask = self.options, batch.candidates
        logits, queries, keys = self.encode_views(batch)
        importance = mask + self.non_candidate_weight * ~mask  # Ỹ
        labels = (logits + importance.log()).argmax(1)
        similarity = self.prototypes.compute_similarity(queries.detach())
        scores = (similarity / BASE_TEMPERATURE).softmax(1)
        weights = self.compute_weights(batch, self._compute_pseudo_labels(scores * importance))
        # The warm-up delays only the target update: positives are labeled from the first step.
        uses_labels = torch.ones_like(self.is_warmup_complete)
        pool = ContrastivePool(queries, keys, self.queue, options.temperature, uses_labels)
        mixed, mixed_weights = self.mixup.mix(self.mixup.draw(len(logits)), batch.x, weights)
        loss = (
            cross_entropy(logits, weights)
            + options.weight * pool.compute_losses(pool.get_same_label_mask(labels)).mean()
            + options.mixup_weight * cross_entropy(self.net(mixed), mixed_weights)
        )
        score_ratios = (scores * mask).amax(1) / ((scores * ~mask).amax(1) + 1e-9)
        state = {"weights": weights, "labels": labels, "queries": queries, "keys": keys}
        return {"loss": loss, "logits": logits, "score_ratios": score_ratios, **state}

    def _compute_pseudo_labels(self, scores: Tensor) -> Tensor:
        """Convert (B, K) prototype `scores` to soft or one-hot labels, as `mode` specifies."""
        if self.options.mode == "scale":
            return normalize(scores)
        return get_top_candidate_mask(scores, scores > 0)

    @override
    def update(self, batch: Batch, out: Output) -> None:
        super().update(batch, out)
        self.score_ratios[batch.index] = out["score_ratios"]

    @override
    def end_epoch(self, epoch: int) -> None:
        """Set λ so that a non-candidate has the top score in the fraction `noise` of the rows."""
        if epoch >= self.options.start:
            ratios = self.score_ratios[self.score_ratios != UNSET].sort().values
            quantile = ratios[int(self.options.noise * len(ratios))]
            self.non_candidate_weight.copy_(quantile.clamp_max(1))

    @override
    def late_parts(self) -> dict[str, int]:
        return super().late_parts() | {"The weighting of non-candidates": self.options.start + 1}
