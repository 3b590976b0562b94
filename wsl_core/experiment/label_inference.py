"""Infers each row's label from the final model, and samples examples for the report."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wsl_core.data.problem import Problem
from wsl_core.data.splits import RowIndices
from wsl_core.experiment.evaluation import get_true_labels
from wsl_core.learners.neural.components import Selection
from wsl_core.storage.inferred_labels import InferredLabels, LabelDetails
from wsl_core.storage.report_assets import ReportAssets

MIN_SELECTED_CONFIDENCE = 0.9
"""The same as the threshold of CroSel's selector."""
GALLERY_SIZE = 18
THUMBNAIL_SIDE = 96


def infer_labels(
    problem: Problem,
    posterior_blocks: Iterable[tuple[RowIndices, NDArray[Any]]],
    selections: Sequence[Selection] | None,
) -> InferredLabels:
    """Choose each non-test row's most probable candidate or, with plain labels, class.

    `posterior_blocks` yields indices into the training split with their (B, K) posterior, and
    covers every non-test row. Without a selector's `selections`, the labels with at least
    `MIN_SELECTED_CONFIDENCE` count as selected.
    """
    indices, split = problem.non_test_indices, problem.dataset.train
    row_count, class_count, names = len(indices), len(problem.dataset.classes), split.names
    details = LabelDetails.allocate(
        indices, split.id_occurrences[indices], problem.verified_mask[indices], class_count
    )
    inferred = InferredLabels(
        ids=[names[row] for row in indices.tolist()],
        labels=np.empty(row_count, np.int64),
        confidence=np.empty(row_count, np.float32),
        selected=np.zeros(row_count, bool),
        candidates=np.empty((row_count, math.ceil(class_count / 8)), np.uint8),
        suspect=np.empty(row_count, bool),
        details=details,
    )
    for block_indices, block_posterior in posterior_blocks:
        rows, mask = indices.searchsorted(block_indices), problem.candidate_mask[block_indices]
        posterior = np.array(block_posterior, np.float32)
        posterior[details.verified[rows]] = mask[details.verified[rows]]
        eligible = posterior if problem.has_plain_labels else np.where(mask, posterior, -1)
        inferred.labels[rows], inferred.confidence[rows] = eligible.argmax(1), eligible.max(1)
        inferred.candidates[rows] = np.packbits(mask, 1)
        details.suggested[rows] = posterior.argmax(1)
        details.suspect_score[rows] = posterior.sum(1, where=~mask).clip(0, 1)
        details.encode_posterior(rows, posterior)
    inferred.suspect[:] = details.suspect_score > 0.5
    if not selections:
        inferred.selected[:] = inferred.confidence >= MIN_SELECTED_CONFIDENCE
        inferred.selected[indices.searchsorted(problem.dropped_indices)] = False
    else:  # A row counts as selected if every peer selected its final label.
        rows = indices.searchsorted(problem.train_indices)
        columns = torch.from_numpy(inferred.labels[rows, None])
        masks = [s.selected.cpu() & s.candidates.cpu().gather(1, columns)[:, 0] for s in selections]
        inferred.selected[rows] = torch.stack(masks).all(0).numpy()
    inferred.selected[details.verified] = True
    return inferred


def build_report_assets(
    problem: Problem,
    inferred: InferredLabels,
    test_classes: tuple[NDArray[Any], NDArray[Any]] | None,
) -> ReportAssets:
    """Collect the true and predicted test classes, and thumbnails of some ambiguous images."""
    arrays: dict[str, Any] = {}
    if test_classes:
        arrays["test_labels"], arrays["test_predictions"] = test_classes
    train, ambiguous = problem.dataset.train, np.flatnonzero(inferred.set_sizes > 1)
    if train.inputs.ndim == 4 and len(ambiguous):
        sampled = ambiguous[:: max(1, len(ambiguous) // GALLERY_SIZE)][:GALLERY_SIZE]
        split_indices = problem.non_test_indices[sampled]
        stride = math.ceil(max(train.inputs.shape[1:3]) / THUMBNAIL_SIDE)
        arrays |= {
            "images": train.inputs[split_indices, ::stride, ::stride],
            "candidates": problem.candidate_mask[split_indices],
            "chosen": inferred.labels[sampled],
            "confidence": inferred.confidence[sampled],
            "labels": get_true_labels(train)[split_indices],
        }
    return ReportAssets(**arrays)
