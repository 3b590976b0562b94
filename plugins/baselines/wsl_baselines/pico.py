"""PiCO: contrastive embeddings, whose class prototypes disambiguate the candidate sets."""

from copy import deepcopy
from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.contrastive import (
    ContrastivePool,
    EmbeddingQueue,
    ProjectionHead,
    Prototypes,
    compute_scheduled_momentum,
    update_ema,
)
from wsl_baselines.losses import get_top_candidate_mask
from wsl_baselines.specs.partial_labels import PicoOptions
from wsl_core import (
    Algorithm,
    Batch,
    Output,
    Task,
    argmax_within,
    cross_entropy,
    normalize,
    pin_state_keys,
)


class PiCO(Algorithm):
    options: PicoOptions
    views = ("weak", "strong")  # The query view and the key view.

    def __init__(self, task: Task, options: PicoOptions) -> None:
        super().__init__(task, options)
        self.projection = ProjectionHead(self.net, options.embedding)
        self.key_net = deepcopy(self.net).requires_grad_(False)
        self.key_projection = deepcopy(self.projection).requires_grad_(False)
        self.queue = EmbeddingQueue.from_task(task, options.queue, options.embedding)
        self.prototypes = Prototypes(task.num_classes, options.embedding)
        self.weights = nn.Buffer(normalize(task.candidates))  # (N, K)
        self.target_momentum = nn.Buffer(torch.ones(()))  # φ
        self.is_warmup_complete = nn.Buffer(torch.tensor(False))
        pin_state_keys(self, target_momentum="phi", is_warmup_complete="warm")

    @override
    def begin_epoch(self, epoch: int) -> None:
        start, end = self.options.phi_start, self.options.phi_end
        self.target_momentum.fill_(compute_scheduled_momentum(start, end, epoch, self.task.epochs))
        self.is_warmup_complete.fill_(epoch >= self.task.warmup)

    def encode_views(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Update the key network, and return the (B, K) logits and the (B, e) queries and keys."""
        features = self.net.features(batch.x)
        update_ema(self.key_net, self.net, self.options.key_momentum)
        update_ema(self.key_projection, self.projection, self.options.key_momentum)
        keys = self.key_projection(self.key_net.features(batch.views[1]))
        return self.net.head(features), self.projection(features), keys

    def compute_weights(self, batch: Batch, pseudo_labels: Tensor) -> Tensor:
        """Return the batch's (B, K) weights, moved toward `pseudo_labels` after the warm-up."""
        weights, momentum = self.weights[batch.index], self.target_momentum
        updated_weights = momentum * weights + (1 - momentum) * pseudo_labels
        return torch.where(self.is_warmup_complete, updated_weights, weights)

    @override
    def loss(self, batch: Batch) -> Output:
        logits, queries, keys = self.encode_views(batch)
        labels = argmax_within(logits, batch.candidates)
        scores = self.prototypes.compute_similarity(queries)
        weights = self.compute_weights(batch, get_top_candidate_mask(scores, batch.candidates))
        pool = ContrastivePool(
            queries, keys, self.queue, self.options.temperature, self.is_warmup_complete
        )
        contrastive_loss = pool.compute_losses(pool.get_same_label_mask(labels)).mean()
        loss = cross_entropy(logits, weights) + self.options.weight * contrastive_loss
        state = {"weights": weights, "labels": labels, "queries": queries, "keys": keys}
        return {"loss": loss, "logits": logits, **state}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        self.weights[batch.index] = out["weights"]
        momentum = self.options.prototype_momentum
        self.prototypes.update_centroids(out["queries"], out["labels"], momentum)
        self.queue.push(out["keys"], out["labels"])

    @override
    def late_parts(self) -> dict[str, int]:
        return {"The prototypes' update of the targets": self.task.warmup}
