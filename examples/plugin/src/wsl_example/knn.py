"""A learner that trains no network, and the predictor that it returns."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.neighbors import KDTree

from wsl_core import Learner, Predictor, Supervision


class NeighborsLearner(Learner):
    def fit(self, inputs: NDArray[Any], supervision: Supervision) -> Predictor:
        mask = supervision.candidate_mask
        votes = mask / mask.sum(1, keepdims=True)  # Each row divides one vote among its candidates.
        points = inputs.reshape(len(inputs), -1)
        return NeighborsPredictor(points, votes, min(self.options.count, len(points)))


@dataclass
class NeighborsPredictor(Predictor):
    points: NDArray[Any]  # (N, d)
    votes: NDArray[Any]  # (N, K)
    neighbor_count: int

    def predict_logits(self, inputs: NDArray[Any]) -> NDArray[Any]:
        _, indices = KDTree(self.points).query(inputs.reshape(len(inputs), -1), self.neighbor_count)
        return np.log(self.votes[indices].mean(1) + 1e-6)

    def get_state(self) -> tuple[dict[str, NDArray[Any]], Any]:
        return {"points": self.points, "votes": self.votes}, {"neighbor_count": self.neighbor_count}

    @classmethod
    def from_state(cls, arrays: Any, metadata: Any) -> Self:
        return cls(**arrays, **metadata)
