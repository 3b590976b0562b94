"""Calls a run's candidate generator, and validates its output."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wsl_core.config.run_config import RunConfig
from wsl_core.data.dataset import Dataset
from wsl_core.data.splits import Division
from wsl_core.errors import InputError
from wsl_core.seeding import make_rng

PLAIN_LABELS_NOTE = (
    "With no candidate sets and no --q, the labels are trained on as possibly wrong. "
    "`wsl labels` marks the suspect ones."
)


@dataclass(frozen=True)
class Generated:
    """The output of a generator that also drops rows or adds notes.

    Attributes:
        candidates: (N, K) bool mask for every row, including the dropped ones.
        dropped: (N,) bool mask of rows to exclude from training. It does not affect held-out rows.
        notes: Sentences for the run summary.
    """

    candidates: NDArray[np.bool_]
    dropped: NDArray[np.bool_] | None = None
    notes: tuple[str, ...] = ()


def generate_candidates(dataset: Dataset, config: RunConfig, division: Division) -> Generated:
    """Return the training split's candidate sets: generated, or else the dataset's own."""
    if config.has_plain_labels:
        return Generated(_convert_plain_labels(dataset), notes=(PLAIN_LABELS_NOTE,))
    if (generator := config.candidates) is None:
        return Generated(np.asarray(dataset.train.candidates, dtype=bool))
    spec, labels = generator.spec, dataset.train.labels
    if spec.starts_from == "labels" and (labels is None or labels.min() < 0):
        raise InputError(
            f"The {generator.name} generator needs the true label of every training "
            f"row, and {dataset.name} lacks some. To train on the existing labels, leave "
            "out --q and --candidates."
        )
    arguments = (dataset, config.q, make_rng(config.seed, "candidates"), generator.options)
    output = spec.load()(*arguments, division) if spec.takes_rows else spec.load()(*arguments)
    output = output if isinstance(output, Generated) else Generated(output)
    candidate_mask = np.asarray(output.candidates)
    replace(dataset, train=replace(dataset.train, candidates=candidate_mask))  # Validates the mask.
    dropped = None if output.dropped is None else np.asarray(output.dropped)
    if dropped is not None and (dropped.shape != (len(dataset.train),) or dropped.dtype != bool):
        raise InputError(
            f"The {generator.name} generator must give dropped as {len(dataset.train)} bools, "
            f"not {dropped.shape} {dropped.dtype}."
        )
    return Generated(candidate_mask.astype(bool, copy=False), dropped, output.notes)


def _convert_plain_labels(dataset: Dataset) -> NDArray[np.bool_]:
    """Return an (N, K) mask with each row's label as its only candidate, or all if it has none."""
    labels = dataset.train.labels
    if labels is None:
        raise InputError(f"{dataset.name} has neither candidate sets nor labels to train on.")
    mask: NDArray[np.bool_] = labels[:, None] == np.arange(len(dataset.classes))
    mask[labels < 0] = True
    return mask
