"""A dataset with its candidate sets and held-out rows.

Both depend on the seed alone, so every algorithm is given the same problem.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsl_core.config.run_config import RunConfig
from wsl_core.config.schema import HoldoutConfig
from wsl_core.data.candidate_generation import generate_candidates
from wsl_core.data.dataset import Dataset, Split
from wsl_core.data.duplicates import find_shared_ids, hash_inputs
from wsl_core.data.fingerprint import compute_fingerprint
from wsl_core.data.splits import RowIndices, split_rows
from wsl_core.data.supervision import Supervision
from wsl_core.errors import InputError
from wsl_core.formatting import count


class EvaluationRows(NamedTuple):
    """The labeled rows on which `test_accuracy` is measured."""

    split: Split
    indices: RowIndices
    is_validation: bool = False


class TestOverlap(NamedTuple):
    """The labeled test rows, divided by their overlap with the non-test rows."""

    scored: EvaluationRows
    excluded_count: int = 0
    """The rows that share an id with a non-test row, and are not scored."""
    duplicate_count: int = 0
    """The scored rows that have the same inputs as a non-test row."""


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    candidate_mask: NDArray[np.bool_]
    """(N, K), for every row of the training split, which the four index arrays partition."""
    train_indices: RowIndices
    validation_indices: RowIndices
    test_indices: RowIndices
    dropped_indices: RowIndices
    """The rows that the generator excluded from training."""
    notes: list[str]
    has_plain_labels: bool = False
    """Whether the data gives each labeled row a single class, which may be wrong."""

    @cached_property
    def verified_mask(self) -> NDArray[np.bool_]:
        """The (N,) mask of the rows with a verified label."""
        verified = self.dataset.train.verified
        return np.zeros(len(self.candidate_mask), bool) if verified is None else verified >= 0

    def select_supervision(self, indices: RowIndices) -> Supervision:
        """Return the weak labels of the training split's rows at `indices`."""
        split = self.dataset.train
        return Supervision(
            self.candidate_mask[indices],
            None if split.verified is None else split.verified[indices],
            None if split.weights is None else split.weights[indices],
        )

    @cached_property
    def non_test_indices(self) -> RowIndices:
        """The rows that get an inferred label."""
        return np.delete(np.arange(len(self.candidate_mask)), self.test_indices)

    @cached_property
    def set_sizes(self) -> NDArray[np.int64]:
        """The (N,) number of candidates of each row."""
        set_sizes: NDArray[np.int64] = self.candidate_mask.sum(1)
        return set_sizes

    @cached_property
    def test_overlap(self) -> TestOverlap:
        train, test = self.dataset.train, self.dataset.test or self.dataset.train
        all_indices = self.test_indices if self.dataset.test is None else np.arange(len(test))
        if not len(indices := _filter_labeled(test, all_indices)):
            return TestOverlap(EvaluationRows(test, indices))
        is_shared = find_shared_ids(train, self.non_test_indices, test, all_indices)
        scored = _filter_labeled(test, all_indices[~is_shared])
        train_hashes = hash_inputs(train.inputs)
        test_hashes = train_hashes if test is train else hash_inputs(test.inputs)
        is_duplicate = np.isin(test_hashes[scored], train_hashes[self.non_test_indices])
        return TestOverlap(
            EvaluationRows(test, scored), len(indices) - len(scored), int(is_duplicate.sum())
        )

    @property
    def evaluation_rows(self) -> EvaluationRows:
        """The scored test rows or, if there are none, the labeled validation rows."""
        if len(self.test_overlap.scored.indices):
            return self.test_overlap.scored
        train = self.dataset.train
        return EvaluationRows(train, _filter_labeled(train, self.validation_indices), True)

    @property
    def labeled_test_row_count(self) -> int:
        rows = self.evaluation_rows
        return 0 if rows.is_validation else len(rows.indices)

    @property
    def has_singleton_validation_sets(self) -> bool:
        """Whether every labeled validation row has exactly one candidate."""
        set_sizes = set(self.set_sizes[self.validation_indices].tolist())
        return set_sizes - {len(self.dataset.classes)} == {1}

    @property
    def fingerprints(self) -> dict[str, str]:
        """The hashes of the data and of the sets. Both keys enter the run directory's name."""
        arrays = [self.candidate_mask, self.validation_indices, self.test_indices]
        if len(self.dropped_indices):
            arrays.append(self.dropped_indices)
        return {"data": self.dataset.fingerprint, "candidate sets": compute_fingerprint(*arrays)}


def build_problem(dataset: Dataset, config: RunConfig) -> Problem:
    """Hold out rows, generate the candidate sets, and check that they can be learned from."""
    train, validation, test = division = split_rows(dataset, config.holdout, config.seed)
    generated = generate_candidates(dataset, config, division)
    mask, dropped, notes = generated.candidates, train[:0], [*dataset.notes, *generated.notes]
    if generated.dropped is not None and (is_dropped := generated.dropped[train]).any():
        train, dropped = train[~is_dropped], train[is_dropped]
        notes.append(f"Dropped {count(len(dropped), 'training row')}, and no others.")
        if len(train) < 2:
            raise InputError("The generator leaves fewer than 2 rows to train on.")
    problem = Problem(dataset, mask, train, validation, test, dropped, notes)
    if config.candidates is None or config.candidates.spec.starts_from == "sets":
        is_plain = np.isin(problem.set_sizes, (1, len(dataset.classes))).all()
        problem = replace(problem, has_plain_labels=bool(is_plain))
    problem = _apply_verified_labels(problem)
    _validate_criterion(problem, config.holdout.select)
    if problem.set_sizes[problem.train_indices].min() == len(dataset.classes):
        raise InputError(
            "Every training row has every class as a candidate, so there is nothing to learn from."
            + (" Lower --q." if config.q else "")
        )
    notes += _iterate_holdout_notes(problem, config.holdout)
    return problem


def _apply_verified_labels(problem: Problem) -> Problem:
    """Replace each verified row's set by its label, and move that row to the training rows.

    Every other row keeps its set and its split, so that the scores of review rounds are comparable.
    """
    train, test, is_verified = problem.dataset.train, problem.dataset.test, problem.verified_mask
    if test and test.verified is not None and (test_count := int((test.verified >= 0).sum())):
        problem.notes.append(
            f"Ignored the verified labels of {count(test_count, 'test row')}: the data's own test "
            "rows are never trained on. Their label column is scored."
        )
    if train.verified is None or not len(rows := np.flatnonzero(is_verified)):
        return problem
    mask, labels = problem.candidate_mask.copy(), train.verified[rows]
    note = f"Verified labels, for training: {count(len(rows), 'row')}"
    if miss_count := int((~mask[rows, labels]).sum()):
        note += f", {miss_count:,} of them outside the given candidates"
    if moved_count := len(np.setdiff1d(rows, problem.train_indices)):
        note += f". {count(moved_count, 'row')} would otherwise have been held out"
    problem.notes.append(f"{note}.")
    mask[rows] = False
    mask[rows, labels] = True
    return replace(
        problem,
        candidate_mask=mask,
        train_indices=np.union1d(problem.train_indices, rows),
        validation_indices=np.setdiff1d(problem.validation_indices, rows),
        test_indices=np.setdiff1d(problem.test_indices, rows),
        dropped_indices=np.setdiff1d(problem.dropped_indices, rows),
    )


def _iterate_holdout_notes(problem: Problem, holdout: HoldoutConfig) -> Iterator[str]:
    """Yield a note for each way in which the held-out rows limit what the scores mean."""
    for name, fraction, indices in (
        ("validation", holdout.validation, problem.validation_indices),
        ("test", holdout.test, problem.test_indices),
    ):
        if fraction and not len(indices) and problem.verified_mask.any():
            yield f"{name}={fraction:g} holds out no rows: verified rows are always trained on."
        elif fraction and not len(indices) and holdout.split == "hashed":
            yield (
                f"{name}={fraction:g} holds out no rows: each class must keep a training row, and "
                "rows with one id stay together. --set split=random ignores both rules."
            )
    train, validation = problem.dataset.train, problem.validation_indices
    if train.validation is not None and len(validation):
        is_shared = find_shared_ids(train, problem.train_indices, train, validation)
        if shared_count := int(is_shared.sum()):
            yield (
                f"{count(shared_count, 'validation row')} with the id of a training row: "
                "validation scores may be too high."
            )
    scored, excluded_count, duplicate_count = problem.test_overlap
    if excluded_count:
        yield (
            f"Excluded from test accuracy: {count(excluded_count, 'test row')} with the id of a "
            "training row."
        )
    if duplicate_count:
        yield (
            f"Same inputs as a training row: {duplicate_count:,} of "
            f"{count(len(scored.indices), 'test row')}. If they are copies, test accuracy is too "
            "high."
        )
    if (rows := problem.evaluation_rows).is_validation and len(rows.indices):
        description = count(len(rows.indices), "labeled validation row")
        yield f"With no labeled test rows, test accuracy is measured on the {description}."


def _validate_criterion(problem: Problem, criterion: str) -> None:
    """Raise unless some validation row has the labels that the `select` criterion reads."""
    indices = problem.validation_indices
    if criterion == "oracle":
        is_usable = len(_filter_labeled(problem.dataset.train, indices)) > 0
    else:
        is_usable = criterion == "last" or bool(
            (problem.set_sizes[indices] < len(problem.dataset.classes)).any()
        )
    if not is_usable:
        required = "a true label" if criterion == "oracle" else "a candidate set"
        raise InputError(
            f"Selecting by {criterion} needs validation rows with {required}, and there is none."
        )


def _filter_labeled(split: Split, indices: RowIndices) -> RowIndices:
    """Return the `indices` of the rows whose true label is known."""
    return indices[:0] if split.labels is None else indices[split.labels[indices] >= 0]
