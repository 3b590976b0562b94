"""Tests that output is complete or fails, and that it is computed in bounded row blocks."""

import errno
import fcntl
import io
import os
import resource
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import wsl_core
from utils import make_blobs, run_training
from wsl_core import InputError, Rows, Split, TrainingError
from wsl_core.cli.standard_output import install_checked_stdout
from wsl_core.data import blocks
from wsl_core.device import find_device
from wsl_core.experiment import pipeline
from wsl_core.inference.export import get_table_writer
from wsl_core.learners.neural.predictor import NeuralPredictor
from wsl_core.storage.files import lock_directory, write_atomically


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return run_training(algo="cc", out=tmp_path_factory.mktemp("outputs") / "run").folder


def run_command(*arguments, **options):
    command = [sys.executable, "-B", "-u", "-m", "wsl_core", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, **options)


def test_truncated_stdout_is_an_error(run_directory):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    with Path("labels.csv").open("wb") as file:
        process = run_command("labels", run_directory, stdout=file, preexec_fn=limit_file_size)
    assert process.stderr == "Error: Cannot write to standard output: File too large.\n"
    assert process.returncode == 2


@pytest.mark.parametrize("argument", ["list", "--help"])
def test_closed_stdout_is_an_error(argument):
    process = run_command(argument, preexec_fn=lambda: os.close(1))
    assert process.stderr == "Error: Cannot write to standard output: it is closed.\n"
    assert process.returncode == 2


def test_short_writes_are_retried(monkeypatch):
    class ShortWriter(io.BytesIO):
        def write(self, data):
            return super().write(data[:3])

    original = io.TextIOWrapper(ShortWriter())
    monkeypatch.setattr(sys, "stdout", original)
    install_checked_stdout()
    print("one complete line")
    assert original.buffer.getvalue() == b"one complete line\n"


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444])
def test_replaced_file_keeps_its_mode(mode):
    (path := Path("labels.csv")).touch()
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, b"new")


def test_locks_work_without_a_lock_manager(monkeypatch):
    def raise_no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    for _ in range(2):
        with (
            lock_directory(Path("run")),
            pytest.raises(InputError, match="Another process"),
            lock_directory(Path("run")),
        ):
            pass
    assert (
        wsl_core.cached("key", 1, lambda path: path.write_text("value"), Path.read_text) == "value"
    )


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_writers_join_blocks(suffix):
    table = pa.table({"id": ["a", "b", "c"], "label": ["x", None, "y"], "score": [0.5, None, 1.0]})
    get_table_writer(suffix)([table[:1], table[1:]], joined := io.BytesIO())
    get_table_writer(suffix)([table], single := io.BytesIO())
    if suffix == ".parquet":
        assert parquet.read_table(joined) == table
    else:
        assert joined.getvalue() == single.getvalue()
    if suffix == ".csv":
        assert joined.getvalue().splitlines()[2] == b"b,,"


def test_results_do_not_depend_on_the_block_size(monkeypatch):
    np.savez("new.npz", x=make_blobs().test.inputs)

    def compute_outputs(name):
        result = run_training(out=name, validation=0.3, test=0, select="oracle")
        metrics = [result.test_accuracy, result.approximated_accuracy, result.oracle_accuracy]
        return metrics, wsl_core.labels(result), wsl_core.predict(result, "new.npz")

    expected_metrics, *expected_tables = compute_outputs("single")
    predict_logits, sizes = NeuralPredictor.predict_logits, []

    def record_size(*arguments):
        sizes.append((logits := predict_logits(*arguments)).size)
        return logits

    monkeypatch.setattr(NeuralPredictor, "predict_logits", record_size)
    monkeypatch.setattr(blocks, "MAX_BLOCK_VALUES", 24)
    metrics, *tables = compute_outputs("blocks")
    assert max(sizes) == 24
    assert metrics == pytest.approx(expected_metrics)
    for table, expected in zip(tables, expected_tables, strict=True):
        assert table.drop_columns("confidence") == expected.drop_columns("confidence")
        np.testing.assert_allclose(table["confidence"], expected["confidence"], atol=2e-4)


def test_unlabeled_row_has_no_listed_candidates(run_directory):
    set_sizes = make_blobs().train.candidates.sum(1)
    listed = wsl_core.labels(run_directory)["candidates"].to_pylist()
    assert 3 in set_sizes
    assert list(map(len, listed)) == (set_sizes % 3).tolist()


def test_rows_found_unusable_during_prediction_get_no_label(run_directory, monkeypatch):
    inputs, is_unusable, frame = make_blobs().test.inputs, np.zeros(30, bool), object()

    class LazyInputs:
        shape = inputs.shape

        def __len__(self):
            return len(inputs)

        def __getitem__(self, rows):
            is_unusable[29] = rows.stop == 30
            return inputs[rows]

    rows_by_source = {frame: Rows(Split(LazyInputs()), unusable=is_unusable)}
    monkeypatch.setattr(blocks, "MAX_BLOCK_VALUES", 60)
    monkeypatch.setattr(
        "wsl_core.inference.predict.load_rows", lambda source, *_: rows_by_source[source]
    )
    table = wsl_core.predict(run_directory, frame)
    assert table.to_pylist()[29] == {"id": "29", "label": None, "confidence": None}
    assert table["label"].null_count == 1


def test_out_of_memory_error_names_rows_and_classes(monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(pipeline, "LARGE_MASK_CELLS", 100)
    monkeypatch.setattr(pipeline, "infer_labels", raise_memory_error)
    with pytest.raises(TrainingError, match="65 rows × 3 classes"):
        run_training(replace(make_blobs(), test=None), algo="cc", epochs=1)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([(8, 6)], "cuda"),
        ([(13, 0)], "cuda"),
        ([(7, 0), (7, 5)], "cuda:1"),
        ([(6, 1)], "cpu"),
        ([(9, 0)], "cpu"),
    ],
)
def test_auto_device_requires_kernels(monkeypatch, caplog, capabilities, expected):
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "get_arch_list": lambda: ["sm_75", "sm_80", "compute_120"],
        "get_device_capability": lambda device: capabilities[device.index or 0],
        "get_device_name": lambda device: "Test GPU",
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    assert str(find_device()) == expected
    assert ("Using the CPU" in caplog.text) == (expected == "cpu")
    if expected != "cuda":
        with pytest.raises(InputError, match="no kernels for Test GPU"):
            find_device("cuda")
