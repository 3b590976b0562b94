"""Co-mix: a consistency loss between two views, on selected and unselected rows."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_core import Batch, MixUp, Network, Regularizer, Selection, Task, cross_entropy, restrict
from wsl_crosel.options import CoMixOptions


class CoMix(Regularizer):
    options: CoMixOptions
    views = ("weak", "strong")

    def __init__(self, task: Task, options: CoMixOptions) -> None:
        super().__init__(task, options)
        self.batch_share = options.batch_share
        self.weight = nn.Buffer(torch.zeros(()))  # λ_d
        self.mixup = MixUp(options.alpha)

    @override
    def rows(self, selection: Selection) -> Tensor:
        return (
            ~selection.selected if self.options.scope == "unselected" else super().rows(selection)
        )

    @override
    def begin_epoch(self, epoch: int, selection: Selection) -> None:
        multiplier = 1 - selection.ratio if self.options.dynamic else 1
        self.weight.fill_(multiplier * self.options.weight)
        self.mixup.refill()

    @override
    def loss(self, net: Network, batch: Batch) -> Tensor:
        """Return the weighted consistency loss, λ_d L_cr."""
        inputs = torch.cat(batch.views)  # (2B, ...): weak, then strong.
        targets = self._compute_pseudo_labels(net, inputs, batch.candidates)
        if self.options.mixup:
            inputs, targets = self.mixup.mix(self.mixup.draw(len(inputs)), inputs, targets)
        return self.weight * cross_entropy(net(inputs), targets)

    @torch.no_grad()
    def _compute_pseudo_labels(
        self, net: Network, inputs: Tensor, candidate_mask: Tensor
    ) -> Tensor:
        """Return (2B, K) targets: the other view's prediction, sharpened over the candidates."""
        logits = net(inputs).roll(len(candidate_mask), 0)  # Rolling by B swaps the halves.
        return restrict(logits / self.options.temperature, candidate_mask.repeat(2, 1))
