"""A corrupt run directory or config file gives either the correct output or one error message."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

from fuzzing import corrupt_bytes, corrupt_json
from utils import StopAfter, has_same_weights, make_blobs, make_image_blobs, run_training
from wsl_core import InputError

CASE_COUNT = 8
COMMANDS_BY_FILE = {
    "config.json": ["labels run", "predict run rows.csv", "report run --format csv"],
    "result.json": ["labels run", "report run --format csv"],
    "model.safetensors": ["predict run rows.csv"],
    "labels.safetensors": ["labels run"],
    "checksums.json": ["labels run"],
    "metrics.jsonl": ["report run --format html"],
    "evidence.safetensors": ["report run --format html"],
}


def assert_rejected(process):
    """Assert exit code 2, no output and a one-line error message."""
    actual = process.exit_code, process.stdout, process.stderr.count("\n")
    assert actual == (2, "", 1), process.stderr


def create_finished_run(data=None):
    """Train into `run`, and write `rows.csv` for `wsl predict`."""
    Path("rows.csv").write_text("x0,x1,x2,x3,x4,x5\n1,2,3,,5,6\n0,-1,0,1,0,2\n")
    run_training(data, out="run", algo="cc", backbone="mlp", mlp={"width": 4})


@pytest.fixture
def expected_outputs(filename, wsl):
    """Create a finished run, and return the output of each command that reads `filename`."""
    create_finished_run(make_image_blobs() if filename.startswith("evidence") else None)
    outputs = {command: wsl(command).stdout for command in COMMANDS_BY_FILE[filename]}
    assert all(outputs.values())
    return outputs


def generate_corrupt_contents(path):
    """Return seeded corruptions of the file; fewer if only the slow HTML report reads it."""
    content, rng = path.read_bytes(), random.Random(path.name)
    corruptors = [corrupt_bytes, corrupt_json] if ".json" in path.name else [corrupt_bytes]
    case_count = CASE_COUNT // 4 if "html" in COMMANDS_BY_FILE[path.name][0] else CASE_COUNT
    return [rng.choice(corruptors)(content, rng) for _ in range(case_count)]


@pytest.mark.parametrize("filename", COMMANDS_BY_FILE)
def test_corrupt_file_never_changes_an_output(filename, expected_outputs, wsl):
    path = Path("run", filename)
    for content in generate_corrupt_contents(path):
        path.write_bytes(content)
        for command, expected in expected_outputs.items():
            if (process := wsl(command)).stdout != expected:
                assert_rejected(process)
                assert f"run{os.sep}" in process.stderr


@pytest.mark.parametrize("filename", sorted(COMMANDS_BY_FILE.keys() - {"checksums.json"}))
def test_without_checksums_valid_files_load_and_corrupt_files_raise_no_traceback(
    filename, expected_outputs, wsl
):
    Path("run/checksums.json").unlink()
    path = Path("run", filename)
    original, corrupt_contents = path.read_bytes(), generate_corrupt_contents(path)
    for command, expected in expected_outputs.items():
        path.write_bytes(original)
        process = wsl(command)
        assert (process.exit_code, process.stdout) == (0, expected)

        path.write_bytes(b"\xff\n" + original)  # Invalid in every format.
        process = wsl(command)
        assert_rejected(process)
        assert filename in process.stderr

        for content in corrupt_contents:  # Some of these are valid files with other values.
            path.write_bytes(content)
            if (process := wsl(command)).exit_code:
                assert_rejected(process)
            else:
                assert process.stdout


def test_checksums_detect_edited_class_names_and_a_replaced_model(wsl):
    create_finished_run()
    shutil.move("run", "other")
    create_finished_run(make_blobs(seed=1))
    shutil.copy("other/model.safetensors", "run")
    assert "model.safetensors is corrupt" in wsl("predict run rows.csv").stderr
    config = Path("other/config.json")
    config.write_text(config.read_text().replace("class 0", "class 9"))
    assert "delete other/checksums.json" in wsl("labels other").stderr
    Path("other/checksums.json").unlink()
    assert "class 9" in wsl("labels other").stdout


def test_checksum_ignores_crlf_line_endings(wsl):
    create_finished_run()
    expected = wsl("report run --format html").stdout
    for path in Path("run").glob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert wsl("report run --format html").stdout == expected != ""


def test_newer_format_version_asks_for_an_upgrade(wsl):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"format": 2}')
    for name in ("result.json", "metrics.jsonl"):
        Path("run", name).write_text('{"all": "new"}\n')
    for command in ("labels run", "report run", "run --q 0.5 --out run"):
        assert "format 2: upgrade wsl" in wsl(command).stderr


def test_corrupt_checkpoint_is_rejected_or_resumes_exactly():
    settings, rng = {"algo": "proden", "mlp": {"width": 64}}, random.Random(0)
    run_training(out="uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        run_training(out="stopped", monitor=StopAfter(1), **settings)
    original, messages = Path("stopped/checkpoint.pt").read_bytes(), []
    for index in range(3 * CASE_COUNT):
        directory = shutil.copytree("stopped", f"run {index}")
        Path(directory, "checkpoint.pt").write_bytes(corrupt_bytes(original, rng))
        try:
            assert has_same_weights(run_training(out=directory, **settings).folder, "uninterrupted")
        except InputError as error:
            messages.append(str(error))
    assert has_same_weights(run_training(out="stopped", **settings).folder, "uninterrupted")
    assert messages
    assert all("checkpoint.pt is corrupt" in message for message in messages)


class PicklePayload:
    """Creates the file `marker` when it is unpickled."""

    def __reduce__(self):
        return open, ("marker", "w")


@pytest.mark.parametrize(
    "save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_loading_a_checkpoint_executes_no_code(save):
    with pytest.raises(KeyboardInterrupt):
        run_training(out="run", monitor=StopAfter(1))
    save({"engine": PicklePayload()}, Path("run/checkpoint.pt"))
    with pytest.raises(InputError, match=r"checkpoint\.pt is corrupt"):
        run_training(out="run")
    assert not Path("marker").exists()


def test_fuzzed_config_file_trains_or_is_rejected(wsl):
    def run_with_config(content):
        """Return whether the run finished; otherwise assert that it was rejected."""
        Path("run.toml").write_bytes(content)
        process = wsl("run --epochs 1 --json --config run.toml")
        if process.exit_code:
            assert (process.exit_code, process.stderr.count("Error:")) == (2, 1), content
            return False
        result = json.loads(process.stdout)
        assert (result["status"], result["epochs"]) == ("done", 1), content
        shutil.rmtree("run", ignore_errors=True)
        return True

    def format_toml(settings):
        return "".join(f"{key} = {value}\n" for key, value in settings.items()).encode()

    Path("rows.csv").write_text("x,candidates\n" + "1,a\n2,b\n3,a|b\n" * 3)
    valid = {"data": '"rows.csv"', "seed": "1", "lr": "0.01", "cross.history": "1", "out": '"run"'}
    assert run_with_config(format_toml(valid))
    assert run_with_config(format_toml(valid | {"table.ignore": '""', "lr": "2.5e-3"}))
    assert not run_with_config(format_toml(valid | {"lr": "-1"}))

    keys = [*valid, "algo", "q", "device", "data_dir", "recipe", "backbone", "select", "warmup"]
    keys += ["cross", "freeze", "batch_size", "selector", "candidates", "table.ignore", "test"]
    values = ["true", "-1", "2.5", "nan", "1979-05-27", '""', '"\\u0000"', "[]", '["a", 1]', "{}"]
    values += ["9" * 30, "{a = 1}", "[" * 2000, '"' + "x" * 5000 + '"']
    rng, outcomes = random.Random(0), set()
    for _ in range(8 * CASE_COUNT):
        content = format_toml(valid | {rng.choice(keys): rng.choice(values)})
        outcomes.add(
            run_with_config(corrupt_bytes(content, rng) if rng.random() < 0.2 else content)
        )
    assert outcomes == {True, False}


def test_config_file_with_a_duplicate_key_or_over_1_mib_is_rejected(wsl):
    Path("run.toml").write_text("batch-size = 8\nbatch_size = 16\n")
    assert "batch_size is given twice" in wsl("run --config run.toml").stderr
    Path("run.toml").write_text("#" * 2**21)
    assert "over 1 MiB" in wsl("run --config run.toml").stderr
