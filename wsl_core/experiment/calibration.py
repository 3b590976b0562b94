"""Calibrates a neural run's confidence without true labels.

A network memorizes its training rows, so its confidence on them does not measure its accuracy. The
`ReferenceModel` gives the probability that each of the network's predictions is correct.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.input_store import InputStore
from wsl_core.data.splits import RowIndices
from wsl_core.experiment.label_inference import infer_labels
from wsl_core.experiment.plan import RunPlan
from wsl_core.experiment.reference_model import ReferenceModel
from wsl_core.learners.neural.components import Selection
from wsl_core.learners.neural.predictor import NeuralPredictor
from wsl_core.seeding import derive_seed
from wsl_core.storage.inferred_labels import InferredLabels

MIN_STEP_COUNT = 50
"""A run with fewer optimizer steps is not calibrated: that would take longer than its training."""
LABEL_LOG_ODDS = 0.5
"""The evidence that the network's label adds to the reference posterior. It is small because
both models learn from the same weak labels. The value is empirical."""
MIN_VALIDATION_ROW_COUNT = 200
MAX_TEMPERATURE_ROW_COUNT = 2000
MAX_TEMPERATURE_VALUE_COUNT = 2**25
"""Bound on the input values of those rows, which limits the memory for large images."""
TEMPERATURES = np.geomspace(1 / 4, 16, 121)


class Calibrator:
    """Fits a `ReferenceModel` to the encoded inputs or, for larger images, the network's features.

    Args:
        plan: A neural run.
        predictor: The run's trained networks.
        inputs: The encoded training split. Its test rows are not read.
        groups: (N,) integers that are equal for the split's copies of one record.

    Raises:
        InputError: The reference learner is not installed, or rejects the data.
    """

    def __init__(
        self, plan: RunPlan, predictor: NeuralPredictor, inputs: NDArray[Any], groups: RowIndices
    ) -> None:
        self._problem, self._device = plan.problem, plan.device
        self._predictor, self._inputs = predictor, inputs
        self._seed = derive_seed(plan.config.seed, "calibration") % 2**32
        self._uses_network_features = (
            inputs.ndim == 4 and plan.problem.dataset.stats.inputs != "tiny images"
        )
        get_features = partial(self._extract_features, inputs)
        self._reference = ReferenceModel(
            plan.problem, get_features, groups, self._seed, str(plan.device)
        )

    def calibrate_labels(
        self, uncalibrated: InferredLabels, selections: Sequence[Selection] | None
    ) -> InferredLabels:
        """Return the network's labels with the calibrated posterior.

        A label stays the network's choice even if another candidate is more probable. Only plain
        labels, which leave no choice among candidates, are replaced by the most probable class.
        """
        problem, labels = self._problem, uncalibrated.labels
        indices, confidence = problem.non_test_indices, np.empty_like(uncalibrated.confidence)

        def iterate_posteriors() -> Iterator[tuple[RowIndices, NDArray[Any]]]:
            for rows in iterate_row_blocks(len(indices), len(problem.dataset.classes)):
                posterior = self._reference.compute_posterior(indices[rows])
                _add_label_evidence(posterior, labels[rows], problem.candidate_mask[indices[rows]])
                confidence[rows] = posterior[np.arange(len(posterior)), labels[rows]]
                yield indices[rows], posterior

        calibrated = infer_labels(problem, iterate_posteriors(), selections)
        if problem.has_plain_labels:
            return calibrated
        is_unchanged = calibrated.labels == labels
        selected = uncalibrated.selected if selections else calibrated.selected & is_unchanged
        return replace(calibrated, labels=labels, confidence=confidence, selected=selected)

    def fit_temperature(self) -> float:
        """Return the temperature that calibrates the predictions for rows not seen in training.

        With too few validation rows, such rows are synthesized from the non-test rows.
        """
        rng, indices = np.random.default_rng(self._seed), self._problem.validation_indices
        has_validation = len(indices) >= MIN_VALIDATION_ROW_COUNT
        if not has_validation:
            indices = self._reference.sample_indices
        size = min(MAX_TEMPERATURE_ROW_COUNT, MAX_TEMPERATURE_VALUE_COUNT // self._inputs[0].size)
        indices = np.sort(rng.permutation(indices)[:size])
        inputs, probabilities = self._inputs[indices], self._reference.compute_posterior(indices)
        if not has_validation:
            _recombine_within_classes(inputs, probabilities.argmax(1), rng)
            features = self._extract_features(inputs, np.arange(len(inputs)))
            probabilities = self._reference.predict_probabilities(features)
        logits = self._predictor.predict_logits(inputs)
        return find_temperature(logits, probabilities[np.arange(len(logits)), logits.argmax(1)])

    def _extract_features(self, inputs: NDArray[Any], indices: RowIndices) -> NDArray[Any]:
        """Return the reference model's (B, d) features of the encoded `inputs` at `indices`."""
        if self._uses_network_features:
            return self._predictor.extract_features(InputStore(inputs, self._device, indices))
        return np.asarray(inputs[indices], np.float32).reshape(len(indices), -1)


def find_temperature(logits: NDArray[Any], correct_probabilities: NDArray[Any]) -> float:
    """Return the one of `TEMPERATURES` with the lowest expected Brier score of the top class.

    Args:
        logits: (N, K) logits.
        correct_probabilities: (N,) probabilities that each row's top class is its true class.
    """
    scores, targets = torch.from_numpy(logits), torch.from_numpy(correct_probabilities)
    errors = [
        ((scores / each).softmax(1).amax(1) - targets).square().sum() for each in TEMPERATURES
    ]
    return float(TEMPERATURES[int(torch.stack(errors).argmin())])


def _add_label_evidence(
    posterior: NDArray[Any], labels: RowIndices, candidate_mask: NDArray[np.bool_]
) -> None:
    """Raise the odds of the (B,) `labels` against the other candidates, in the (B, K) `posterior`.

    The probability outside each set is kept, because a network also memorizes a wrong set.
    """
    is_label = labels[:, None] == np.arange(posterior.shape[1])
    inside = posterior * candidate_mask
    weighted = np.where(is_label, math.exp(LABEL_LOG_ODDS) * inside, inside)
    weighted *= inside.sum(1, keepdims=True) / weighted.sum(1, keepdims=True).clip(1e-30)
    np.copyto(posterior, weighted.clip(max=1), where=candidate_mask)


def _recombine_within_classes(
    inputs: NDArray[Any], classes: RowIndices, rng: np.random.Generator
) -> None:
    """Replace each row of `inputs` by a combination with a random row of the same class.

    The result has the mean and the covariance of the class. A plain average would have half the
    covariance, and so be easier to classify than real rows.
    """
    for class_index in np.unique(classes):
        rows = rng.permutation(np.flatnonzero(classes == class_index))
        values = inputs[rows].astype(np.float32)
        values -= (mean := values.mean(0))
        combined = mean + (values + np.roll(values, 1, axis=0)) / math.sqrt(2)
        inputs[rows] = combined.clip(0, 255).round() if inputs.dtype == np.uint8 else combined
