"""The learner, recipe and tracker hooks, through an installed third-party plugin."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import wsl_core
from bench_utils import patch_workers_in_process
from utils import StopAfter, make_blobs, make_image_blobs, read_metrics, run_training
from wsl_core import InputError, PartialLabelClassifier, TrainingError

LEARNER_SOURCE = """
from dataclasses import dataclass
import numpy as np
from wsl_core import InputError, Learner, LearnerSpec, Predictor, option

@dataclass(frozen=True)
class Options:
    scale: float = option(1.0, "Multiplies the logits.")
    mode: str = option("valid", "Selects a simulated error.")

@dataclass
class Centroids(Predictor):
    centers: np.ndarray
    scale: float

    def predict_logits(self, inputs):
        rows = inputs.reshape(len(inputs), 1, -1).astype(float)
        return -self.scale * ((rows - self.centers) ** 2).mean(2)

    def get_state(self):
        return {"centers": self.centers}, {"scale": self.scale}

    @classmethod
    def from_state(cls, arrays, metadata):
        return cls(arrays["centers"], metadata["scale"])

class NearestCentroid(Learner):
    def prepare(self, inputs, supervision):
        if self.options.mode == "reject":
            raise InputError("The inputs are unsuitable.")

    def fit(self, inputs, supervision):
        weights = supervision.candidate_mask / supervision.candidate_mask.sum(1, keepdims=True)
        centers = weights.T @ inputs.reshape(len(inputs), -1) / weights.sum(0)[:, None]
        self.notes = [f"Fitted {len(inputs)} rows."]
        if self.options.mode == "none":
            return None
        return Centroids(centers[: 2 if self.options.mode == "shape" else None], self.options.scale)

@hookimpl
def wsl_learners():
    return [
        LearnerSpec(
            name="centroid",
            summary="",
            target="external:NearestCentroid",
            predictor="external:Centroids",
            options=Options,
            space={"centroid.scale": (0.5, 2, 4)},
        )
    ]
"""
RECIPE_SOURCE = """
from wsl_core import RecipeSpec, Share

def build_settings(stats, options):
    return {"backbone": "mlp", "epochs": stats.class_count + 1, "warmup": Share(0.5)} | %r

@hookimpl
def wsl_recipes():
    return [RecipeSpec(name="short", summary="", target="external:build_settings", extends="quick")]
"""
TRACKER_SOURCE = """
events = []

@hookimpl
def wsl_run_start(metadata, epochs_done):
    events.append(("start", metadata["settings"]["algo"], epochs_done))
    metadata["settings"].clear()

@hookimpl
def wsl_run_end(run_directory, result):
    events.append(("end", result and result.status, (run_directory / "result.json").exists()))
"""


@pytest.mark.parametrize("make_data", [make_blobs, make_image_blobs])
def test_learner_run_is_stored_and_reloaded(install_plugin, make_data, wsl):
    install_plugin(LEARNER_SOURCE)
    data = make_data()
    result = wsl_core.run(
        algo="centroid", data=data, centroid={"scale": 3}, validation=0.2, split="random"
    )
    assert (result.epochs, result.notes) == (0, ("Fitted 52 rows.",))
    assert (result.test_accuracy, result.covering_rate, result.label_accuracy) == (1, 1, 1)
    model = wsl_core.load_model(result)
    assert model.predictor.scale == 3
    probabilities = model.probabilities(data.test.inputs)
    assert (probabilities.argmax(1) == data.test.labels).all()
    x = torch.tensor(data.test.inputs)
    logits = model(x.permute(0, 3, 1, 2) / 255 if x.ndim == 4 else x.float())
    np.testing.assert_allclose(logits.softmax(1), probabilities, atol=1e-5)
    assert len(wsl_core.labels(result)) == len(data.train)
    assert "centroid" in wsl("report --format html", result.folder).stdout


def test_learner_works_in_the_estimator_without_writing_files(install_plugin):
    install_plugin(LEARNER_SOURCE)
    train, files = make_blobs().train, set(Path().rglob("*.json"))
    model = PartialLabelClassifier("centroid").fit(train.inputs, y=train.candidates)
    assert (model.labels_ == train.labels).all()
    assert set(Path().rglob("*.json")) == files


def test_grid_gives_neural_settings_to_algorithms_only(install_plugin, monkeypatch, wsl):
    install_plugin(LEARNER_SOURCE)
    patch_workers_in_process(monkeypatch)
    result = wsl_core.bench(
        algo=["cc", "centroid"], data=make_blobs(), epochs=2, backbone="mlp", trials=2, seeds=1
    )
    assert result.failures == {}
    runs = [json.loads(path.read_text()) for path in result.folder.glob("*/result.json")]
    expected = [("cc", 2), ("cc", 2), ("centroid", 0), ("centroid", 0)]
    assert sorted((run["algorithm"], run["epochs"]) for run in runs) == expected
    assert "centroid" in result.report.render("md")
    assert "centroid.scale" in wsl("list centroid").stdout


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"epochs": 3}, InputError, "epochs applies to neural algorithms only"),
        ({"backbone": "mlp"}, InputError, "backbone has no effect on the learner centroid"),
        ({"centroid.mode": "reject"}, InputError, "unsuitable"),
        ({"centroid.mode": "none"}, TrainingError, "fit returned NoneType, not a Predictor"),
        ({"centroid.mode": "shape"}, TrainingError, r"must return shape \(2, 3\).*got \(2, 2\)"),
    ],
)
def test_learner_errors_name_their_cause(install_plugin, settings, error, message):
    install_plugin(LEARNER_SOURCE)
    with pytest.raises(error, match=message):
        wsl_core.run(algo="centroid", data=make_blobs(), out="run", **settings)
    assert Path("run").exists() == (error is TrainingError)


def test_recipe_sets_defaults_and_inherits_presets(install_plugin):
    install_plugin(RECIPE_SOURCE % {})
    result = wsl_core.run(algo="crosel", data=make_blobs(), recipe="short")
    settings = json.loads(Path(result, "config.json").read_text())["settings"]
    assert (result.recipe, result.epochs, settings["warmup"]) == ("short", 4, 2)
    assert settings["cross.threshold"] == 0.8  # CroSel's preset for quick.


def test_recipe_with_an_unknown_key_is_rejected(install_plugin):
    install_plugin(RECIPE_SOURCE % {"epoch": 3})
    with pytest.raises(InputError, match="In the recipe short: Unknown option 'epoch'"):
        wsl_core.run(algo="cc", data=make_blobs(), recipe="short")


def test_tracker_receives_the_start_and_end_of_each_attempt(install_plugin):
    install_plugin(TRACKER_SOURCE)
    with pytest.raises(KeyboardInterrupt):
        run_training(algo="cc", monitor=StopAfter(1))
    run_training(algo="cc")
    run_training(algo="cc")  # Cached.
    with pytest.raises(wsl_core.DivergenceError):
        run_training(algo="cc", lr=1e8, optimizer="sgd")
    assert sys.modules["external"].events == [
        *(("start", "cc", 0), ("end", None, False)),
        *(("start", "cc", 1), ("end", "done", True)),
        *(("start", "cc", 0), ("end", "failed", True)),
    ]


def test_logged_metrics_reach_the_metrics_file(caplog):
    Path("logs.py").write_text(
        "from wsl_baselines.cc import CC\n"
        "class Logs(CC):\n"
        "    def end_epoch(self, epoch):\n"
        "        return {'entropy': epoch / 2, 'ratio': float('nan'), 'epoch': 9}"
    )
    records = read_metrics(run_training(algo="logs.py:Logs"))
    actual = [(record["epoch"], record["entropy"], record["ratio"]) for record in records]
    assert actual == [(1, 0, None), (2, 0.5, None), (3, 1, None), (4, 1.5, None)]
    assert caplog.text.count("'epoch' is ignored: its name is reserved") == 1
