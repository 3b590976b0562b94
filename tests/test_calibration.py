"""The calibration of neural runs, which uses no true label and changes no weight."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import wsl_core
from bench_utils import patch_workers_in_process
from utils import StopAfter, has_same_weights, make_blobs, make_plan
from wsl_core import Dataset, Split
from wsl_core.experiment import calibration, pipeline, reference_model

SETTINGS = {"algo": "proden", "epochs": 30, "batch_size": 32, "lr": 0.02, "validation": 0}
SETTINGS["mlp"] = {"width": 64, "dropout": 0}


def make_overlapping_classes(row_count=400, separation=1.7):
    """Build 3 Gaussian classes that overlap, in enough dimensions for an MLP to memorize them."""
    rng = np.random.default_rng(0)

    def make_split(size):
        labels = np.arange(size) % 3
        inputs = separation * np.eye(10)[labels] + rng.normal(size=(size, 10))
        return Split(inputs, labels, np.eye(3, dtype=bool)[labels] | (rng.random((size, 3)) < 0.4))

    return Dataset("overlapping", ("a", "b", "c"), make_split(row_count), make_split(1000))


def replace_training_split(dataset, **arrays):
    return replace(dataset, train=replace(dataset.train, **arrays))


def fit_pipeline(dataset, **settings):
    return pipeline.Pipeline(make_plan(data=dataset, **SETTINGS | settings)).fit()


@pytest.fixture(scope="module")
def calibrated_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated") / "run"
    return wsl_core.run(data=make_overlapping_classes(), out=directory, **SETTINGS)


def test_calibration_reduces_overconfidence_and_keeps_weights_and_labels(
    calibrated_run, monkeypatch
):
    dataset = make_overlapping_classes()
    monkeypatch.setattr(pipeline, "MIN_STEP_COUNT", 10**6)
    runs = calibrated_run, wsl_core.run(data=dataset, out="uncalibrated", **SETTINGS)
    assert has_same_weights(*runs)
    tables = [wsl_core.labels(run) for run in runs]
    assert tables[0]["label"] == tables[1]["label"]

    is_correct = tables[0]["label"].to_numpy() == np.take(dataset.classes, dataset.train.labels)
    gaps = [table["confidence"].to_numpy().mean() - is_correct.mean() for table in tables]
    assert abs(gaps[0]) < 0.7 * gaps[1]
    outputs = [wsl_core.load_model(run).probabilities(dataset.test.inputs) for run in runs]
    assert np.array_equal(outputs[0].argmax(1), outputs[1].argmax(1))
    gaps = [output.max(1).mean() - calibrated_run.test_accuracy for output in outputs]
    assert abs(gaps[0]) < gaps[1] / 2


def test_forward_and_probabilities_apply_the_stored_temperature(calibrated_run):
    model, split = wsl_core.load_model(calibrated_run), make_overlapping_classes().test
    encoded = model.encoder.encode(split, None)
    expected = torch.from_numpy(model.predictor.predict_logits(encoded)) / model.temperature
    assert model.temperature > 1
    torch.testing.assert_close(model(torch.from_numpy(encoded).float()), expected)
    np.testing.assert_allclose(model.probabilities(split.inputs), expected.softmax(1), atol=1e-6)


def test_resumed_run_without_true_labels_or_test_rows_has_identical_outputs(calibrated_run):
    dataset = replace(replace_training_split(make_overlapping_classes(), labels=None), test=None)
    with pytest.raises(KeyboardInterrupt):
        wsl_core.run(data=dataset, out="resumed", monitor=StopAfter(1), **SETTINGS)
    resumed = wsl_core.run(data=dataset, out="resumed", **SETTINGS)
    assert wsl_core.labels(resumed) == wsl_core.labels(calibrated_run)
    temperatures = {wsl_core.load_model(run).temperature for run in (resumed, calibrated_run)}
    assert len(temperatures) == 1


@pytest.mark.parametrize("has_plain_labels", [False, True])
def test_memorized_wrong_sets_are_suspect_and_verified_rows_are_certain(has_plain_labels):
    dataset = make_overlapping_classes(200, separation=6)
    labels, verified = dataset.train.labels, np.full(200, -1)
    mask = np.eye(3, dtype=bool)[labels]
    if not has_plain_labels:
        mask[100:] = dataset.train.candidates[100:]
    mask[:30] = np.eye(3, dtype=bool)[(labels[:30] + np.repeat([1, 2], 15)) % 3]
    verified[-1] = labels[-1]
    mask[-1] = np.arange(3) == labels[-1]
    dataset = replace_training_split(dataset, candidates=mask, verified=verified)
    table = wsl_core.labels(wsl_core.run(data=dataset, **SETTINGS))
    suspects = np.flatnonzero(table["suspect"])
    assert suspects.max() < 30
    assert len(suspects) >= 27 or not has_plain_labels
    assert (table["suspect_score"].to_numpy().argsort()[-30:] < 30).mean() > 0.9
    assert (table["label"] == table["suggested"]) == has_plain_labels
    suggested = table["suggested"].to_numpy()[suspects]
    assert np.array_equal(suggested, np.take(dataset.classes, labels[suspects]))
    assert table["confidence"][-1].as_py() == 1


def test_images_are_calibrated_from_a_sample_of_network_features_and_validation_rows(monkeypatch):
    monkeypatch.setattr(reference_model, "MIN_SAMPLE_SIZE", 40)
    monkeypatch.setattr(calibration, "MIN_VALIDATION_ROW_COUNT", 10)
    dataset = make_blobs(100, shape=(16, 16, 1))
    output = fit_pipeline(dataset, backbone="mlp", epochs=10, batch_size=16, validation=0.2)
    is_correct = output.labels.labels == dataset.train.labels
    assert output.labels.confidence.mean() == pytest.approx(is_correct.mean(), abs=0.1)
    assert output.model.temperature != 1


def test_unavailable_reference_learner_gives_a_note_and_an_uncalibrated_model(monkeypatch):
    monkeypatch.setattr(reference_model, "REFERENCE_LEARNER", "missing")
    output = fit_pipeline(make_blobs(), epochs=25)
    assert output.model.temperature == 1
    assert any(note.startswith("Confidence is not calibrated") for note in output.notes)


@pytest.mark.parametrize("expected", [0.5, 1, 3])
def test_find_temperature_recovers_a_known_temperature(expected):
    logits = 3 * torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    targets = (logits / expected).softmax(1).amax(1)
    actual = calibration.find_temperature(logits.numpy(), targets.numpy())
    assert actual == pytest.approx(expected, rel=0.02)


def test_benchmark_runs_are_not_calibrated_unless_requested(monkeypatch):
    patch_workers_in_process(monkeypatch)
    monkeypatch.setattr(pipeline, "MIN_STEP_COUNT", 1)
    temperatures = []
    for out, settings in (("default", {}), ("requested", {"calibrate": True})):
        wsl_core.bench(algo="cc", data=make_blobs(), epochs=1, out=out, **settings)
        (path,) = Path(out).glob("*/result.json")
        temperatures.append(wsl_core.load_model(path.parent).temperature)
    assert temperatures[0] == 1 != temperatures[1]
