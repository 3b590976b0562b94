"""Losses for single complementary labels: means over all pairs of a row and a non-candidate."""

import math
from typing import override

import torch
from torch import Tensor

from wsl_baselines.losses import LogitLoss, compute_masked_mean, to_one_hot
from wsl_baselines.memory_limits import check_class_pair_memory
from wsl_core import Task


class ComplementaryLoss(LogitLoss):
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        """Return the (B, K) loss of each row with each class as its complementary label."""
        raise NotImplementedError

    @override
    def compute_risk(self, logits: Tensor, candidate_mask: Tensor) -> Tensor:
        return compute_masked_mean(self.compute_class_losses(logits), ~candidate_mask)


class PC(ComplementaryLoss):
    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        check_class_pair_memory(task, per_row=True)

    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        class_count = logits.shape[1]
        comparisons = (logits[:, :, None] - logits[:, None, :]).sigmoid().sum(2)
        return (class_count - 1) * (comparisons - class_count / 2 + 1)


class Forward(ComplementaryLoss):
    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        class_count = logits.shape[1]
        # Only the top class's 1 − p can round to zero, so it is summed from the other classes.
        is_top = to_one_hot(logits.argmax(1), class_count)
        log_others = logits.log_softmax(1).masked_fill(is_top, -torch.inf)
        log_complement = torch.where(
            is_top, log_others.logsumexp(1, keepdim=True), (-log_others.exp()).log1p()
        )
        return math.log(class_count - 1) - log_complement


class SclNl(ComplementaryLoss):
    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        return -(1 - logits.softmax(1) + 1e-6).log()


class SclExp(ComplementaryLoss):
    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        return logits.softmax(1).exp()


class LW(ComplementaryLoss):
    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        complement = 1 - logits.softmax(1)
        return -(1 + complement / (logits.shape[1] - 1)) * complement.log_softmax(1)


class OpW(ComplementaryLoss):
    @override
    def compute_class_losses(self, logits: Tensor) -> Tensor:
        softmin = (-logits).softmax(1) + 1e-18
        weights = logits.softmax(1) * softmin.reciprocal().softmax(1) + 1e-6
        return -weights * softmin.log()
