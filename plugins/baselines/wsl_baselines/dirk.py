"""DIRK: distillation from an EMA teacher whose output is rectified to rank candidates first."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsl_baselines.contrastive import (
    BASE_TEMPERATURE,
    ContrastivePool,
    EmbeddingQueue,
    ProjectionHead,
    concatenate_for_pool,
    update_ema,
)
from wsl_baselines.specs.instance_dependent import DirkOptions
from wsl_core import Algorithm, Batch, Output, Task, cross_entropy, pin_state_keys, restrict


class DIRK(Algorithm):
    options: DirkOptions
    views = ("weak", "strong")  # The weak view gives the targets and keys; the strong, the queries.

    def __init__(self, task: Task, options: DirkOptions) -> None:
        super().__init__(task, options)
        self.projection = ProjectionHead(self.net, options.embedding)
        self.teacher = task.network().requires_grad_(False)
        self.key_projection = ProjectionHead(self.teacher, options.embedding).requires_grad_(False)
        self.queue = EmbeddingQueue.from_task(task, options.queue, options.embedding)
        self.queue_targets = nn.Buffer(torch.zeros(len(self.queue.labels), task.num_classes))
        self.queue_candidates = nn.Buffer(torch.zeros_like(self.queue_targets, dtype=torch.bool))
        self.is_warmup_complete = nn.Buffer(torch.tensor(False))
        pin_state_keys(self, queue_candidates="queue_sets", is_warmup_complete="warm")

    @override
    def begin_epoch(self, epoch: int) -> None:
        self.is_warmup_complete.fill_(epoch >= self.task.warmup)

    @override
    def loss(self, batch: Batch) -> Output:
        teacher_features = self.teacher.features(batch.x)
        targets = rectify_predictions(self.teacher.head(teacher_features), batch.candidates)
        logits, keys = self.net(batch.x), self.key_projection(teacher_features)
        loss = cross_entropy(logits, targets)
        if self.options.weight:
            loss = loss + self.options.weight * self._compute_contrastive_loss(batch, keys, targets)
        return {"loss": loss, "logits": logits, "targets": targets, "keys": keys}

    def _compute_contrastive_loss(self, batch: Batch, keys: Tensor, targets: Tensor) -> Tensor:
        """Return the InfoNCE loss, with each positive weighted by the similarity of its target.

        A positive has the query's predicted label and at least one of its candidates.
        """
        options, dtype = self.options, targets.dtype
        queries = self.projection(self.net.features(batch.views[1]))
        pool = ContrastivePool(
            queries, keys, self.queue, options.temperature, self.is_warmup_complete
        )
        pool_candidates = concatenate_for_pool(batch.candidates, self.queue_candidates)
        overlap_counts = batch.candidates.to(dtype) @ pool_candidates.to(dtype).T
        positives = pool.get_same_label_mask(targets.argmax(1)) & (overlap_counts > 0)
        pool_targets = concatenate_for_pool(targets, self.queue_targets)
        cosine = F.normalize(targets) @ F.normalize(pool_targets).T
        loss = pool.compute_losses(restrict(cosine / options.target_temperature, positives)).mean()
        scaled_loss = options.temperature / BASE_TEMPERATURE * loss
        return torch.where(self.is_warmup_complete, scaled_loss, loss)

    @override
    def update(self, batch: Batch, out: Output) -> None:
        update_ema(self.teacher, self.net, self.options.momentum)
        update_ema(self.key_projection, self.projection, self.options.momentum)
        self.queue.push(
            out["keys"],
            out["targets"].argmax(1),
            (self.queue_targets, out["targets"]),
            (self.queue_candidates, batch.candidates),
        )

    @override
    def late_parts(self) -> dict[str, int]:
        return {"The contrastive loss on labels": self.task.warmup} if self.options.weight else {}


def rectify_predictions(logits: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the (B, K) softmax, with mass moved to the candidates until they all rank first."""
    is_full = candidate_mask.all(1, keepdim=True)  # There `outside` equals `inside`.
    inside, outside = restrict(logits, candidate_mask), restrict(logits, ~candidate_mask | is_full)
    max_outside = outside.amax(1, keepdim=True)
    min_inside = logits.softmax(1).masked_fill(~candidate_mask, 1).amin(1, keepdim=True)
    return outside.lerp(inside, max_outside / (max_outside + min_inside))
