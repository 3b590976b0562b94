"""P(y | x, e) for rows outside the fit."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from wsl_crossfit.dependence import temper_candidates
from wsl_crossfit.evidence import Evidence, restrict_to_verified


@dataclass(frozen=True)
class PosteriorModel:
    """The fitted evidence model, and the temperatures of `compute_temperatures`."""

    evidence: Evidence
    prediction_temperature: float
    candidate_temperature: float

    def predict_posterior(
        self,
        logits: NDArray[np.floating],
        candidate_mask: NDArray[np.bool_],
        verified_labels: NDArray[np.int64] | None = None,
    ) -> NDArray[np.float32]:
        """Return (M, K) probabilities, given the fitted classifier's (M, K) `logits`."""
        device = self.evidence.candidate_mask.device
        mask = torch.tensor(candidate_mask, device=device)
        scores = torch.tensor(logits, dtype=torch.float32, device=device)
        # The candidate temperature applies to logits without the prediction temperature.
        scores *= torch.where(mask.all(1, keepdim=True), 1.0, self.prediction_temperature)
        scores += self.evidence.replace_candidates(mask).log_likelihood
        if verified_labels is not None:
            scores = restrict_to_verified(scores, torch.tensor(verified_labels, device=device))
        return temper_candidates(scores.softmax(1), mask, self.candidate_temperature).cpu().numpy()
