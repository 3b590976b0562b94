"""NN and GA: an unbiased risk for each class, and two corrections for negative risks."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.losses import LogitLoss
from wsl_baselines.memory_limits import check_class_pair_memory
from wsl_core import Task


class NN(LogitLoss):
    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        check_class_pair_memory(task)
        counts = (~task.candidates).sum(0)
        self.prior = nn.Buffer(counts / counts.sum().clamp_min(1))  # π: (K,)

    def compute_class_risks(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        """Return R, the (K,) unbiased estimate of each class's risk."""
        excluded = (~candidate_mask).to(logits.dtype)
        # A: (K, K), the mean of −log p_j over the rows that exclude class k.
        means = (excluded / excluded.sum(0).clamp_min(1)).T @ -logits.log_softmax(1)
        return self.prior @ means - (len(means) - 1) * self.prior * means.diagonal()

    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        return self.compute_class_risks(logits, candidate_mask).relu().sum()


class GA(NN):
    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        risks = self.compute_class_risks(logits, candidate_mask)
        ascent_loss = (-risks * (~candidate_mask).sum(0)).relu().sum()
        return torch.where(ascent_loss > 0, ascent_loss, risks.sum())
