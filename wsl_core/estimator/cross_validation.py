"""Adapts scikit-learn's cross-validation functions to candidate sets.

They process `y` before the estimator receives it. For a classifier and an integer `cv`,
`check_cv` raises on lists of names and on missing labels, and `cross_val_predict` encodes each
distinct string, such as `a|b`, as one class. Their only earlier call into the estimator is
`is_classifier`, which takes no `y`, so this module reads `y` from the calling frame. If that frame
is not found, scikit-learn's behavior for any classifier applies.
"""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.multiclass import type_of_target

from wsl_core.errors import WslError
from wsl_core.estimator.targets import parse_candidates

MIN_STRATUM_ROW_COUNT = 10
"""`StratifiedKFold` raises unless some set has a row for every fold. This allows for 10 folds."""


def find_cross_validation_arguments() -> Mapping[str, Any]:
    """Return the locals of the function that is evaluating `is_classifier` for `check_cv`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_back
        if frame.f_code is is_classifier.__code__ and caller:
            return caller.f_locals if "check_cv" in caller.f_code.co_names else {}
    return {}


def supports_default_splitter(y: Any) -> bool:
    """Return whether the splitter that scikit-learn chooses for a classifier can split `y`."""
    try:
        if type_of_target(y) not in ("binary", "multiclass"):
            return True
        values, row_counts = np.unique(y, return_counts=True)
    except (TypeError, ValueError):
        return False
    has_sets = any("|" in str(value) for value in values)
    return not has_sets or int(row_counts.max()) >= MIN_STRATUM_ROW_COUNT


def validate_label_encoding(y: Any) -> None:
    """Raise unless `y` keeps its classes when `cross_val_predict` applies `LabelEncoder` to it.

    The error is not an `InputError`: a Pipeline suppresses a `ValueError` from a step's tags.
    """
    classes, mask = parse_candidates(y)
    if supports_default_splitter(y):
        if type_of_target(y) == "multilabel-indicator" and np.array_equal(y, mask):
            if mask.all(0).any():  # A constant column is encoded as zeros.
                raise WslError(
                    f"The class {classes[mask.all(0)][0]} is a candidate in every row, and "
                    "cross_val_predict(method='predict_proba') would remove it from every set. "
                    "Call fit and predict_proba on each fold of CandidateSetKFold().split(X, y)."
                )
            return
        if (mask.sum(1) == 1).all() and np.ndim(y) == 1 and len(np.unique(y)) == len(classes):
            return
    raise WslError(
        "cross_val_predict(method='predict_proba') would encode each distinct value of y as a "
        f"class, instead of its {len(classes)} classes. Give y as a 0/1 matrix, such as "
        "y.str.get_dummies() or MultiLabelBinarizer().fit_transform(y), with "
        "cv=CandidateSetKFold()."
    )
