"""Computes metrics. True labels are read only here, by generators, and for report assets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wsl_core.data.dataset import Split
from wsl_core.data.problem import Problem
from wsl_core.data.splits import RowIndices
from wsl_core.data.supervision import compute_mean
from wsl_core.inference.logits import iterate_logits
from wsl_core.learners.base import Predictor
from wsl_core.learners.neural.components import Selection
from wsl_core.storage.inferred_labels import InferredLabels

Metrics = dict[str, float | None]


class Evaluator:
    def __init__(
        self, problem: Problem, criterion: str, select_inputs: Callable[[Split, RowIndices], Any]
    ) -> None:
        """`select_inputs` returns a split's rows in the form that the predictor takes."""
        self.problem, self.criterion = problem, criterion
        self.class_count = len(problem.dataset.classes)
        self.true_labels = get_true_labels(problem.dataset.train)
        split, indices, _ = problem.evaluation_rows
        self.test_labels = get_true_labels(split)[indices]
        self.test_inputs = select_inputs(split, indices) if len(indices) else None
        indices = problem.validation_indices
        self.validation_inputs = (
            select_inputs(problem.dataset.train, indices) if len(indices) else None
        )

    def predict_test_rows(self, predictor: Predictor) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Return the true and the predicted classes of the evaluation rows, if there are any."""
        if self.test_inputs is None:
            return None
        blocks = iterate_logits(predictor, self.test_inputs, self.class_count)
        return self.test_labels, np.concatenate([logits.argmax(1) for _, logits in blocks])

    def evaluate_predictor(self, predictor: Predictor) -> Metrics:
        """Compute the test accuracy and the validation metrics."""
        metrics: Metrics = {}
        if test_classes := self.predict_test_rows(predictor):
            metrics["test_accuracy"] = _compute_accuracy(*test_classes)
        if self.validation_inputs is not None:
            metrics |= self._evaluate_validation_rows(predictor, self.validation_inputs)
        return metrics

    def _evaluate_validation_rows(self, predictor: Predictor, inputs: Any) -> Metrics:
        """Compute the validation criteria, and the oracle accuracy if that is the criterion."""
        indices, scores = self.problem.validation_indices, []
        predictions = np.empty(len(indices), np.int64)
        for rows, logits in iterate_logits(predictor, inputs, self.class_count):
            predictions[rows] = logits.argmax(1)
            mask = self.problem.candidate_mask[indices[rows]]
            is_labeled = ~mask.all(1)  # Any prediction covers an unlabeled row.
            scores.append(score_validation_rows(logits[is_labeled], mask[is_labeled]))
        metrics: Metrics = {
            name: compute_mean(np.concatenate([block[name] for block in scores]))
            for name in scores[0]
        }
        if self.criterion == "oracle":
            metrics["oracle_accuracy"] = _compute_accuracy(self.true_labels[indices], predictions)
        return metrics

    def evaluate_selections(self, selections: Sequence[Selection]) -> Metrics:
        """Compute the selection ratio, and how often a selected row's set has its true label."""
        true_labels, accuracies = self.true_labels[self.problem.train_indices], []
        for selection in selections:
            rows = np.flatnonzero(selection.selected.cpu().numpy() & (true_labels >= 0))
            if len(rows):
                accuracies.append(
                    selection.candidates.cpu().numpy()[rows, true_labels[rows]].mean()
                )
        accuracy = compute_mean(np.array(accuracies))
        return {"selection_ratio": selections[0].ratio, "selection_accuracy": accuracy}

    def compute_label_accuracy(self, inferred: InferredLabels) -> float | None:
        """Compute the accuracy of the inferred labels on the rows with several candidates."""
        indices = self.problem.non_test_indices
        is_counted = (inferred.set_sizes > 1) & ~np.isin(indices, self.problem.dropped_indices)
        return _compute_accuracy(self.true_labels[indices][is_counted], inferred.labels[is_counted])


def get_true_labels(split: Split) -> NDArray[np.int64]:
    """Return the split's (N,) true labels, with −1 where they are unknown."""
    return np.full(len(split), -1) if split.labels is None else split.labels.astype(np.int64)


def score_validation_rows(
    logits: NDArray[Any], candidate_mask: NDArray[np.bool_]
) -> dict[str, NDArray[Any]]:
    """Return each row's term in the two criteria of PLENCH (Wang et al., ICLR 2025)."""
    probabilities = torch.as_tensor(logits).softmax(1).numpy()
    confidence = probabilities.max(1) / ((probabilities * candidate_mask).sum(1) + 1e-12)
    is_covered = candidate_mask[np.arange(len(logits)), probabilities.argmax(1)]
    return {"covering_rate": is_covered, "approximated_accuracy": is_covered * confidence}


def _compute_accuracy(true_labels: NDArray[Any], predictions: NDArray[Any]) -> float | None:
    """Return the accuracy on the rows whose true label is known."""
    return compute_mean((predictions == true_labels)[true_labels >= 0])
