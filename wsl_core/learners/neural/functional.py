"""Operations on logits and candidate masks that stay finite on extreme logits."""

from torch import Tensor


def normalize(weights: Tensor) -> Tensor:
    """Scale each row to sum to 1.

    Args:
        weights: (B, K) non-negative weights, or a bool mask.

    Returns:
        (B, K) probabilities. A mask gives the uniform distribution over its True entries.
    """
    return weights / weights.sum(-1, keepdim=True)


def restrict(logits: Tensor, mask: Tensor) -> Tensor:
    """Compute the softmax over the classes in `mask`.

    Args:
        logits: (B, K) logits.
        mask: (B, K) bool, with at least one True in each row.

    Returns:
        (B, K) probabilities, which are zero outside `mask`.
    """
    return logits.masked_fill(~mask, -float("inf")).softmax(-1)


def argmax_within(scores: Tensor, mask: Tensor) -> Tensor:
    """Find each row's highest-scoring class among those in `mask`.

    Args:
        scores: (B, K) scores.
        mask: (B, K) bool, with at least one True in each row.

    Returns:
        (B,) class indices.
    """
    return scores.masked_fill(~mask, -float("inf")).argmax(-1)


def compute_candidate_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Compute the negative log-probability of the candidate set, −log Σ_{j ∈ S} p_j.

    Args:
        logits: (B, K) logits.
        mask: (B, K) bool candidate mask, with at least one True in each row.

    Returns:
        The mean over the rows, as a 0-dim tensor.
    """
    return -logits.log_softmax(1).where(mask, -float("inf")).logsumexp(1).mean()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the cross-entropy with soft targets, −Σ targets · log softmax(logits).

    Args:
        logits: (B, K) logits.
        targets: (B, K) class weights.

    Returns:
        The mean over the rows, as a 0-dim tensor.
    """
    return -(targets * logits.log_softmax(-1)).sum(-1).mean()
