"""Per-column feature transforms, among which the held-out likelihood selects."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

KNOT_COUNT = 128
MAX_STANDARD_SCORE = 8.0


@dataclass(frozen=True)
class Scaler:
    """Maps (N, d) features to the space in which distances are measured."""

    knots: Tensor
    """(d, Q) sorted values at which each column's piecewise linear transform is defined."""
    knot_outputs: Tensor
    """(d, Q) outputs at the knots. The transform is constant outside their range."""

    def transform(self, features: Tensor) -> Tensor:
        columns = features.T.clamp(self.knots[:, :1], self.knots[:, -1:]).contiguous()
        upper = torch.searchsorted(self.knots, columns).clamp(1, self.knots.shape[1] - 1)
        left, right = self.knots.gather(1, upper - 1), self.knots.gather(1, upper)
        fractions = (columns - left) / (right - left).clamp_min(1e-30)
        outputs = self.knot_outputs
        return outputs.gather(1, upper - 1).lerp(outputs.gather(1, upper), fractions).T.contiguous()

    def multiply_columns(self, multipliers: Tensor) -> Self:
        """Return a scaler whose outputs are multiplied by (d,) `multipliers`."""
        return replace(self, knot_outputs=self.knot_outputs * multipliers[:, None])


def fit_scalers(features: Tensor) -> dict[str, Scaler]:
    """Fit each supported transform to (N, d) features, and return them by description."""
    row_count = len(features)
    columns = features.T.sort(1).values.contiguous()
    positions = torch.linspace(0, row_count - 1, KNOT_COUNT, device=features.device).round().long()
    knots = columns[:, positions].contiguous()
    ranks = torch.searchsorted(columns, knots) + torch.searchsorted(columns, knots, right=True)
    # Winsorizing keeps one outlier from flattening a column, unless it leaves a constant column.
    inner = columns.clamp(knots[:, 1:2], knots[:, -2:-1]).double()
    inner = torch.where(knots[:, 1:2] < knots[:, -2:-1], inner, columns.double())
    std, mean = torch.std_mean(inner, 1, correction=0, keepdim=True)
    margin = MAX_STANDARD_SCORE * std
    bounds = torch.cat([mean - margin, mean + margin], 1).clamp(-1e38, 1e38).float()
    scores = (bounds - mean) / std.clamp_min(1e-30) * (std > 0)
    relative_std = std / std.max().clamp_min(1e-30)
    return {
        "standardized": Scaler(bounds, scores.float()),
        "rank-transformed": Scaler(knots, (ranks / row_count - 1) * (std > 0)),
        "Pareto-scaled": Scaler(bounds, (scores * relative_std.sqrt()).float()),
        "unscaled": Scaler(bounds, (scores * relative_std).float()),
    }
