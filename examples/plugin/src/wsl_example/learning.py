"""An algorithm with per-row state, a selector and a regularizer."""

import torch
from torch import Tensor, nn

from wsl_core import (
    Algorithm,
    Batch,
    Network,
    Output,
    Regularizer,
    Selection,
    Selector,
    Task,
    cross_entropy,
    normalize,
    restrict,
)
from wsl_example import AveragedOptions, MarginOptions


class Averaged(Algorithm):
    def __init__(self, task: Task, options: AveragedOptions) -> None:
        super().__init__(task, options)
        self.targets = nn.Buffer(normalize(task.candidates))  # (N, K)

    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        return {"loss": cross_entropy(logits, self.targets[batch.index]), "logits": logits}

    def update(self, batch: Batch, out: Output) -> None:
        posterior = restrict(out["logits"], batch.candidates)
        self.targets[batch.index] = posterior.lerp(self.targets[batch.index], self.options.momentum)


class Margin(Selector):
    peers = 1

    def __init__(self, task: Task, options: MarginOptions) -> None:
        super().__init__(task, options)
        self.predictions = nn.Buffer(torch.zeros(task.candidates.shape))  # (N, K), newest epoch

    def observe(self, predictions: Tensor) -> None:
        self.predictions.copy_(predictions[0] * self.task.candidates)

    def select(self) -> list[Selection]:
        highest, second_highest = self.predictions.topk(2).values.unbind(1)
        is_selected = highest - second_highest > self.options.gap
        top_mask = self.predictions == highest[:, None]
        candidate_mask = torch.where(is_selected[:, None], top_mask, self.task.candidates)
        row_mask = torch.ones_like(is_selected)  # Train on unselected rows too.
        return [Selection(row_mask, candidate_mask, is_selected, is_selected.float().mean().item())]


class Agreement(Regularizer):
    def loss(self, net: Network, batch: Batch) -> Tensor:
        weak, strong = (net(view).softmax(1) for view in batch.views)
        return (weak - strong).square().sum(1).mean()
