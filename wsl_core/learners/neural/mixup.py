"""MixUp augmentation that a CUDA graph can capture."""

import torch
from torch import Tensor, nn


class MixUp(nn.Module):
    """Replaces each row by λ · row + (1 − λ) · partner, with one λ ~ Beta(α, α) per batch.

    Call `refill()` in `begin_epoch`, and `mix(draw(rows), inputs, targets)` in a step.

    Args:
        alpha: The concentration α of the Beta distribution.
        folded: Whether to use max(λ, 1 − λ), so that the original row has the larger weight.
    """

    def __init__(self, alpha: float, folded: bool = True) -> None:
        super().__init__()
        self.alpha, self.folded = alpha, folded
        # Beta sampling cannot be captured, so a step indexes a pool of presampled values.
        self.pool = nn.Buffer(torch.ones(4096), persistent=False)

    def refill(self) -> None:
        """Resample the pool of λ values."""
        alpha = torch.full(self.pool.shape, float(self.alpha))
        self.pool.copy_(torch.distributions.Beta(alpha, alpha).sample())

    def draw(self, rows: int, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Sample the mixing coefficient and a partner for each row.

        Args:
            rows: The batch size B.
            among: A (B,) bool mask of rows that are paired only with each other.

        Returns:
            λ with shape (1,), and the (B,) partner indices.
        """
        pool_index = torch.randint(len(self.pool), (1,), device=self.pool.device)
        sort_keys = torch.rand(rows, device=self.pool.device)
        if among is None:
            return self.pool[pool_index], sort_keys.argsort()
        # Both permutations put the rows of `among` last: one shuffled, one in stable order.
        shuffled, ordered = (sort_keys + 2 * among).argsort(), among.int().argsort(stable=True)
        return self.pool[pool_index], shuffled.scatter(0, ordered, shuffled)

    def mix(self, drawn: tuple[Tensor, Tensor], *tensors: Tensor) -> list[Tensor]:
        """Mix each tensor along its first dimension.

        Args:
            drawn: The result of `draw`.
            *tensors: (B, ...) tensors, all mixed with the same λ and partners.

        Returns:
            The mixed tensors, in order.
        """
        coefficient, partner_indices = drawn
        coefficient = torch.maximum(coefficient, 1 - coefficient) if self.folded else coefficient
        return [tensor[partner_indices].lerp(tensor, coefficient) for tensor in tensors]
