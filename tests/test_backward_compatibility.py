"""Directories written by earlier releases still load. Add to `released/`; never regenerate it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import wsl_core
from bench_utils import patch_workers_in_process
from utils import StopAfter, make_blobs, make_image_blobs, read_metrics
from wsl_core import Monitor

RELEASED_DIRECTORY = Path(__file__).parent / "released"
PAPER_SETTINGS = {
    "recipe": "paper",
    "epochs": 4,
    "warmup": 1,
    "batch_size": 16,
    "precision": "float32",
}
TABLE_SETTINGS = PAPER_SETTINGS | {
    "data": make_blobs(row_count=20),
    "mlp": {"width": 4},
    "cross": {"history": 1},
}
IMAGE_SETTINGS = PAPER_SETTINGS | {
    "data": make_image_blobs(row_count=20),
    "backbone": "mlp",
    "mlp": {"depth": 0},
    "algo": "pop",
}


class StartEpochRecorder(Monitor):
    epochs_done = None

    def begin(self, epochs_done):
        self.epochs_done = epochs_done


def copy_released_runs(version):
    """Copy the runs of `version` to the working directory, and return their expected outputs."""
    shutil.copytree(RELEASED_DIRECTORY / version, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("name", "settings"), [("table", TABLE_SETTINGS), ("images", IMAGE_SETTINGS)]
)
def test_finished_0_1_run_gives_the_same_outputs(name, settings, wsl):
    expected = copy_released_runs("0.1.0")[name]
    directory, monitor = expected["folder"], StartEpochRecorder()
    shutil.copytree(name, directory)
    result = wsl_core.run(monitor=monitor, **settings)
    assert (monitor.epochs_done, result.folder) == (None, directory)
    assert result.test_accuracy == expected["test_accuracy"]
    probabilities = wsl_core.load_model(directory).probabilities(settings["data"].test.inputs[:3])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    # Since 0.3.0, an unlabeled row has an empty candidates cell.
    expected_labels = expected["labels"].replace("class 0|class 1|class 2", "")
    header, *rows = expected_labels.splitlines()  # The columns added in 0.3.0 are empty.
    expected_lines = [f"{header},suggested,suspect_score", *(f"{row},," for row in rows)]
    assert wsl("labels", directory).stdout.splitlines() == expected_lines
    assert f"{100 * result.test_accuracy:.1f}" in wsl("report --format html", directory).stdout


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_interrupted_0_1_run_resumes_with_the_same_losses(optimizer):
    expected, monitor = copy_released_runs("0.1.0")[optimizer], StartEpochRecorder()
    settings = TABLE_SETTINGS | {"algo": "proden", "cross": None, "optimizer": optimizer}
    wsl_core.run(out=optimizer, monitor=monitor, **settings)
    assert monitor.epochs_done == 1
    assert [record["loss"] for record in read_metrics(optimizer)] == pytest.approx(
        expected, rel=1e-4
    )


def test_option_added_after_a_release_changes_the_run_identity():
    copy_released_runs("0.1.0")
    with pytest.raises(wsl_core.InputError, match="bias_lr is unset there and 2"):
        wsl_core.run(out="table", bias_lr=2, **TABLE_SETTINGS)


def test_finished_0_2_runs_and_search_are_reused_and_give_the_same_outputs(wsl):
    expected = copy_released_runs("0.2.0")
    original_results = {file: file.read_bytes() for file in Path().rglob("result.json")}
    assert [wsl(command).exit_code for command in expected["commands"]] == [0, 0, 0]
    assert {file: file.read_bytes() for file in Path().rglob("result.json")} == original_results
    for command, output in expected["outputs"].items():
        metadata_path = next(Path(command.split()[1]).rglob("config.json"))
        classes = json.loads(metadata_path.read_text())["data"]["classes"]
        readers = (csv.DictReader(text.splitlines()) for text in (output, wsl(command).stdout))
        for expected_row, actual_row in zip(*readers, strict=True):
            if "confidence" in expected_row:  # The last digit may differ on another CPU.
                expected_confidence = float(expected_row.pop("confidence"))
                assert float(actual_row["confidence"]) == pytest.approx(
                    expected_confidence, abs=2e-4
                )
            if expected_row.get("candidates", "").split("|") == classes:  # An unlabeled row.
                expected_row["candidates"] = ""
            if "settings" in expected_row:  # The order of the keys may differ.
                assert json.loads(actual_row["settings"]) == json.loads(
                    expected_row.pop("settings")
                )
            assert actual_row.items() >= expected_row.items()
    assert "data:image" in wsl("report images --format html").stdout


def test_interrupted_0_2_run_resumes_with_the_same_losses():
    expected, monitor = copy_released_runs("0.2.0")["stopped"], StartEpochRecorder()
    wsl_core.run(out="stopped", monitor=monitor, **expected["settings"])
    losses = [record["loss"] for record in read_metrics("stopped")]
    assert (monitor.epochs_done, losses) == (2, pytest.approx(expected["losses"], rel=1e-4))


def mark_as_released(directory):
    """Remove the code hashes from the runs below `directory`, as 0.2.0 would have written them."""
    for path in Path(directory).rglob("config.json"):
        metadata = json.loads(path.read_text())
        del metadata["code"]
        path.write_text(json.dumps(metadata))
        path.with_name("checksums.json").unlink(missing_ok=True)


SOFT_TARGET_SETTINGS = {"algo": "crosel", "data": "digits", "q": 0.3, "backbone": "mlp"}
SOFT_TARGET_SETTINGS |= {"epochs": 2, "batch_size": 512, "mlp.width": 8}


@pytest.mark.parametrize("out", [None, "run"])
def test_released_checkpoint_resumes_although_its_defaults_changed(out):
    with pytest.raises(KeyboardInterrupt):
        wsl_core.run(out=out, defaults="0.2", monitor=StopAfter(1), **SOFT_TARGET_SETTINGS)
    mark_as_released(".")
    result = wsl_core.run(out=out, **SOFT_TARGET_SETTINGS)
    assert list(Path().rglob("config.json")) == [Path(result, "config.json")]


def test_released_benchmark_continues_in_its_default_directory(monkeypatch):
    executed = patch_workers_in_process(monkeypatch)
    first = wsl_core.bench(defaults="0.2", **SOFT_TARGET_SETTINGS)
    mark_as_released(first.folder)
    assert wsl_core.bench(seeds=2, **SOFT_TARGET_SETTINGS).folder == first.folder
    assert len(executed) == 2
