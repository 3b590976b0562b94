"""Tests `split=hashed`, and the accounting of test rows that overlap with training rows."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from utils import make_plan, run_training
from wsl_core import Dataset, Split
from wsl_core.config.schema import HoldoutConfig
from wsl_core.data.duplicates import hash_inputs
from wsl_core.data.splits import split_rows


def make_split(inputs, labels=None, ids=None):
    labels = np.arange(len(inputs)) % 3 if labels is None else labels
    ids = None if ids is None else np.array(list(map(str, ids)), object)
    return Split(inputs, labels, np.eye(3, dtype=bool)[labels], ids)


def make_dataset(train, test=None):
    return Dataset("rows", ("a", "b", "c"), train, test)


def make_inputs(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 5))


def assign_rows(split, seed=0, validation=0.2, test=0.0):
    """Return 0, 1 or 2 for each training, validation or test row."""
    holdout = HoldoutConfig(validation=validation, test=test, split="hashed")
    assignments = np.empty(len(split), int)
    for value, indices in enumerate(split_rows(make_dataset(split), holdout, seed)):
        assignments[indices] = value
    return assignments


@pytest.mark.parametrize("seed", range(3))
def test_rows_linked_by_id_or_inputs_stay_together(seed):
    # In each triple, the first two rows share an id, and the last two have identical inputs.
    inputs, ids = make_inputs(300), np.arange(300)
    inputs[2::3], ids[1::3] = inputs[1::3], ids[::3]
    triples = assign_rows(make_split(inputs, ids=ids), seed, test=0.2).reshape(-1, 3)
    assert (triples == triples[:, :1]).all()
    assert set(triples[:, 0]) == {0, 1, 2}


def test_identical_images_stay_together():
    images = np.random.default_rng(0).integers(256, size=(40, 3, 3, 1), dtype=np.uint8)
    first, second = assign_rows(make_split(np.concatenate([images, images]))).reshape(2, -1)
    assert first.any()
    assert first.tolist() == second.tolist()


def test_empty_ids_do_not_form_a_group():
    assert 18 <= assign_rows(make_split(make_inputs(100), ids=[""] * 100)).sum() <= 23


def test_input_hash_compares_values_and_not_bit_patterns():
    hashes = hash_inputs(np.array([[0.0, np.nan], [-0.0, -np.nan], [np.nan, 0.0]], order="F"))
    assert hashes[0] == hashes[1] != hashes[2]
    binary_rows = np.arange(2**16)[:, None] >> np.arange(16) & 1
    assert len(np.unique(hash_inputs(binary_rows))) == 2**16


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.integers(30, 1500), st.integers(1, 700), st.integers(0, 1000))
def test_appended_rows_keep_assignments_and_fraction(row_count, appended_count, seed):
    split = make_split(make_inputs(row_count + appended_count))
    before = assign_rows(split.take(np.arange(row_count)), seed, test=0.2)
    assert before.tolist() == assign_rows(split, seed, test=0.2)[:row_count].tolist()
    assert (before == 2).sum() == pytest.approx(0.2 * row_count, abs=0.02 * row_count + 2)


def test_seed_changes_the_split():
    first, second = (assign_rows(make_split(make_inputs(1000)), seed) for seed in range(2))
    assert (first & second).sum() < 70


@pytest.mark.parametrize("row_count", [4, 7, 12, 40])
def test_small_table_has_validation_rows_and_trains_on_every_class(row_count):
    labels = np.arange(row_count) % 2
    labels[-1] = 2
    for seed in range(30):
        assignments = assign_rows(make_split(make_inputs(row_count), labels), seed, 0.1)
        assert assignments.any()
        assert set(labels[assignments == 0]) == {0, 1, 2}


def test_true_labels_do_not_affect_a_split_with_candidate_sets():
    split = make_split(make_inputs(30))
    unlabeled = Split(split.inputs, np.arange(30) // 10, split.candidates)
    for seed in range(10):
        assert assign_rows(split, seed).tolist() == assign_rows(unlabeled, seed).tolist()


def test_impossible_holdout_is_reported():
    problem = make_plan(data=make_dataset(make_split(make_inputs(3)))).problem
    assert len(problem.train_indices) == 3
    assert "validation=0.1 holds out no rows" in problem.notes[0]


@pytest.mark.parametrize("columns", [[0, 1], [0] * 12])
def test_categorical_table_trains_on_every_combination(columns):
    inputs = np.random.default_rng(0).integers(4, size=(600, 2))[:, columns]
    assignments = assign_rows(make_split(inputs))
    assert 108 <= assignments.sum() <= 133
    assert len(np.unique(inputs[assignments == 0], axis=0)) == len(np.unique(inputs, axis=0))


def test_shared_ids_are_excluded_and_duplicates_are_counted():
    train = make_split(make_inputs(30), ids=[f"r{row}" for row in range(30)])
    inputs = np.concatenate([make_inputs(7, seed=1), train.inputs[:3]])
    test = make_split(inputs, ids=[f"r{row}" for row in range(26, 36)])
    run_training(make_dataset(train, test), algo="cc", epochs=1, out="run")
    result = json.loads(Path("run/result.json").read_text())
    assert (result["excluded_test_rows"], result["duplicate_test_rows"]) == (4, 3)
    data = json.loads(Path("run/config.json").read_text())["data"]
    assert data["labelled_test_rows"] == 6
    assert "4 test rows with the id" in data["notes"][0]
    assert "3 of 6 test rows" in data["notes"][1]


def test_row_numbers_are_shared_ids_only_with_identical_inputs():
    train, inputs = make_split(make_inputs(30), ids=range(1, 31)), make_inputs(9, seed=1)
    inputs[:2] = train.inputs[:2]
    problem = make_plan(data=make_dataset(train, make_split(inputs, ids=range(1, 10)))).problem
    assert problem.evaluation_rows.indices.tolist() == list(range(2, 9))
