"""Leveraged weighted losses: weighted binary losses on the candidates and the non-candidates."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.specs.partial_labels import LwsOptions
from wsl_core import Algorithm, Batch, Output, Task

EPSILON = 1e-8


class LWS(Algorithm):
    options: LwsOptions

    def __init__(self, task: Task, options: LwsOptions) -> None:
        super().__init__(task, options)
        self.weights = nn.Buffer(torch.full(task.candidates.shape, 1 / task.num_classes))

    def compute_class_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's (B, K) loss as a candidate, and as a non-candidate."""
        return torch.sigmoid(-logits), torch.sigmoid(logits)

    @override
    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        positive_losses, negative_losses = self.compute_class_losses(logits)
        losses = torch.where(batch.candidates, positive_losses, self.options.beta * negative_losses)
        return {"loss": (self.weights[batch.index] * losses).sum(1).mean(), "logits": logits}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        # A second forward pass, with the updated parameters.
        probabilities = self.net(batch.x).softmax(1)
        candidate_mass = (probabilities * batch.candidates).sum(1, keepdim=True)
        non_candidate_mass = (probabilities * ~batch.candidates).sum(1, keepdim=True)
        totals = torch.where(batch.candidates, candidate_mass, non_candidate_mass)
        self.weights[batch.index] = probabilities / (totals + self.task.num_classes * EPSILON)


class LWC(LWS):
    @override
    def compute_class_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(1)
        return -(probabilities + EPSILON).log(), -(1 - probabilities + EPSILON).log()
