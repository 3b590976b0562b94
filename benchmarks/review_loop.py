"""Compare the accuracy gained from `labels --review N` with that from N random rows.

python benchmarks/review_loop.py DIR    # DIR contains lost.mat and MSRCv2.mat

The reviewer is simulated: every verified label is the true label. Label accuracy is that of
`wsl labels` on all training rows, reviewed ones included. Test accuracy is on 20% of the rows.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.io import loadmat
from sklearn.datasets import load_digits

import wsl_core

FILE_NAMES = {"lost": "lost.mat", "msrcv2": "MSRCv2.mat"}
DATASET_NAMES = (*FILE_NAMES, "noisy-digits")
TEST_FRACTION = 0.2
NOISE_RATE = 0.2


def load_arrays(name, data_directory, rng):
    """Return (N, d) features, (N,) true labels and the (N, K) candidate mask."""
    if name in FILE_NAMES:
        arrays = loadmat(data_directory / FILE_NAMES[name], spmatrix=False)
        true_mask, candidate_mask = (
            arrays[k].toarray().T > 0 for k in ("target", "partial_target")
        )
        return arrays["data"], true_mask.argmax(1), candidate_mask
    features, labels = load_digits(return_X_y=True)
    offsets = rng.integers(1, 10, len(labels)) * (rng.random(len(labels)) < NOISE_RATE)
    return features, labels, np.eye(10, dtype=bool)[(labels + offsets) % 10]


def build_dataset(name, data_directory, rng):
    """Split the rows at random. Classes and training rows are named by their indices."""
    features, labels, candidate_mask = load_arrays(name, data_directory, rng)
    rows = wsl_core.Split(features, labels, candidate_mask)
    test, train = np.split(rng.permutation(len(labels)), [round(TEST_FRACTION * len(labels))])
    classes = tuple(map(str, range(candidate_mask.shape[1])))
    return wsl_core.Dataset(name, classes, rows.take(train), rows.take(test))


def train_and_score(dataset, verified_rows, seed, output_directory):
    """Return the label accuracy and the test accuracy in percent, given `verified_rows`."""
    true_labels, verified = dataset.train.labels, None
    if len(verified_rows):
        verified = pa.table({"id": verified_rows, "verified": true_labels[verified_rows]})
    result = wsl_core.run(data=dataset, verified=verified, seed=seed, out=output_directory)
    inferred = np.array(wsl_core.labels(result)["label"].to_pylist(), int)
    return 100 * np.array([(inferred == true_labels).mean(), result.test_accuracy])


def measure_gains(name, data_directory, review_counts, seed):
    """Return the initial accuracies, and their gains by (review count, strategy, metric)."""
    rng = np.random.default_rng(seed)
    dataset = build_dataset(name, data_directory, rng)
    with tempfile.TemporaryDirectory() as directory:
        initial = train_and_score(dataset, [], seed, initial_run := Path(directory, "initial"))
        review = wsl_core.labels(initial_run, review=max(review_counts), data=dataset)
        orders = {
            "reviewed": np.array(review["id"].to_pylist(), int),
            "random": rng.permutation(len(dataset.train)),
        }
        scores = [
            [
                train_and_score(dataset, rows[:count], seed, Path(directory, f"{strategy}{count}"))
                for strategy, rows in orders.items()
            ]
            for count in review_counts
        ]
    return initial, np.array(scores) - initial


def print_summary(name, review_counts, initial, gains):
    """Print the means and standard errors of the results of `measure_gains`, stacked by seed."""
    means, errors = gains.mean(0), gains.std(0, ddof=1) / np.sqrt(len(gains))
    for metric_index, metric in enumerate(("label accuracy", "test accuracy")):
        for count_index, count in enumerate(review_counts):
            index = count_index, slice(None), metric_index
            reviewed, random = map("{:+.2f} ± {:.2f}".format, means[index], errors[index])
            print(
                f"{name:13}{metric:15}{initial[:, metric_index].mean():5.1f}  N={count:<4}"
                f"reviewed {reviewed}  random {random}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--data", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--review", nargs="+", type=int, default=[30, 100], metavar="N")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=8, help="The number of splits, from 2.")
    arguments = parser.parse_args()
    for name in arguments.data:
        results = [
            measure_gains(name, arguments.data_directory, arguments.review, seed)
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        ]
        print_summary(name, arguments.review, *map(np.array, zip(*results, strict=True)))
