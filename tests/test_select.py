"""Epoch selection on validation rows, and PLENCH's splits."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from utils import StopAfter, has_same_weights, make_blobs, make_plan, read_metrics, run_training
from wsl_core import InputError, load_report
from wsl_core.config.schema import CRITERION_METRICS, OPTIMISTIC_SCORES_NOTE
from wsl_core.experiment import checkpoint

CC_SETTINGS = {"algo": "cc", "epochs": 8, "validation": 0.3, "lr": 0.03, "schedule": "constant"}


def make_unlearnable_dataset(label_seed=0):
    """Build a dataset with random inputs, on which the best epoch is rarely the last."""
    data = make_blobs(row_count=90, class_count=6, q=0.3)
    inputs = np.random.default_rng(0).normal(size=data.train.inputs.shape)
    rng = np.random.default_rng(label_seed)
    true_labels = np.array([rng.choice(np.flatnonzero(row)) for row in data.train.candidates])
    test = replace(data.test, labels=rng.integers(6, size=30), candidates=None)
    return replace(data, train=replace(data.train, inputs=inputs, labels=true_labels), test=test)


@pytest.mark.parametrize("select", CRITERION_METRICS)
def test_run_keeps_the_metrics_and_weights_of_the_best_epoch(select):
    result = run_training(make_unlearnable_dataset(), select=select, **CC_SETTINGS)
    best = max(
        reversed(read_metrics(result.folder)), key=lambda record: record[CRITERION_METRICS[select]]
    )
    assert (result.chosen_epoch, result.test_accuracy) == (best["epoch"], best["test_accuracy"])
    assert has_same_weights(
        result.folder,
        run_training(make_unlearnable_dataset(), **CC_SETTINGS | {"epochs": best["epoch"]}).folder,
    )


def test_a_resumed_run_keeps_a_best_epoch_from_before_the_interruption(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    settings = CC_SETTINGS | {"select": "approximated-accuracy"}
    uninterrupted = run_training(make_unlearnable_dataset(), out="uninterrupted", **settings)
    assert uninterrupted.chosen_epoch < 7
    with pytest.raises(KeyboardInterrupt):
        run_training(make_unlearnable_dataset(), monitor=StopAfter(7), **settings)
    resumed = run_training(make_unlearnable_dataset(), **settings)
    assert resumed.chosen_epoch == uninterrupted.chosen_epoch
    assert has_same_weights(resumed.folder, uninterrupted.folder)


@pytest.mark.parametrize("select", ["covering-rate", "approximated-accuracy"])
def test_true_labels_do_not_affect_epoch_selection(select):
    first, second = (
        run_training(make_unlearnable_dataset(seed), select=select, **CC_SETTINGS)
        for seed in (0, 1)
    )
    assert first.folder != second.folder
    assert first.chosen_epoch == second.chosen_epoch
    assert has_same_weights(first.folder, second.folder)


def test_the_oracle_needs_true_labels():
    data = make_blobs()
    with pytest.raises(InputError, match="needs validation rows with a true label"):
        run_training(replace(data, train=replace(data.train, labels=None)), select="oracle")


def test_cli_accepts_a_selection_criterion(wsl):
    process = wsl("run --algo cc --q 0.3 --backbone mlp --epochs 1 --select oracle --json")
    assert json.loads(process.stdout)["oracle_accuracy"] > 0


def test_plench_split_matches_the_reference_shuffles():
    data = replace(make_blobs(row_count=203), test=None)
    problem = make_plan(data=data, split="plench", test=0.1, validation=0.1, seed=3).problem
    seed, row_indices = int(hashlib.md5(b"(3,)").hexdigest(), 16) % 2**31, list(range(203))
    np.random.RandomState(seed).shuffle(row_indices)
    non_test_indices = row_indices[:182]
    np.random.RandomState(seed).shuffle(non_test_indices)
    assert list(problem.test_indices) == sorted(row_indices[182:])
    assert list(problem.validation_indices) == sorted(non_test_indices[:18])


@pytest.mark.parametrize("missing_labels", [np.full(30, -1), None])
def test_unlabeled_test_split_falls_back_to_validation_rows(missing_labels):
    data = make_blobs()
    data = replace(data, test=replace(data.test, labels=missing_labels, candidates=None))
    data_metadata = make_plan(data=data, validation=0.2).metadata["data"]
    assert data_metadata["labelled_test_rows"] == 0 < data_metadata["test_rows"]
    assert "measured on the 14 " in data_metadata["notes"][0]
    result = run_training(data, algo="cc", select="oracle")
    assert (result.test_accuracy, result.notes) == (
        result.oracle_accuracy,
        (OPTIMISTIC_SCORES_NOTE,),
    )
    assert load_report(result.folder).render("md").count(OPTIMISTIC_SCORES_NOTE) == 1
    assert not run_training(data, algo="cc", validation=0.2).notes
    assert not run_training(algo="cc", select="oracle").notes
