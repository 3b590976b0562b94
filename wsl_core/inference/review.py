"""Selects the rows that a person should review, and reads their inputs from the training data."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.loading import FRAME_NAME
from wsl_core.data.records import load_records
from wsl_core.errors import InputError
from wsl_core.storage.inferred_labels import InferredLabels, LabelDetails

log = logging.getLogger("wsl")

MAX_POOL_SIZE, MAX_GREEDY_COUNT = 20_000, 1_000
"""The greedy selection takes this many of the least confident rows. The rest follow in order."""
ALTERNATIVE_COUNT = 4
ERROR_DECAY_RATE = 2.0
"""One row that turns out to be a given confusion leaves exp(−2) of that confusion's errors."""


def select_review_rows(
    inferred: InferredLabels, details: LabelDetails, class_count: int, row_count: int
) -> NDArray[np.int64]:
    """Return the indices of `row_count` unverified rows, by decreasing expected corrections.

    Errors cluster in confusions: pairs of a label and a true class. A review corrects its own row
    and, after retraining, other rows of the same confusion. So each alternative class of a row is
    weighted by the expected errors of that confusion, which decay as its rows are selected.
    """
    rows = np.flatnonzero(~details.verified)
    rows = rows[inferred.confidence[rows].argsort(stable=True)]
    pool = rows[:MAX_POOL_SIZE]
    labels = inferred.labels[pool]
    classes, probabilities = _find_alternatives(details, pool, labels, class_count)
    confusions = np.unique(labels[:, None] * class_count + classes, return_inverse=True)[1]
    expected_errors = np.bincount(confusions.ravel(), probabilities.ravel())
    selected = np.empty(min(row_count, len(pool), MAX_GREEDY_COUNT), np.int64)
    for rank in range(len(selected)):
        scores = np.vecdot(probabilities, 1 + expected_errors[confusions])
        scores[selected[:rank]] = -1
        selected[rank] = best = scores.argmax()
        expected_errors[confusions[best]] *= np.exp(-ERROR_DECAY_RATE * probabilities[best])
    return np.concatenate([rows[selected], np.delete(rows, selected)])[:row_count]


def _find_alternatives(
    details: LabelDetails, rows: NDArray[np.int64], labels: NDArray[np.int64], class_count: int
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return the (B, A) most probable classes of `rows` besides `labels`, and their posterior."""
    width = min(ALTERNATIVE_COUNT, class_count - 1)
    classes, probabilities = np.empty((len(rows), width), np.int64), np.empty((len(rows), width))
    for block in iterate_row_blocks(len(rows), class_count):
        posterior = details.decode_posterior(rows[block], class_count)
        np.put_along_axis(posterior, labels[block, None], -1, 1)
        classes[block] = posterior.argpartition(-width)[:, -width:]
        probabilities[block] = np.take_along_axis(posterior, classes[block], 1)
    return classes, probabilities


def read_review_inputs(
    metadata: Mapping[str, Any], split_indices: NDArray[np.int64], data: Any
) -> dict[str, Any]:
    """Return the input columns of a run's rows at `split_indices` in its training split.

    They are read from `data` or, if that is None, from the location in `metadata`. If the latter
    fails, the result is empty and a warning gives the reason.
    """
    try:
        source = _locate_data(metadata) if data is None else data
        columns = load_records(source, metadata, split_indices)
    except InputError as error:
        if data is not None:
            raise
        log.warning("The review has ids but no inputs. %s", error)
        return {}
    if not columns:
        log.warning("The review has ids but no inputs: the images are not separate files.")
    return columns


def _locate_data(metadata: Mapping[str, Any]) -> str:
    """Return the path or the name from which a run's data can be loaded again."""
    settings, data = metadata["settings"], metadata["data"]
    if data.get("origin") == "memory" or (settings["data"] == FRAME_NAME and not data.get("path")):
        raise InputError("The run was trained on data in memory. Pass that as data, in Python.")
    if len(data["shape"]) > 1 and "table.image" not in settings:  # Avoids a download.
        raise InputError(f"The images of {settings['data']} are not separate files.")
    # A relative origin still applies if the run and its data have moved together.
    for location in filter(None, (data.get("path"), data.get("origin"))):
        if os.path.exists(location):  # noqa: PTH110 (Path.exists can raise.)
            return str(location)
    if not data.get("path"):  # A registered dataset, or hf:owner/name.
        return str(settings["data"])
    raise InputError(f"{data['path']} has moved or was deleted. Pass its location as --data.")
