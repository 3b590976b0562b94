"""ABLE: contrastive learning whose positives are the rows predicted as a row's candidates."""

from typing import override

import torch
from torch import Tensor

from wsl_baselines.contrastive import BASE_TEMPERATURE, ProjectionHead
from wsl_baselines.memory_limits import check_row_pair_memory
from wsl_baselines.proden import Proden
from wsl_baselines.specs.instance_dependent import AbleOptions
from wsl_core import Batch, Output, Task, argmax_within, cross_entropy


class ABLE(Proden):
    options: AbleOptions
    views = ("weak", "strong")

    def __init__(self, task: Task, options: AbleOptions) -> None:
        super().__init__(task, options)
        check_row_pair_memory(task, 4 * task.batch_size)  # The similarities are (2B, 2B).
        self.projection = ProjectionHead(self.net, options.embedding)

    @override
    def loss(self, batch: Batch) -> Output:
        features = self.net.features(torch.cat(batch.views))  # (2B, d): weak, then strong.
        logits, weights = self.net.head(features[: len(batch.index)]), self.weights[batch.index]
        labels = argmax_within(logits, batch.candidates)
        affinity = (weights * batch.candidates)[:, labels] / (labels == labels[:, None]).sum(0)  # ω
        contrastive_loss = self._compute_contrastive_loss(
            self.projection(features), affinity.repeat(2, 2)
        )
        loss = cross_entropy(logits, weights) + self.options.weight * contrastive_loss
        return {"loss": loss, "logits": logits}

    def _compute_contrastive_loss(self, embeddings: Tensor, affinity: Tensor) -> Tensor:
        """Return the InfoNCE loss of (2B, e) `embeddings`, weighted by the (2B, 2B) `affinity`."""
        temperature = self.options.temperature
        indices = torch.arange(len(embeddings), device=embeddings.device)
        is_diagonal = indices == indices[:, None]
        similarity = embeddings / temperature @ embeddings.T
        log_denominator = similarity.masked_fill(is_diagonal, -torch.inf).logsumexp(1, keepdim=True)
        losses = (affinity * ~is_diagonal * (log_denominator - similarity)).sum(1)
        return temperature / BASE_TEMPERATURE * losses.mean()
