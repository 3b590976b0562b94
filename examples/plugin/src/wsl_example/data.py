"""A dataset and a generator of candidate sets."""

import numpy as np
from numpy.typing import NDArray

from wsl_core import Dataset, Source, Split


def generate_spirals(source: Source, options: object) -> Dataset:
    """Generate 1,000 training points and 500 test points on five noisy spiral arms."""
    rng = np.random.default_rng(0)
    labels, radius = np.arange(1500) % 5, rng.uniform(0.2, 1, 1500)
    angle = 2 * np.pi * labels / 5 + 4 * radius + rng.normal(0, 0.15, 1500)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    train, test = Split(points[:1000], labels[:1000]), Split(points[1000:], labels[1000:])
    return Dataset("spirals", tuple("abcde"), train, test, origin="a formula")


def generate_neighbor_candidates(
    dataset: Dataset, q: float, rng: np.random.Generator, options: object
) -> NDArray[np.bool_]:
    """Return an (N, K) mask of the true label, and of each adjacent class with probability q."""
    is_true_label = np.asarray(dataset.train.labels)[:, None] == np.arange(len(dataset.classes))
    is_adjacent = np.roll(is_true_label, 1, axis=1) | np.roll(is_true_label, -1, axis=1)
    return is_true_label | (is_adjacent & (rng.random(is_true_label.shape) < q))
