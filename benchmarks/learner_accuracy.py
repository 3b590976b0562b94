"""Measure the accuracy and calibration of the default learner, through the public API.

python benchmarks/learner_accuracy.py DIR [SECTION ...]

DIR contains lost.mat, MSRCv2.mat and BirdSong.mat. The sections are real, digits, suspect and
mixed. Seeds start at 100; the learner was developed on lower ones. Calibration error is computed
with 10 equal-width bins, on the rows of all seeds together.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.sparse import csr_array
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier

import wsl_core
from wsl_core import Column, Dataset, Split
from wsl_datasets import digits

FIRST_SEED = 100
MISS_RATE = 0.08
MIXED_ROW_COUNT = 2500
DIGITS_SETTINGS = {
    "noisy": {"q": 0.3, "noisy": {"rate": 0.3}},
    "longtail": {"q": 0.3, "longtail": {"ratio": 20}},
    "instance": {"q": 0.2},
    "complementary": {},
    "semi": {"semi": {"per_class": 3}},
}


def split_dataset(split, rng, test_fraction, columns=None):
    order, test_count = rng.permutation(len(split)), round(test_fraction * len(split))
    train = split.take(order[test_count:])
    classes = tuple(f"c{index}" for index in range(split.candidates.shape[1]))
    return Dataset("table", classes, train, split.take(order[:test_count]), columns=columns)


def load_real_dataset(path, seed, miss_rate=0.0):
    """Return a random 90/10 split, with the true class removed from `miss_rate` of the sets."""
    mat, rng = loadmat(path, spmatrix=False), np.random.default_rng(seed)
    mask, targets = (csr_array(mat[key]).toarray().T > 0 for key in ("partial_target", "target"))
    labels, class_count = targets.argmax(1), mask.shape[1]
    mask[rng.random(len(mask))[:, None] < miss_rate * targets] = False
    empty_rows = np.flatnonzero(~mask.any(1))
    offsets = rng.integers(1, class_count, len(empty_rows))
    mask[empty_rows, (labels[empty_rows] + offsets) % class_count] = True
    return split_dataset(Split(mat["data"].astype(np.float32), labels, mask), rng, 0.1)


def make_mixed_dataset(name, seed):
    """Return a synthetic table with categories, a day number and 10% missing cells, at q = 0.3."""
    rng = np.random.default_rng(seed)
    numbers, response = make_friedman1(MIXED_ROW_COUNT, 15, noise=0.5, random_state=seed)
    region, product = rng.integers(8, size=len(numbers)), rng.integers(30, size=len(numbers))
    day = rng.integers(18_000, 20_000, len(numbers))
    if name == "rules":
        conditions = [
            (region < 3) & (numbers[:, 0] > 0.4),
            (numbers[:, 1] > 0.5) ^ (day > 19_200),
            product % 3 == 0,
        ]
        labels = np.select(conditions, [0, 1, 2], 3)
    else:
        response += rng.normal(0, 3, 8)[region] + rng.normal(0, 2, 30)[product] + day / 300
        labels = np.searchsorted(np.quantile(response, [0.25, 0.5, 0.75]), response)
    inputs = np.column_stack([region, product, day, numbers]).astype(np.float32)
    inputs[rng.random(inputs.shape) < 0.1] = np.nan
    columns = [Column(f"x{index}") for index in range(inputs.shape[1])]
    for index, size in enumerate((8, 30)):
        columns[index] = Column(f"x{index}", tuple(f"v{value}" for value in range(size)))
    mask = np.eye(4, dtype=bool)[labels] | (rng.random((len(labels), 4)) < 0.3)
    return split_dataset(Split(inputs, labels, mask), rng, 0.3, tuple(columns))


def run_default(dataset, seed, **settings):
    """Train with default options, and return per-row outcomes of `labels` and of prediction."""
    with tempfile.TemporaryDirectory() as output_directory:
        result = wsl_core.run(**{"data": dataset} | settings, seed=seed, out=output_directory)
        table = wsl_core.labels(result).to_pydict()
        model = wsl_core.load_model(result)
    probabilities = model.probabilities(dataset.test.inputs, dataset.columns)
    label_by_id = dict(zip(dataset.train.names, dataset.train.labels, strict=True))
    true_names = [dataset.classes[label_by_id[row_id]] for row_id in table["id"]]
    # `labels` lists no candidates for an unlabeled row.
    candidate_sets = [names or dataset.classes for names in table["candidates"]]
    return {
        "test_correct": probabilities.argmax(1) == dataset.test.labels,
        "test_confidence": probabilities.max(1),
        "label_correct": np.equal(table["label"], true_names),
        "label_confidence": np.array(table["confidence"]),
        "suspect": np.array(table["suspect"]),
        "missed": np.array(
            [name not in names for name, names in zip(true_names, candidate_sets, strict=True)]
        ),
    }


def compute_calibration_error(confidence, is_correct):
    bins = np.minimum((10 * confidence).astype(int), 9)
    return np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(bins)


def measure_setting(title, make_dataset, seed_count, **settings):
    """Print one table row, for the datasets that `make_dataset(seed)` returns."""
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    runs = [run_default(make_dataset(seed), seed, **settings) for seed in seeds]
    accuracies = [100 * run["test_correct"].mean() for run in runs]
    pooled = {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}
    cells = [
        title,
        str(seed_count),
        f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}",
    ]
    cells.append(f"{100 * pooled['label_correct'].mean():.1f}")
    for prefix in ("test", "label"):
        error = compute_calibration_error(
            pooled[f"{prefix}_confidence"], pooled[f"{prefix}_correct"]
        )
        cells.append(f"{error:.3f}")
    suspect, missed = pooled["suspect"], pooled["missed"]
    f1_score = 2 * (suspect & missed).sum() / max(suspect.sum() + missed.sum(), 1)
    cells += [f"{100 * suspect.mean():.1f}", f"{f1_score:.2f}" if missed.mean() > 0.01 else ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_digits(title, **settings):
    measure_setting(title, lambda _: digits.load_dataset(None, None), 3, data="digits", **settings)


def measure_boosting(name, seed_count):
    """Print the test accuracy of gradient boosting on the rows with one candidate."""
    accuracies = []
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        dataset = make_mixed_dataset(name, seed)
        train, test = dataset.train, dataset.test
        is_unambiguous = train.candidates.sum(1) == 1
        model = HistGradientBoostingClassifier(categorical_features=[0, 1], random_state=seed)
        model.fit(train.inputs[is_unambiguous], train.candidates[is_unambiguous].argmax(1))
        accuracies.append(100 * model.score(test.inputs, test.labels))
    accuracy = f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"
    print(f"| mixed {name}: HistGradientBoosting | {seed_count} | {accuracy} | | | | | |")


if __name__ == "__main__":
    os.environ["WSL_TENSORBOARD"] = "0"
    data_directory = Path(sys.argv[1])
    sections = sys.argv[2:] or ("real", "digits", "suspect", "mixed")
    print(
        "| data | seeds | test accuracy | label accuracy | predict ECE | labels ECE | % suspect "
        f"| suspect F1 |\n|{'---|' * 8}"
    )
    if "real" in sections:
        for name in ("lost", "MSRCv2", "BirdSong"):
            measure_setting(name, partial(load_real_dataset, data_directory / f"{name}.mat"), 10)
    if "digits" in sections:
        for name, settings in DIGITS_SETTINGS.items():
            measure_digits(f"digits, {name}", candidates=name, **settings)
    if "suspect" in sections:
        measure_digits("digits, 8% misses", candidates="noisy", q=0.3, noisy={"rate": MISS_RATE})
        load = partial(load_real_dataset, data_directory / "lost.mat", miss_rate=MISS_RATE)
        measure_setting("lost, 8% misses", load, 10)
    if "mixed" in sections:
        for name in ("rules", "additive"):
            measure_setting(f"mixed {name}", partial(make_mixed_dataset, name), 3)
            measure_boosting(name, 3)
