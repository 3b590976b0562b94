"""The interfaces of a learner and of the predictor that it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.supervision import Supervision

MISS_LOG_ODDS = -3.0
"""The default evidence against a non-candidate class, relative to a candidate."""


class Predictor:
    """A trained model. It is saved as arrays and JSON, so loading one never unpickles code."""

    def predict_logits(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Return (N, K) logits or log-probabilities for N encoded rows."""
        raise NotImplementedError(f"{type(self).__name__} must implement predict_logits.")

    def get_state(self) -> tuple[Mapping[str, NDArray[Any]], Any]:
        """Return the named arrays and the JSON-serializable metadata that `from_state` needs."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_state.")

    @classmethod
    def from_state(cls, arrays: Mapping[str, NDArray[Any]], metadata: Any) -> Self:
        """Rebuild a predictor from the `arrays` and `metadata` that `get_state` returned."""
        raise NotImplementedError(f"{cls.__name__} must implement from_state.")


class Learner:
    """A training procedure, which `--algo` selects by the name of its `LearnerSpec`.

    Attributes:
        options: An instance of the spec's options dataclass.
        seed: The seed for all of the learner's randomness, from 0 to 2³² − 1.
        device: The run's torch device, such as "cpu" or "cuda".
        notes: Sentences for the user, which `fit` may set. They are stored in the result.
        posterior: Optional (N, K) probabilities of each training row's true class, given its input
            and its weak labels, which `fit` may set. The default is `compute_posterior`'s.
    """

    notes: Sequence[str] = ()
    posterior: NDArray[Any] | None = None

    def __init__(self, options: Any, seed: int, device: str) -> None:
        self.options, self.seed, self.device = options, seed, device

    def prepare(self, inputs: NDArray[Any], supervision: Supervision) -> None:
        """Validate the arguments of `fit`, before any run directory is created.

        Raises:
            InputError: The learner cannot train on this data.
        """

    def fit(self, inputs: NDArray[Any], supervision: Supervision) -> Predictor:
        """Train a model.

        Args:
            inputs: The training rows, as (N, d) float32 features with no missing values, or as
                (N, H, W, C) uint8 images.
            supervision: The weak labels of those rows.

        Returns:
            An instance of the spec's `predictor` class.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fit.")

    def compute_posterior(self, logits: NDArray[Any], supervision: Supervision) -> NDArray[Any]:
        """Combine the fitted predictor's logits with the weak labels of the same rows.

        Args:
            logits: (B, K) logits.
            supervision: The weak labels of those B rows.

        Returns:
            (B, K) probabilities of the true class, which may be outside the candidate set.
        """
        scores = logits + np.where(supervision.candidate_mask, 0, MISS_LOG_ODDS)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        posterior: NDArray[Any] = weights / weights.sum(1, keepdims=True)
        return posterior
