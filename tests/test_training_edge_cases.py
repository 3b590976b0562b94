"""Edge cases of training, tested through `wsl run` on files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import wsl_core
from test_baselines import REPRESENTATIVE_ALGORITHMS
from utils import has_same_weights, make_blobs, make_image_blobs, read_metrics
from wsl_core.backbones import mlp
from wsl_core.learners.neural.peer import Peer

SHORT_RUN_OPTIONS = "--epochs 4 --batch-size 16"


def save_dataset(data, label_shift=0):
    """Write rows.npz, with `label_shift` added to every true label modulo the class count."""
    splits = (data.train, data.test)
    labels = (np.concatenate([split.labels for split in splits]) + label_shift) % len(data.classes)
    np.savez(
        "rows.npz",
        data=np.concatenate([split.inputs for split in splits]),
        label=labels,
        split=["train"] * len(data.train) + ["test"] * len(data.test),
        candidates=np.concatenate([split.candidates for split in splits]),
    )


@pytest.fixture
def invoke_run(wsl):
    """Return a function that saves a dataset and invokes `wsl run` on it."""

    def invoke_run(options="", data=None, out="run", label_shift=0):
        save_dataset(data or make_blobs(), label_shift)
        return wsl(f"run --data rows.npz --json --out {out} {SHORT_RUN_OPTIONS} {options}")

    return invoke_run


@pytest.fixture
def run_successfully(invoke_run):
    """Return a function that runs, asserts finite losses and printed notes, and returns JSON."""

    def run_successfully(*arguments, **keywords):
        invocation = invoke_run(*arguments, **keywords)
        assert invocation.exit_code == 0, invocation.stderr
        result = json.loads(invocation.stdout)
        assert np.isfinite([line["loss"] for line in read_metrics(result["folder"])]).all()
        assert all(note in get_stderr(invocation) for note in result["notes"])
        return result

    return run_successfully


def get_stderr(invocation):
    return " ".join(invocation.stderr.split())


def test_run_with_no_selected_labels_finishes_with_a_note(run_successfully):
    result = run_successfully("--set cross.threshold=1 --set cross.keep_unselected=false")
    assert (result["selection_ratio"], result["selection_accuracy"]) == (0, None)
    assert result["test_accuracy"] > 0.9
    assert "In 2 of 4 epochs fewer labels were selected" in result["notes"][0]


def test_nothing_selected_is_also_reported_when_unselected_rows_are_kept(run_successfully, wsl):
    run_successfully("--set cross.threshold=1")
    assert "crosel: No label was ever selected" in wsl("report run --format md").stdout


@pytest.mark.parametrize("options", ["--epochs 1", "--set warmup=4", "--set cross.history=9"])
def test_run_too_short_for_selection_has_a_note(run_successfully, options):
    result = run_successfully(options)
    assert result["selection_ratio"] is None
    assert "Selection never began" in result["notes"][0]


def test_single_labels_train_and_full_sets_are_rejected(run_successfully, invoke_run):
    assert run_successfully(data=make_blobs(q=0))["test_accuracy"] == 1
    invocation = invoke_run(data=make_blobs(q=1), out="full")
    assert invocation.exit_code == 2
    assert "nothing to learn" in get_stderr(invocation)
    assert not Path("full").exists()


def test_q_may_be_0_but_not_1(wsl):
    np.savez("rows.npz", data=make_blobs().train.inputs, label=make_blobs().train.labels)
    accepted, rejected = (
        wsl(f"run --data rows.npz --json {SHORT_RUN_OPTIONS} --q {q}") for q in (0, 1)
    )
    assert json.loads(accepted.stdout)["test_accuracy"] == 1
    assert rejected.exit_code == 2
    assert "nothing to learn from. Lower --q." in get_stderr(rejected)


@pytest.mark.parametrize("row_count", [2, 10, 65])
def test_every_row_gets_a_label_for_any_batch_remainder(run_successfully, wsl, row_count):
    run_successfully("--batch-size 64", make_blobs(row_count=row_count, q=0.2))
    assert len(wsl("labels run").stdout.splitlines()) == 1 + row_count


@pytest.mark.parametrize(("class_count", "q"), [(2, 0.3), (70, 0), (1000, 0.1)])
def test_model_has_an_output_for_every_declared_class(run_successfully, class_count, q):
    # With 70 classes, five occur in no label and no candidate set.
    data = make_blobs(class_count=class_count, q=q)
    run_successfully("--set mlp.width=32", data)
    assert wsl_core.load_model("run").probabilities(data.test.inputs).shape == (30, class_count)


def test_images_of_any_shape_train_or_name_a_backbone_that_takes_them(run_successfully, invoke_run):
    run_successfully("--set convnet.width=8", make_blobs(row_count=20, shape=(2, 40, 1)), "narrow")
    single_pixel_images = make_blobs(row_count=20, shape=(1, 1, 3))
    rejected = invoke_run(data=single_pixel_images)
    assert rejected.exit_code == 2
    assert "--backbone: mlp takes any shape" in get_stderr(rejected)
    run_successfully("--backbone mlp", single_pixel_images)


@pytest.mark.parametrize(
    "algo", [algo for algo in REPRESENTATIVE_ALGORITHMS if algo != "supervised"]
)
def test_true_labels_change_no_weight_and_no_choice_of_epoch(run_successfully, algo):
    options = f"--algo {algo} --set validation=0.2 --select covering-rate --set mlp.width=64"
    original, shifted = (
        run_successfully(options, out=f"shift{label_shift}", label_shift=label_shift)
        for label_shift in (0, 1)
    )
    assert has_same_weights("shift0", "shift1")
    assert any(original[key] != shifted[key] for key in ("test_accuracy", "label_accuracy"))
    assert all(original[key] == shifted[key] for key in ("covering_rate", "chosen_epoch"))


def test_weights_depend_only_on_the_seed(run_successfully):
    run_successfully("--set convnet.width=8", make_image_blobs(), "first")
    torch.manual_seed(123)
    rng_state = torch.get_rng_state()
    run_successfully("--set convnet.width=8 --set score_every=0", make_image_blobs(), "unscored")
    run_successfully("--set convnet.width=8 --seed 1", make_image_blobs(), "other")
    assert has_same_weights("first", "unscored")
    assert not has_same_weights("first", "other")
    assert torch.equal(rng_state, torch.get_rng_state())
    assert [line["test_accuracy"] is None for line in read_metrics("unscored")] == [1, 1, 1, 0]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
@pytest.mark.parametrize("algo", ["crosel", "abs_mae"], ids=["unbounded", "bounded"])
def test_divergence_fails_the_run(invoke_run, algo, optimizer):
    options = f"--algo {algo} --lr 1e6 --set optimizer={optimizer} --set convnet.width=8"
    invocation = invoke_run(options, make_image_blobs())
    assert invocation.exit_code == 1
    assert "learning rate: try --lr below" in get_stderr(invocation)
    assert json.loads(Path("run/result.json").read_text())["status"] == "failed"
    assert not Path("run/model.safetensors").exists()


def test_nan_loss_preserves_the_last_finite_checkpoint(invoke_run, monkeypatch):
    step, step_indices = Peer.step, iter(range(1000))

    def step_with_nan_in_second_epoch(self, batch, extra, lr, lr_multiplier):
        return step(self, batch, extra, lr if next(step_indices) < 7 else float("nan"))

    monkeypatch.setattr(Peer, "step", step_with_nan_in_second_epoch)
    assert "epoch 2: the loss is nan" in get_stderr(invoke_run("--algo cc"))
    saved = torch.load("run/checkpoint.pt", weights_only=True)["engine"]
    assert saved["epoch"] == 1
    assert all(value.isfinite().all() for value in saved["modules"].values())


@pytest.mark.parametrize(
    "patch_target", [(Peer, "step"), (mlp, "build_mlp")], ids=["step", "backbone"]
)
def test_running_out_of_memory_names_the_options_to_lower(invoke_run, monkeypatch, patch_target):
    monkeypatch.setattr(*patch_target, lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    invocation = invoke_run()
    assert invocation.exit_code == 1
    assert "Lower --batch-size (now 16), or choose a smaller --backbone" in get_stderr(invocation)


@pytest.mark.parametrize(
    ("algo", "row_count", "class_count", "hint"),
    [
        ("pc", 20, 10_000, "Lower --batch-size to 10, or choose another --algo"),
        ("pc", 2, 33_000, ". Choose another --algo"),
        ("ga", 2, 33_000, ". Choose another --algo"),
        *((algo, 33_000, 3, "Lower --batch-size.") for algo in ("able", "pico", "dirk", "solar")),
    ],
)
def test_step_too_large_for_memory_is_rejected(
    invoke_run, monkeypatch, algo, row_count, class_count, hint
):
    monkeypatch.delattr(Peer, "step")  # If validation is missing, fail before allocating.
    mask = np.arange(row_count)[:, None] % class_count == np.arange(class_count)
    split = wsl_core.Split(np.arange(float(row_count))[:, None], mask.argmax(1), mask)
    data = wsl_core.Dataset("wide", tuple(map(str, range(class_count))), split, split.take([0]))
    invocation = invoke_run(f"--algo {algo} --batch-size {row_count} --set mlp.width=8", data)
    assert invocation.exit_code == 2
    assert hint in get_stderr(invocation)
    assert not Path("run").exists()


@pytest.mark.parametrize("setting", ["alpha=1e-60", "alpha=1e60", "weight=1e60"])
@pytest.mark.parametrize(("algo", "component"), [("crosel", "comix"), ("papi", "papi")])
def test_option_outside_the_float32_range_is_rejected(invoke_run, algo, component, setting):
    invocation = invoke_run(f"--algo {algo} --set {component}.{setting}")
    assert invocation.exit_code == 2
    assert "must be a number from" in get_stderr(invocation)


def test_run_too_short_for_a_late_part_has_a_note(run_successfully):
    assert "Purification never began" in run_successfully("--algo pop")["notes"][0]
