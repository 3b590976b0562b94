"""PiCO+: rows far from their prototype are marked unreliable and trained as unlabeled rows."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.contrastive import BASE_TEMPERATURE, ContrastivePool, concatenate_for_pool
from wsl_baselines.losses import (
    compute_masked_mean,
    compute_row_cross_entropies,
    get_top_candidate_mask,
)
from wsl_baselines.pico import PiCO
from wsl_baselines.specs.noisy import PicoPlusOptions
from wsl_core import Batch, MixUp, Output, Task, argmax_within, cross_entropy, pin_state_keys


class PiCOPlus(PiCO):
    options: PicoPlusOptions

    def __init__(self, task: Task, options: PicoPlusOptions) -> None:
        super().__init__(task, options)
        self.mixup = MixUp(options.alpha)
        self.distances = nn.Buffer(torch.zeros(task.num_rows))  # To the top candidate's prototype.
        self.is_reliable = nn.Buffer(torch.ones(task.num_rows, dtype=torch.bool))
        self.queue_is_reliable = nn.Buffer(torch.zeros_like(self.queue.labels, dtype=torch.bool))
        self.uses_neighbors = nn.Buffer(torch.tensor(False))
        pin_state_keys(
            self, is_reliable="reliable", queue_is_reliable="queue_reliable", uses_neighbors="knn"
        )

    @override
    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.mixup.refill()
        self.uses_neighbors.fill_(epoch >= self.options.knn_start)
        if epoch >= max(self.task.warmup, 1):  # There are no distances before epoch 0 has run.
            ranks = self.distances.argsort(stable=True).argsort()
            self.is_reliable.copy_(ranks < int(self.options.reliable * self.task.num_rows))

    @override
    def loss(self, batch: Batch) -> Output:
        options, is_reliable = self.options, self.is_reliable[batch.index]
        logits, queries, keys = self.encode_views(batch)
        labels = argmax_within(logits, batch.candidates | ~is_reliable[:, None])
        scores = self.prototypes.compute_similarity(queries.detach())
        weights = self.compute_weights(batch, get_top_candidate_mask(scores, batch.candidates))
        targets = torch.where(is_reliable[:, None], weights, (scores / BASE_TEMPERATURE).softmax(1))

        pool = ContrastivePool(
            queries, keys, self.queue, options.temperature, self.is_warmup_complete
        )
        positives = pool.get_same_label_mask(labels)
        contrastive_loss = pool.compute_losses(positives).mean()
        row_losses = compute_row_cross_entropies(logits, targets)
        mixed, mixed_targets = self.mixup.mix(self.mixup.draw(len(logits)), batch.x, targets)
        robust_loss = (
            self._compute_robust_contrastive_loss(pool, positives, is_reliable)
            + cross_entropy(self.net(mixed), mixed_targets)
            + options.reliable_weight * compute_masked_mean(row_losses, is_reliable)
            + options.unreliable_weight
            * (contrastive_loss + compute_masked_mean(row_losses, ~is_reliable))
        )
        warmup_loss = cross_entropy(logits, weights) + options.weight * contrastive_loss
        loss = torch.where(self.is_warmup_complete, robust_loss, warmup_loss)
        distances = -(scores * get_top_candidate_mask(logits, batch.candidates)).sum(1)
        state = {"weights": weights, "labels": labels, "queries": queries, "keys": keys}
        return {"loss": loss, "logits": logits, "distances": distances, **state}

    def _compute_robust_contrastive_loss(
        self, pool: ContrastivePool, positives: Tensor, is_reliable: Tensor
    ) -> Tensor:
        """Return the InfoNCE loss in which reliable rows keep only their reliable `positives`.

        From `knn_start`, an unreliable row's positives are its nearest neighbors.
        """
        options = self.options
        nearest = pool.similarity.topk(min(options.neighbours, positives.shape[1])).indices
        neighbors = torch.zeros_like(positives).scatter(1, nearest, True) & self.uses_neighbors
        reliable_positives = positives & concatenate_for_pool(is_reliable, self.queue_is_reliable)
        positives = torch.where(is_reliable[:, None], reliable_positives, neighbors)
        losses = pool.compute_losses(positives | pool.is_own_key)
        weighted_losses = torch.where(
            is_reliable, options.weight * losses, options.unreliable_weight * losses
        )
        return torch.where(self.uses_neighbors, weighted_losses, losses).mean()

    @override
    def update(self, batch: Batch, out: Output) -> None:
        is_reliable = self.is_reliable[batch.index]
        self.weights[batch.index], self.distances[batch.index] = out["weights"], out["distances"]
        labels = out["labels"].masked_fill(~is_reliable, -1)
        self.prototypes.update_centroids(out["queries"], labels, self.options.prototype_momentum)
        self.queue.push(out["keys"], out["labels"], (self.queue_is_reliable, is_reliable))

    @override
    def late_parts(self) -> dict[str, int]:
        return super().late_parts() | {
            "Filtering of unreliable candidate sets": max(self.task.warmup, 1),
            "The contrastive loss on neighbors": max(self.task.warmup, self.options.knn_start),
        }
