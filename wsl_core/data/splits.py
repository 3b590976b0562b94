"""Divides a training split into training, validation and test rows."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsl_core.config.schema import HoldoutConfig
from wsl_core.data.dataset import Dataset
from wsl_core.data.hashed_split import sample_hashed_holdout
from wsl_core.errors import InputError
from wsl_core.seeding import make_rng

RowIndices = NDArray[np.int64]
RowMask = NDArray[np.bool_]


class Division(NamedTuple):
    """The indices of the `train`, `validation` and `test` rows in a dataset's training split."""

    train: RowIndices
    validation: RowIndices
    test: RowIndices


def split_rows(dataset: Dataset, holdout: HoldoutConfig, seed: int) -> Division:
    """Hold out validation and test rows from the dataset's training split."""
    own_validation_mask, row_count = dataset.train.validation, len(dataset.train)
    if holdout.test and dataset.test is not None:
        raise InputError(f"{dataset.name} has its own test rows: leave out the test setting.")
    if holdout.validation and own_validation_mask is not None:
        raise InputError(f"{dataset.name} has its own validation rows: leave out that setting.")
    if holdout.split == "hashed":
        validation_mask, test_mask = sample_hashed_holdout(dataset, holdout, seed)
    elif holdout.split == "plench":
        validation_mask, test_mask = _sample_plench_holdout(row_count, holdout, seed)
    else:
        validation_mask, test_mask = _sample_random_holdout(row_count, holdout, seed)
    if own_validation_mask is not None:
        validation_mask = own_validation_mask
    validation_mask = validation_mask & ~test_mask
    train_mask = ~test_mask & ~validation_mask
    if (train_count := train_mask.sum()) < 2:
        raise InputError(
            f"validation={holdout.validation} and test={holdout.test} leave {train_count} of "
            f"{row_count} rows for training; at least 2 are required."
        )
    return Division(*map(np.flatnonzero, (train_mask, validation_mask, test_mask)))


def _sample_random_holdout(
    row_count: int, holdout: HoldoutConfig, seed: int
) -> tuple[RowMask, RowMask]:
    """Return masks of the validation or test rows, and of the test rows."""

    def count_rows(fraction: float, total: int) -> int:
        return max(1, round(fraction * total)) if fraction else 0

    ranks = make_rng(seed, "validation").permutation(row_count)
    test_count = count_rows(holdout.test, row_count)
    validation_count = count_rows(holdout.validation, row_count - test_count)
    return ranks < test_count + validation_count, ranks < test_count


def _sample_plench_holdout(
    row_count: int, holdout: HoldoutConfig, seed: int
) -> tuple[RowMask, RowMask]:
    """Return masks of the validation and test rows that PLENCH uses in its trial number `seed`."""
    digest = hashlib.md5(repr((seed,)).encode(), usedforsecurity=False).hexdigest()

    def sample_rows(indices: RowIndices, fraction: float) -> RowIndices:
        shuffled = np.random.RandomState(int(digest, 16) % 2**31).permutation(indices)
        return shuffled[: int(fraction * len(indices))]

    all_indices = np.arange(row_count)
    non_test_indices = sample_rows(all_indices, 1 - holdout.test) if holdout.test else all_indices
    validation_indices = sample_rows(non_test_indices, holdout.validation)
    return np.isin(all_indices, validation_indices), ~np.isin(all_indices, non_test_indices)
