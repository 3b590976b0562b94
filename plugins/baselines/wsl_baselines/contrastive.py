"""Components of the contrastive methods: projection head, EMA update, queue and prototypes."""

from typing import Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsl_baselines.memory_limits import check_row_pair_memory
from wsl_core import Network, Task, pin_state_keys

BASE_TEMPERATURE = 0.07
"""ABLE and DIRK scale their losses by τ / this. ALIM and PiCO+ divide prototype scores by it."""


class ProjectionHead(nn.Module):
    """An MLP from a network's (B, d) features to (B, e) embeddings of unit norm."""

    def __init__(self, net: Network, embedding_size: int) -> None:
        super().__init__()
        width = net.head.in_features
        self.layers = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, embedding_size)
        )

    @override
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.layers(features))


@torch.no_grad()
def update_ema(ema_module: nn.Module, source_module: nn.Module, momentum: float) -> None:
    """Move the parameters of `ema_module` toward the source's, but not batch-norm statistics."""
    ema_parameters: list[Tensor] = [*ema_module.parameters()]
    if ema_parameters:
        torch._foreach_lerp_(ema_parameters, [*source_module.parameters()], 1 - momentum)


class EmbeddingQueue(nn.Module):
    """A ring buffer of Q recent embeddings. Unwritten entries hold noise and the label −1."""

    def __init__(self, length: int, embedding_size: int) -> None:
        super().__init__()
        self.embeddings = nn.Buffer(F.normalize(torch.randn(length, embedding_size), dim=0))
        self.labels = nn.Buffer(torch.full((length,), -1))
        self.position = nn.Buffer(torch.tensor(0))

    @classmethod
    def from_task(cls, task: Task, max_length: int, embedding_size: int) -> Self:
        """Create a queue with at most one entry per training row, and check its memory use."""
        length = min(max_length, task.num_rows)
        check_row_pair_memory(task, 2 * task.batch_size + length)  # The `ContrastivePool`'s size.
        return cls(length, embedding_size)

    def push(self, embeddings: Tensor, labels: Tensor, *extra_pairs: tuple[Tensor, Tensor]) -> None:
        """Overwrite the oldest entries with (B, e) `embeddings` and (B,) `labels`.

        Each of `extra_pairs` is a (Q, ...) buffer and (B, ...) values to write at the same indices.
        """
        length = len(self.labels)
        indices = (self.position + torch.arange(len(labels), device=labels.device)) % length
        for buffer, values in ((self.embeddings, embeddings), (self.labels, labels), *extra_pairs):
            buffer[indices[-length:]] = values[-length:]
        self.position.add_(len(labels)).remainder_(length)


class ContrastivePool:
    """One step's similarities between B queries and the 2B + Q embeddings [queries; keys; queue].

    While `uses_labels` is false, a query's only positive is its own key, and its negatives are the
    queue's entries.
    """

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        queue: EmbeddingQueue,
        temperature: float,
        uses_labels: Tensor,
    ) -> None:
        batch_size, pool = len(queries), torch.cat([queries, keys, queue.embeddings])
        columns = torch.arange(len(pool), device=pool.device)
        rows = columns[:batch_size, None]
        self.queue, self.uses_labels = queue, uses_labels
        self.is_own_key = columns == rows + batch_size  # (B, 2B + Q), as are the next two.
        self.is_in_denominator = torch.where(
            uses_labels, columns != rows, self.is_own_key | (columns >= 2 * batch_size)
        )
        self.similarity = queries / temperature @ pool.T
        masked_similarity = self.similarity.masked_fill(~self.is_in_denominator, -torch.inf)
        self.log_denominator = masked_similarity.logsumexp(1)

    def get_same_label_mask(self, labels: Tensor) -> Tensor:
        """Return the (B, 2B + Q) mask of the pool's entries that have each query's label."""
        return concatenate_for_pool(labels, self.queue.labels) == labels[:, None]

    def compute_losses(self, positives: Tensor) -> Tensor:
        """Return each query's InfoNCE loss, (B,).

        `positives` is a (B, 2B + Q) mask or weight matrix that includes each query's own key.
        """
        positives = torch.where(
            self.uses_labels, positives * self.is_in_denominator, self.is_own_key
        )
        return self.log_denominator - (self.similarity * positives).sum(1) / positives.sum(1)


def concatenate_for_pool(batch_values: Tensor, queue_values: Tensor) -> Tensor:
    """Return one value per pool entry, (2B + Q, ...). A row's query and key get the same value."""
    return torch.cat([batch_values, batch_values, queue_values])


def compute_scheduled_momentum(start: float, end: float, epoch: int, epoch_count: int) -> float:
    """Return PiCO's momentum for `epoch`: 0.99 in epoch 0, then linear from `start` to `end`."""
    return start + (end - start) * (epoch - 1) / epoch_count if epoch else 0.99


class Prototypes(nn.Module):
    """Each class's moving-average embedding: a unit vector, or zero until the class occurs."""

    def __init__(self, class_count: int, embedding_size: int) -> None:
        super().__init__()
        self.centroids = nn.Buffer(torch.zeros(class_count, embedding_size))  # μ
        pin_state_keys(self, centroids="centres")

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Return the (B, K) cosine similarity of unit `embeddings` to each prototype."""
        return embeddings @ self.centroids.T

    def update_centroids(
        self, embeddings: Tensor, labels: Tensor, momentum: float | Tensor
    ) -> None:
        """Apply μ ← γ μ + (1 − γ) q for each row in order, in closed form. Label −1 skips a row."""
        class_indices = torch.arange(len(self.centroids), device=labels.device)
        membership = (labels == class_indices[:, None]).to(embeddings.dtype)  # (K, B)
        counts = membership.sum(1, keepdim=True)
        later_counts = counts - membership.cumsum(1)
        increment = (membership * momentum**later_counts * (1 - momentum)) @ embeddings
        self.centroids.copy_(F.normalize(momentum**counts * self.centroids + increment))
