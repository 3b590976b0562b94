"""PaPi: aligns the prototype scores of mixed inputs with the targets, without negative pairs."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.contrastive import ProjectionHead, Prototypes, compute_scheduled_momentum
from wsl_baselines.losses import compute_kl_divergence
from wsl_baselines.proden import Proden
from wsl_baselines.specs.partial_labels import PapiOptions
from wsl_core import (
    Batch,
    MixUp,
    Output,
    Task,
    argmax_within,
    cross_entropy,
    pin_state_keys,
    restrict,
)


class PaPi(Proden):
    options: PapiOptions
    views = ("weak", "strong")

    def __init__(self, task: Task, options: PapiOptions) -> None:
        super().__init__(task, options)
        self.projection = ProjectionHead(self.net, options.embedding)
        self.prototypes = Prototypes(task.num_classes, options.embedding)
        self.mixup = MixUp(options.alpha, folded=False)
        self.target_momentum = nn.Buffer(torch.ones(()))  # φ
        self.prototype_momentum = nn.Buffer(torch.ones(()))  # γ
        self.alignment_weight = nn.Buffer(torch.zeros(()))
        pin_state_keys(
            self, target_momentum="phi", prototype_momentum="gamma", alignment_weight="alignment"
        )

    @override
    def begin_epoch(self, epoch: int) -> None:
        options, epoch_count = self.options, self.task.epochs
        self.target_momentum.fill_(
            compute_scheduled_momentum(options.phi_start, options.phi_end, epoch, epoch_count)
        )
        self.prototype_momentum.fill_(
            compute_scheduled_momentum(options.gamma_start, options.gamma_end, epoch, epoch_count)
        )
        self.alignment_weight.fill_(options.weight * min(epoch / options.ramp, 1))
        self.mixup.refill()

    @override
    def loss(self, batch: Batch) -> Output:
        weak_features = self.net.features(batch.x)
        logits = self.net.head(weak_features)
        with torch.no_grad():
            features = torch.cat([weak_features, self.net.features(batch.views[1])])  # (2B, d)
            labels = argmax_within(self.net.head(features), batch.candidates.repeat(2, 1))
            state = {"labels": labels, "embeddings": self.projection(features)}
            posterior = restrict(logits, batch.candidates)
            weights = posterior.lerp(self.weights[batch.index], self.target_momentum)
        loss = cross_entropy(logits, weights)
        loss = loss + self.alignment_weight * self._compute_alignment_loss(batch, weights)
        return {"loss": loss, "logits": logits, "weights": weights, **state}

    def _compute_alignment_loss(self, batch: Batch, weights: Tensor) -> Tensor:
        """Sum, over the mixed views, the KL divergence of the prototype scores from `weights`."""
        coefficient, permutation = sample = self.mixup.draw(len(weights))
        losses = []
        for view in self.mixup.mix(sample, *batch.views):
            embeddings = self.projection(self.net.features(view))
            scores = self.prototypes.compute_similarity(embeddings) / self.options.temperature
            own_loss = compute_kl_divergence(scores, weights)
            permuted_loss = compute_kl_divergence(scores, weights[permutation])
            losses.append(coefficient * own_loss + (1 - coefficient) * permuted_loss)
        return torch.stack(losses).sum()

    @override
    def update(self, batch: Batch, out: Output) -> None:
        self.weights[batch.index] = out["weights"]
        self.prototypes.update_centroids(out["embeddings"], out["labels"], self.prototype_momentum)

    @override
    def late_parts(self) -> dict[str, int]:
        return {"The alignment loss": 1} if self.options.weight else {}
