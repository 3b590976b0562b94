"""Instance-dependent candidate sets: wrong labels that a model confuses with the true label.

The model is linear discriminant analysis on random ReLU features. It is solved in closed form in
float64, so there are no iterations that could amplify the rounding differences between thread
counts or processors until they change a set.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from wsl_core import Dataset, Division, Generated, cached
from wsl_datasets.generators import make_row_chunks, make_true_label_mask

Array = NDArray[Any]

CACHE_VERSION = 1
"""Increment this when the model changes."""
HIDDEN_UNITS = 512
POOLED_IMAGE_SIZE = 8
CATEGORY_EMBEDDING_COUNT = 256
SHRINKAGE = 1.0
"""Much less shrinkage fits better, but then noise determines an easy row's wrong-label ranking."""


def generate_instance_dependent_sets(
    dataset: Dataset, q: float, rng: Generator, options: object, division: Division
) -> Generated:
    """Sample each wrong label in proportion to its probability under a fitted model."""
    fit_mask = np.ones(len(dataset.train), bool)
    fit_mask[division.test] = False

    def write_logits(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, fit_and_predict_logits(dataset, fit_mask))

    test_key = [division.test.tobytes()] if len(division.test) else []
    cache_key = ("instance", dataset.name, dataset.origin, *test_key)
    logits = cached(cache_key, (CACHE_VERSION, dataset.fingerprint), write_logits, np.load)
    true_mask = make_true_label_mask(dataset)
    candidate_mask = true_mask.copy()
    for chunk in make_row_chunks(*candidate_mask.shape):
        probabilities = compute_flip_probabilities(logits[chunk], true_mask[chunk], q)
        candidate_mask[chunk] |= rng.random(probabilities.shape) < probabilities
    accuracy = np.mean((logits.argmax(1) == dataset.train.labels)[fit_mask])
    notes = (
        f"Wrong candidates come from a small model that fits {accuracy:.1%} of the true labels.",
        _describe_closest_pair(dataset, candidate_mask & ~true_mask),
    )
    return Generated(candidate_mask, notes=notes)


def _describe_closest_pair(dataset: Dataset, wrong_label_mask: Array) -> str:
    """Describe the ambiguity degree: the highest frequency of one wrong label within one class.

    Near 100%, the candidate sets barely distinguish the two classes.
    """
    labels = np.asarray(dataset.train.labels)
    by_class = ((wrong_label_mask[labels == k].mean(0), k) for k in np.unique(labels).tolist())
    frequencies, true_label = max(by_class, key=lambda pair: pair[0].max())
    return (
        f"The closest pair: {dataset.classes[frequencies.argmax()]} is a candidate in "
        f"{frequencies.max():.0%} of the rows of class {dataset.classes[true_label]}."
    )


def compute_flip_probabilities(logits: Array, true_mask: Array, q: float) -> Array:
    """Scale the (N, K) softmax over wrong labels to a row mean of `q`, then clip it at 1."""
    wrong_logits = np.where(true_mask, -np.inf, logits)
    weights = np.exp(wrong_logits - wrong_logits.max(1, keepdims=True))
    probabilities: Array = np.minimum(q * weights / weights.mean(1, keepdims=True), 1)
    return probabilities


def fit_and_predict_logits(dataset: Dataset, fit_mask: Array) -> Array:
    """Fit the model on the rows in `fit_mask`, and return (N, K) logits for all rows.

    The result does not depend on the run's seed.
    """
    labels, class_count = np.asarray(dataset.train.labels), len(dataset.classes)
    extract_features = _make_random_feature_extractor(dataset, fit_mask)
    chunks = make_row_chunks(len(labels), max(HIDDEN_UNITS, dataset.train.inputs[0].size))
    scatter = np.zeros((HIDDEN_UNITS, HIDDEN_UNITS))
    class_sums = np.zeros((class_count, HIDDEN_UNITS))
    for chunk in chunks:
        features = extract_features(chunk)[fit_mask[chunk]]
        chunk_labels = labels[chunk][fit_mask[chunk]]
        scatter += features.T @ features
        for label in np.unique(chunk_labels):
            class_sums[label] += features[chunk_labels == label].sum(0)
    class_sizes = np.bincount(labels[fit_mask], minlength=class_count)
    class_means = class_sums / np.maximum(class_sizes, 1)[:, None]
    row_count = class_sizes.sum()
    covariance = (scatter - class_means.T @ class_sums) / row_count  # Within classes.
    # Shrink more when there are too few rows to estimate the covariance.
    ridge = (SHRINKAGE + HIDDEN_UNITS / row_count) * covariance.trace() / HIDDEN_UNITS + 1e-6
    weights = np.linalg.solve(covariance + ridge * np.eye(HIDDEN_UNITS), class_means.T)
    bias = np.log(np.maximum(class_sizes, 1e-9)) - (class_means.T * weights).sum(0) / 2
    return np.concatenate([extract_features(chunk) @ weights + bias for chunk in chunks])


def _make_random_feature_extractor(dataset: Dataset, fit_mask: Array) -> Callable[[slice], Array]:
    """Return a function from a slice of rows to their (B, HIDDEN_UNITS) random ReLU features."""
    inputs, rng = dataset.train.inputs, np.random.default_rng(0)
    if inputs.ndim == 4:
        chunks = make_row_chunks(len(inputs), inputs[0].size)
        inputs = np.concatenate([_sum_pool_images(inputs[chunk]) for chunk in chunks])
    mean, scale = _compute_mean_and_inverse_std(inputs if fit_mask.all() else inputs[fit_mask])
    categorical_indices = [
        index for index, column in enumerate(dataset.columns or ()) if column.categories is not None
    ]
    scale[categorical_indices] = 0  # Category codes are unordered; they get random embeddings.
    weight_std = len(mean) ** -0.5
    weights = rng.normal(0, weight_std, (len(mean), HIDDEN_UNITS))
    bias = rng.normal(0, 0.5, HIDDEN_UNITS)
    embeddings = rng.normal(0, weight_std, (CATEGORY_EMBEDDING_COUNT, HIDDEN_UNITS))
    embedding_offsets = rng.integers(CATEGORY_EMBEDDING_COUNT, size=len(categorical_indices))

    def extract_features(chunk: slice) -> Array:
        preactivations = np.nan_to_num((inputs[chunk] - mean) * scale) @ weights + bias
        for column_index, offset in zip(categorical_indices, embedding_offsets, strict=True):
            codes = np.nan_to_num(inputs[chunk, column_index], nan=-1).astype(np.int64)
            preactivations += embeddings[(offset + codes) % CATEGORY_EMBEDDING_COUNT]
        features: Array = np.maximum(preactivations, 0)
        return features

    return extract_features


def _sum_pool_images(images: Array) -> Array:
    """Sum-pool (B, H, W, C) images to at most `POOLED_IMAGE_SIZE` a side, and flatten to (B, d)."""
    for axis in (1, 2):
        windows = np.array_split(images, min(POOLED_IMAGE_SIZE, images.shape[axis]), axis)
        images = np.stack([window.sum(axis, np.uint32) for window in windows], axis)
    return images.reshape(len(images), -1)


def _compute_mean_and_inverse_std(inputs: Array) -> tuple[Array, Array]:
    """Return each column's mean and 1 / std, ignoring NaN. A constant column's 1 / std is 0."""
    chunks = [inputs[chunk] for chunk in make_row_chunks(*inputs.shape)]
    value_counts = np.maximum(sum((~np.isnan(chunk)).sum(0) for chunk in chunks), 1)
    mean = sum(np.nansum(chunk, 0, np.float64) for chunk in chunks) / value_counts
    std = np.sqrt(sum(np.nansum((chunk - mean) ** 2, 0) for chunk in chunks) / value_counts)
    return mean, 1 / np.where(std > 1e-9 * np.abs(mean), std, np.inf)
