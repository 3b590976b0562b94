"""Adapts the crossfit model to the `Learner` and `Predictor` interfaces."""

import math
from collections.abc import Mapping
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray
from torch import nn

from wsl_core import InputError, Learner, Predictor, Supervision
from wsl_crossfit.fitting import fit_crossfit
from wsl_crossfit.limits import MAX_IMAGE_VALUE_COUNT, find_size_error
from wsl_crossfit.model import CrossfitModel


class CrossfitPredictor(Predictor, nn.Module):
    """A torch module, so that `Model.to(device)` also sets the device of the predictions."""

    def __init__(self, model: CrossfitModel) -> None:
        nn.Module.__init__(self)
        self.model = model
        self.register_buffer("device_marker", model.link.prior.new_empty(0), persistent=False)

    @override
    def predict_logits(self, inputs: NDArray[Any]) -> NDArray[Any]:
        if (device := self.get_buffer("device_marker").device) != self.model.link.prior.device:
            self.model = CrossfitModel.from_state(*self.model.export_state(), device)
        return self.model.predict_log_probabilities(_flatten_rows(inputs))

    @override
    def get_state(self) -> tuple[Mapping[str, NDArray[Any]], Any]:
        return self.model.export_state()

    @classmethod
    @override
    def from_state(cls, arrays: Mapping[str, NDArray[Any]], metadata: Any) -> Self:
        return cls(CrossfitModel.from_state(arrays, metadata))


class CrossfitLearner(Learner):
    @override
    def prepare(self, inputs: NDArray[Any], supervision: Supervision) -> None:
        if error := find_size_error(*supervision.candidate_mask.shape):
            raise InputError(f"{error}. Use a neural algorithm, such as --algo crosel.")
        if inputs.ndim == 4 and (size := math.prod(inputs.shape[1:])) > MAX_IMAGE_VALUE_COUNT:
            raise InputError(
                f"Images of shape {inputs.shape[1:]} have {size:,} pixel values; crossfit's limit "
                f"is {MAX_IMAGE_VALUE_COUNT:,}. Add --freeze to train on pretrained features, or "
                "use --algo crosel."
            )

    @override
    def fit(self, inputs: NDArray[Any], supervision: Supervision) -> CrossfitPredictor:
        result = fit_crossfit(
            _flatten_rows(inputs),
            supervision.candidate_mask,
            verified_labels=supervision.verified_labels,
            sample_weight=supervision.sample_weight,
            groups=supervision.groups,
            seed=self.seed,
            device=self.device,
        )
        self.notes, self.posterior = result.notes, result.posterior
        self._posterior_model = result.posterior_model
        return CrossfitPredictor(result.model)

    @override
    def compute_posterior(self, logits: NDArray[Any], supervision: Supervision) -> NDArray[Any]:
        return self._posterior_model.predict_posterior(
            logits, supervision.candidate_mask, supervision.verified_labels
        )


def _flatten_rows(inputs: NDArray[Any]) -> NDArray[np.float32]:
    """Return (N, d) float32 features, with one feature for each pixel value of an image."""
    return inputs.reshape(len(inputs), -1).astype(np.float32, copy=False)
