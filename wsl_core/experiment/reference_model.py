"""An out-of-sample estimate of each row's class, against which a neural run is calibrated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wsl_core.config.run_config import Component
from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.problem import Problem
from wsl_core.data.splits import RowIndices
from wsl_core.learners.base import Learner
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import LearnerSpec

REFERENCE_LEARNER = "crossfit"
MIN_SAMPLE_SIZE = 1600
SAMPLE_FRACTION = 1 / 8
MAX_SAMPLE_CELLS = 2**22
"""Bound on sampled rows × classes, to which the reference learner's memory is proportional."""


class ReferenceModel:
    """The reference learner, fitted to the weak labels of a sample of the non-test rows.

    Args:
        problem: The run's data.
        get_features: Maps B indices into the training split to (B, d) float32 features.
        groups: (N,) integers that are equal for the training split's copies of one record.
        seed: Seeds the sample and the learner.
        device: The learner's device.

    Raises:
        InputError: The learner is not installed, or rejects the data.
    """

    def __init__(
        self,
        problem: Problem,
        get_features: Callable[[RowIndices], NDArray[Any]],
        groups: RowIndices,
        seed: int,
        device: str,
    ) -> None:
        self._problem, self._get_features = problem, get_features
        self.sample_indices = indices = _sample_rows(problem, np.random.default_rng(seed))
        spec = get_registry().find_spec(LearnerSpec, REFERENCE_LEARNER)
        options = Component.from_settings(spec, {}).options
        self._learner: Learner = spec.load()(options, seed, device)
        features = get_features(indices)
        self._feature_count = features.shape[1]
        weak_labels = problem.select_supervision(indices)
        supervision = replace(weak_labels, groups=groups[indices])
        self._learner.prepare(features, supervision)
        self._predictor = self._learner.fit(features, supervision)

    def predict_probabilities(self, features: NDArray[Any]) -> NDArray[np.float32]:
        """Return the (B, K) class probabilities of (B, d) `features` that have no weak labels."""
        return torch.as_tensor(self._predictor.predict_logits(features)).softmax(1).numpy()

    def compute_posterior(self, indices: RowIndices) -> NDArray[np.float32]:
        """Return the (B, K) posterior of the training split's rows at `indices`."""
        learner, class_count = self._learner, len(self._problem.dataset.classes)
        assert learner.posterior is not None
        posterior = np.empty((len(indices), class_count), np.float32)
        is_sampled = np.isin(indices, self.sample_indices)
        sample_rows = self.sample_indices.searchsorted(indices[is_sampled])
        posterior[is_sampled] = learner.posterior[sample_rows]
        other_rows = np.flatnonzero(~is_sampled)
        for block in iterate_row_blocks(len(other_rows), self._feature_count):
            block_indices = indices[other_rows[block]]
            logits = self._predictor.predict_logits(self._get_features(block_indices))
            supervision = self._problem.select_supervision(block_indices)
            posterior[other_rows[block]] = learner.compute_posterior(logits, supervision)
        return posterior


def _sample_rows(problem: Problem, rng: np.random.Generator) -> RowIndices:
    """Return sorted indices of random non-test rows, among which labeled rows have priority."""
    indices, class_count = rng.permutation(problem.non_test_indices), len(problem.dataset.classes)
    size = min(int(SAMPLE_FRACTION * len(indices)), MAX_SAMPLE_CELLS // class_count)
    order = np.argsort(problem.set_sizes[indices] == class_count, stable=True)
    return np.sort(indices[order[: max(size, MIN_SAMPLE_SIZE)]])
