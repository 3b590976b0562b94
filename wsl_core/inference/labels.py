"""A run's inferred labels as a table. This module does not import torch."""

import logging
from collections.abc import Iterator
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.dataset import format_unique_id
from wsl_core.errors import InputError
from wsl_core.formatting import count
from wsl_core.inference.export import build_probability_columns
from wsl_core.inference.review import read_review_inputs, select_review_rows
from wsl_core.storage.inferred_labels import InferredLabels, LabelDetails
from wsl_core.storage.run_directory import RunDirectory

log = logging.getLogger("wsl")


def labels(
    run: str | PathLike[str],
    *,
    probabilities: bool = False,
    review: int | None = None,
    data: Any = None,
) -> pa.Table:
    """Return the label that a run inferred for each non-test row, as `wsl labels` does.

    Args:
        run: The run directory, or its `Result`.
        probabilities: Whether to add a column `p_CLASS` with the probability of each class.
        review: Return only this many unverified rows, in the order in which to review them, with
            an empty `verified` column and their inputs. Filled in, the table is valid as the
            `verified` argument of `run`.
        data: With `review`, the training data as a path or a data frame, if it is not at the path
            that the run recorded.

    Returns:
        A table with the columns `id`, `label`, `confidence`, `selected`, `candidates`, `suspect`,
        `suggested` and `suspect_score`. `candidates` is empty for an unlabeled row, which has every
        class as a candidate. The last two columns are null for a run of 0.2.0 or earlier.

    Raises:
        InputError: `run` is not a finished run, one of its files is corrupt, or `probabilities` or
            `review` is given for a run of 0.2.0 or earlier.
    """
    return pa.concat_tables(LabelExporter(run, probabilities).build_tables(review, data))


class LabelExporter:
    """Converts a finished run's stored labels to tables."""

    def __init__(self, run: str | PathLike[str], includes_probabilities: bool) -> None:
        self.directory = RunDirectory.open_finished(run)
        self.metadata = self.directory.read_metadata()
        self.classes = pa.array(self.metadata["data"]["classes"])
        self.inferred = InferredLabels.load(self.directory.path, len(self.classes))
        self.includes_probabilities = includes_probabilities

    def build_tables(self, review_count: int | None, data: Any) -> Iterator[pa.Table]:
        """Validate the arguments of `labels`, and return an iterator over its row blocks."""
        if self.includes_probabilities and (
            top_count := self._require_details("--probabilities").top_classes.shape[1]
        ):
            log.warning(
                "With this many rows and classes, the run stored the %d largest probabilities of "
                "each row. The other classes share the remainder equally.",
                top_count,
            )
        if review_count is not None:
            return iter([self._build_review_table(review_count, data)])
        if data is not None:
            raise InputError("--data is used only with --review, to read the inputs of its rows.")
        # A candidate takes about 8 times the memory of a logit, once it is a Python string.
        blocks = iterate_row_blocks(len(self.inferred.ids), 8 * len(self.classes))
        return (pa.table(self._build_columns(np.arange(b.start, b.stop))) for b in blocks)

    def _build_columns(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        inferred, details, classes = self.inferred, self.inferred.details, self.classes
        mask = inferred.unpack_candidates(rows, len(classes))
        mask[mask.all(1)] = False
        offsets = np.concatenate([[0], mask.sum(1).cumsum()])
        columns = {
            "id": pa.array([inferred.ids[row] for row in rows.tolist()], pa.string()),
            "label": classes.take(inferred.labels[rows]),
            "confidence": inferred.confidence[rows].astype(float).round(4),
            "selected": inferred.selected[rows],
            "candidates": pa.ListArray.from_arrays(offsets, classes.take(mask.nonzero()[1])),
            "suspect": inferred.suspect[rows],
            "suggested": pa.nulls(len(rows), classes.type),
            "suspect_score": pa.nulls(len(rows), pa.float64()),
        }
        if details:
            columns["suggested"] = classes.take(details.suggested[rows])
            columns["suspect_score"] = details.suspect_score[rows].astype(float).round(6)
            if self.includes_probabilities:
                posterior = details.decode_posterior(rows, len(classes))
                columns |= build_probability_columns(classes.to_pylist(), posterior)
        return columns

    def _build_review_table(self, review_count: Any, data: Any) -> pa.Table:
        """Return the rows to review, with unique ids, an empty `verified` column and inputs."""
        is_integer = isinstance(review_count, Integral) and not isinstance(review_count, bool)
        if not is_integer or review_count < 1:
            raise InputError(f"--review must be an integer from 1, not {review_count!r}.")
        inferred, details = self.inferred, self._require_details("--review")
        rows = select_review_rows(inferred, details, len(self.classes), review_count)
        if len(rows) < review_count:
            log.warning("The run has only %s.", count(len(rows), "unverified row"))
        columns = self._build_columns(rows)
        ids = [format_unique_id(inferred.ids[row], details.occurrences[row]) for row in rows]
        columns["id"] = pa.array(ids, pa.string())
        columns["verified"] = pa.nulls(len(rows), pa.string())
        split_indices = details.split_indices[rows].astype(np.int64)
        inputs = read_review_inputs(self.metadata, split_indices, data)
        # `--verified` finds columns without regard to letter case.
        used_names = set(map(str.casefold, columns))
        for name, column in inputs.items():
            unique_name = name
            while unique_name.strip().casefold() in used_names:
                unique_name = f"input_{unique_name}"
            used_names.add(unique_name.strip().casefold())
            columns[unique_name] = column
        return pa.table(columns)

    def _require_details(self, flag: str) -> LabelDetails:
        if self.inferred.details is None:
            raise InputError(
                f"{flag} needs each row's class probabilities, which wsl 0.2.0 and earlier did not "
                f"store in {self.directory.path}. Train again with another --out."
            )
        return self.inferred.details
