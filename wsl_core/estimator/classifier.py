"""The scikit-learn classifier, which runs the training pipeline in memory."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from wsl_core.config.overrides import flatten_overrides
from wsl_core.data.dataset import Dataset, Split
from wsl_core.data.loading import load_dataset
from wsl_core.device import find_device
from wsl_core.encoders.pretrained import BackboneEncoder
from wsl_core.errors import InputError
from wsl_core.estimator import cross_validation, targets
from wsl_core.estimator.model_selection import covering_rate_scorer
from wsl_core.experiment.pipeline import Pipeline, translate_resource_errors
from wsl_core.experiment.plan import RunPlan
from wsl_core.inference.model import Model
from wsl_core.learners.neural.network import Network

MAX_SPARSE_CELLS = 250_000_000
"""The rows × columns of a sparse `X` that are converted to float32 at once: 1 GB."""


class PartialLabelClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that trains on candidate sets, in memory and on every row.

    Args:
        algo: The algorithm or learner. `auto` chooses `crossfit`, or `crosel` for images that need
            a trained network and whenever a setting such as `epochs` or `lr` is given.
        backbone: The network. This and the next four default to the recipe's values.
        epochs: The number of epochs.
        batch_size: The rows in a step.
        lr: The initial learning rate.
        weight_decay: The L2 penalty.
        seed: The random seed.
        random_state: An integer or a `RandomState` that overrides `seed`, unless it is None.
        device: "auto", "cpu", "cuda" or "cuda:N".
        options: Any other settings, as in `{"cross.threshold": 0.9}`.

    Attributes:
        classes_: The class names.
        labels_: The inferred label of each training row.
        confidence_: The probability of each of those labels.
        model_: The trained `Model`.
    """

    def __init__(
        self,
        algo: str = "auto",
        *,
        backbone: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        seed: int = 0,
        random_state: int | np.random.RandomState | None = None,
        device: str = "auto",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.algo, self.backbone, self.epochs, self.batch_size = algo, backbone, epochs, batch_size
        self.lr, self.weight_decay, self.seed = lr, weight_decay, seed
        self.random_state, self.device, self.options = random_state, device, options

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, verified: Any = None) -> Self:
        """Train the model, and infer a label for each row.

        Args:
            X: (N, d) numbers with NaN if missing, or (N, H, W, C) uint8 images. A sparse matrix
                is converted to a dense one, and may have at most 250 million rows × columns.
            y: Plain labels, or the candidate sets: an (N, K) 0/1 matrix, or each row's class names
                as a list or as text such as `robin|wren`. A row with no candidate is unlabeled.
            sample_weight: (N,) non-negative row weights, of which only the ratios matter. The
                neural algorithms accept only equal weights.
            verified: (N,) class names that a person confirmed, with None, NaN or "" in the other
                rows. A verified label replaces the row's candidate set.

        Returns:
            The fitted estimator.

        Raises:
            InputError: A setting, `y`, `sample_weight` or `verified` is invalid.
        """
        inputs = _convert_to_dense(self._validate_inputs(X, reset=True))
        classes, split = _build_split(inputs, y, sample_weight, verified)
        plan = self._create_plan(Dataset("X", tuple(map(str, classes)), split))
        if split.weights is not None and plan.config.neural:
            raise InputError(
                f"{plan.config.algorithm.name} is a neural algorithm, and cannot use unequal "
                "values of sample_weight. Use algo='crossfit', with no setting such as epochs."
            )
        with translate_resource_errors(plan):
            output = Pipeline(plan).fit()
        self.model_, self.classes_ = _prepare_cpu_inference(output.model), classes
        self.labels_, self.confidence_ = classes[output.labels.labels], output.labels.confidence
        return self

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the (N, K) class probabilities of the rows of `X`, in the order of `classes_`."""
        check_is_fitted(self)
        inputs = self._validate_inputs(X, reset=False)
        if not sparse.issparse(inputs):
            return self.model_.probabilities(inputs)
        blocks = gen_batches(inputs.shape[0], MAX_SPARSE_CELLS // inputs.shape[1])
        return np.concatenate(
            [self.model_.probabilities(_convert_to_dense(inputs[rows])) for rows in blocks]
        )

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row of `X`."""
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the covering rate of the predictions on `y`: for plain labels, the accuracy."""
        return covering_rate_scorer(self, X, y, sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        arguments = cross_validation.find_cross_validation_arguments()
        if (y := arguments.get("y")) is not None:
            if arguments.get("method") == "predict_proba":
                cross_validation.validate_label_encoding(y)
            if not cross_validation.supports_default_splitter(y):
                tags.estimator_type = None  # check_cv then returns a KFold.
        return tags

    def _validate_inputs(self, X: Any, reset: bool) -> Any:
        """Return `X` as a numeric array or a CSR matrix."""
        return validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr",
            allow_nd=True,
            ensure_all_finite="allow-nan",
            ensure_min_samples=2 if reset else 1,
        )

    def _create_plan(self, dataset: Dataset) -> RunPlan:
        parameters = self.get_params()
        options = flatten_overrides(parameters.pop("options") or {})
        random_state = parameters.pop("random_state")
        if isinstance(random_state, np.random.RandomState):
            parameters["seed"] = random_state.randint(2**31 - 1)
        elif random_state is not None:
            parameters["seed"] = random_state
        overrides: dict[str, Any] = (
            {"validation": 0, "data": dataset} | flatten_overrides(parameters) | options
        )
        device = find_device(overrides.pop("device", "auto"))
        return RunPlan.create(overrides, *load_dataset(overrides), device)


def _convert_to_dense(inputs: Any) -> NDArray[Any]:
    if not sparse.issparse(inputs):
        return np.asarray(inputs)
    row_count, column_count = inputs.shape
    if row_count * column_count > MAX_SPARSE_CELLS:
        raise InputError(
            f"X is a sparse matrix of {row_count:,} rows × {column_count:,} columns, and fit "
            f"converts it to a dense one; the limit is {MAX_SPARSE_CELLS:,} cells. Reduce the "
            "columns with TruncatedSVD, or with the vectorizer's max_features."
        )
    return np.asarray(inputs.astype(np.float32).toarray())


def _build_split(
    inputs: NDArray[Any], y: Any, sample_weight: Any, verified: Any
) -> tuple[NDArray[Any], Split]:
    """Validate the arguments of `fit`, and return the class names and the training split."""
    row_count = len(inputs)
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=3)
    verified_names = {} if verified is None else targets.parse_verified_names(verified, row_count)
    classes, mask = targets.parse_candidates(y, verified_names.values())
    if len(mask) != row_count:
        raise InputError(f"X has {row_count:,} rows, and y has {len(mask):,}.")
    if len(classes) < 2:
        raise InputError(f"y has only the classes {classes.tolist()}, expected more than 1 class.")
    mask |= ~mask.any(1, keepdims=True)
    labels = None
    if verified_names:
        labels = targets.encode_verified_names(verified_names, classes, row_count)
        mask[labels >= 0] = labels[labels >= 0, None] == np.arange(len(classes))
    weights = targets.parse_sample_weight(sample_weight, row_count)
    return classes, Split(inputs, candidates=mask, verified=labels, weights=weights)


def _prepare_cpu_inference(model: Model) -> Model:
    """Move `model` to the CPU, uncompiled and in float32, as `load_model` would return it."""
    for network in model.modules():
        if isinstance(network, Network):
            network.autocast = network.compiled = False
    if isinstance(model.encoder, BackboneEncoder):
        model.encoder = replace(model.encoder, bfloat16=False)
    return model.cpu()
