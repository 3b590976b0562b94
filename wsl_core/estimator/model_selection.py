"""A splitter and a scorer for cross-validation on candidate sets."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_random_state

from wsl_core.errors import InputError
from wsl_core.estimator.targets import parse_candidates, parse_sample_weight


class CandidateSetKFold(BaseCrossValidator):  # type: ignore[misc]
    """Shuffled K-fold cross-validation, stratified by candidate set, for `cv=`.

    The rows of each distinct set, and those of the least frequent class, are divided evenly among
    the folds. `y` may have any form that `PartialLabelClassifier.fit` takes.

    Args:
        n_splits: The number of folds.
        random_state: The seed or `RandomState` that shuffles the rows with the same set.
    """

    def __init__(
        self, n_splits: int = 5, *, random_state: int | np.random.RandomState | None = 0
    ) -> None:
        self.n_splits, self.random_state = n_splits, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits

    def _iter_test_indices(
        self, X: Any = None, y: Any = None, groups: Any = None
    ) -> Iterator[NDArray[np.int64]]:
        _, mask = parse_candidates(y)
        if not 2 <= self.n_splits <= len(mask):
            raise InputError(
                f"n_splits is {self.n_splits}, expected 2 to {len(mask):,}, the number of rows."
            )
        shuffled = check_random_state(self.random_state).permutation(len(mask))
        # The last key of lexsort is the primary one: the least frequent class.
        keys = mask[shuffled].T[np.argsort(-mask.sum(0), kind="stable")]
        order = shuffled[np.lexsort(keys)]
        for fold in range(self.n_splits):
            yield order[fold :: self.n_splits]


def covering_rate_scorer(
    estimator: Any, X: Any, candidates: Any, sample_weight: Any = None
) -> float:
    """Compute the fraction of labeled rows whose prediction is a candidate, for `scoring=`.

    Args:
        estimator: A fitted classifier or pipeline, with `classes_`.
        X: The inputs.
        candidates: The candidate sets, in any form that `PartialLabelClassifier.fit` takes.
        sample_weight: (N,) non-negative row weights.

    Returns:
        The covering rate, or NaN if every set is empty or has all of the estimator's classes.
    """
    predictions = np.asarray(estimator.predict(X))
    classes, mask = parse_candidates(candidates)
    if len(mask) != len(predictions):
        raise InputError(f"X has {len(predictions):,} rows, and y has {len(mask):,}.")
    is_covered = (mask & (predictions[:, None] == classes)).any(1)
    is_full = mask[:, np.isin(classes, estimator.classes_)].sum(1) == len(estimator.classes_)
    weights = parse_sample_weight(sample_weight, len(mask))
    weights = (mask.any(1) & ~is_full) * (1.0 if weights is None else weights)
    return float(np.average(is_covered, weights=weights)) if weights.any() else math.nan
