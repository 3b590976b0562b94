"""After any interruption, the same command resumes to the weights of an uninterrupted run."""

import errno
import itertools
import signal
import sys
from pathlib import Path

import pytest

from test_baselines import REPRESENTATIVE_ALGORITHMS
from utils import (
    StopAfter,
    has_same_weights,
    make_blobs,
    make_image_blobs,
    read_metrics,
    run_training,
)
from wsl_core import InputError, Monitor, run
from wsl_core.cli import program
from wsl_core.experiment import checkpoint
from wsl_core.learners.neural.peer import Peer


@pytest.fixture
def checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "INTERVAL_TO_SAVE_TIME_RATIO", 0)


def assert_same_run(*directories):
    assert has_same_weights(*directories)
    first, second = (
        [record | {"seconds": 0} for record in read_metrics(directory)] for directory in directories
    )
    assert first == second


@pytest.mark.usefixtures("checkpoint_every_epoch")
@pytest.mark.parametrize(
    "settings",
    [
        *({"algo": algo} for algo in REPRESENTATIVE_ALGORITHMS),
        {"recipe": "paper", "backbone": "mlp", "mlp": {"dropout": 0.5}, "cross": {"threshold": 0}},
        {"optimizer": "adam", "lr": 0.001},
    ],
    ids=str,
)
def test_resume_is_bit_identical(settings):
    # Batch normalization adds state to each network, and to a momentum encoder such as PiCO's.
    backbone = "convnet" if settings.get("algo") in ("crosel", "pico") else "mlp"
    defaults = {"backbone": backbone, f"{backbone}.width": 8, "epochs": 7, "batch_size": 8}
    settings = {"data": make_image_blobs(row_count=15), **defaults, **settings}
    run_training(out="uninterrupted", **settings)
    for epoch in (1, 4):
        with pytest.raises(KeyboardInterrupt):
            run_training(out="resumed", monitor=StopAfter(epoch), **settings)
    with Path("resumed/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 5, "sec')
    # StopAfter(4) would raise if the completed epoch 4 were trained again.
    run_training(out="resumed", monitor=StopAfter(4), **settings)
    assert_same_run("uninterrupted", "resumed")


def run_until_signal(arguments, signal_number):
    """Run the command line, and raise `signal_number` in a step after the first checkpoint."""
    step = Peer.step

    def step_or_raise_signal(*step_arguments):
        if Path("resumed/checkpoint.pt").exists():
            signal.raise_signal(signal_number)
        return step(*step_arguments)

    Peer.step, sys.argv[1:] = step_or_raise_signal, arguments
    program()


@pytest.mark.parametrize(
    ("signal_number", "exit_code"),
    [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)],
)
def test_a_killed_process_resumes(signal_number, exit_code, wsl, forkserver):
    command = "run --q 0.5 --backbone mlp --set mlp.width=32 --batch-size 512 --epochs 4 --out"
    arguments = [*command.split(), "resumed"]
    process = forkserver.Process(target=run_until_signal, args=(arguments, signal_number))
    process.start()
    process.join()
    assert process.exitcode == exit_code
    assert "Resuming after epoch" in wsl(command, "resumed").stderr
    wsl(command, "uninterrupted")
    assert_same_run("uninterrupted", "resumed")


@pytest.mark.usefixtures("checkpoint_every_epoch")
@pytest.mark.parametrize(
    ("first_failing_write", "first_succeeding_write"), [*((n, 99) for n in range(9)), (8, 9)]
)
def test_run_resumes_after_a_disk_full_error_at_any_write(
    first_failing_write, first_succeeding_write, wsl, monkeypatch
):
    options = "--backbone mlp --set mlp.width=8 --batch-size 512 --epochs 2"
    command, write_counter = f"run --q 0.5 --algo proden {options} --out", itertools.count()
    original_replace = Path.replace

    def replace_or_fail(source, target):
        if first_failing_write <= next(write_counter) < first_succeeding_write:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        failed = wsl(command, "resumed")
    assert (failed.exit_code, "No space left" in failed.stderr) == (1, True)
    assert wsl("labels resumed").exit_code == 2
    assert ("Resuming after epoch" in wsl(command, "resumed").stderr) == (first_failing_write > 2)
    wsl(command, "uninterrupted")
    assert_same_run("uninterrupted", "resumed")
    assert wsl("labels resumed").stdout == wsl("labels uninterrupted").stdout != ""


def test_finished_run_returns_its_cached_result():
    assert run_training() == run_training(monitor=StopAfter(1))


def test_concurrent_run_in_the_same_directory_is_rejected(wsl):
    class ConcurrentRunStarter(Monitor):
        def epoch_end(self, record):
            attempts.append(wsl("run --q 0.5 --backbone mlp --epochs 1 --out run"))

    attempts = []
    result = run(q=0.5, backbone="mlp", epochs=1, out="run", monitor=ConcurrentRunStarter())
    assert result.status == "done"
    assert [(attempt.exit_code, "Another process" in attempt.stderr) for attempt in attempts] == [
        (2, True)
    ]


def test_changed_settings_or_data_are_rejected_and_named():
    run_training(out="run")
    with pytest.raises(InputError, match=r"cross.history is \d there and 7 here"):
        run_training(out="run", cross={"history": 7})
    with pytest.raises(InputError, match="its data changed since"):
        run_training(make_blobs(seed=1), out="run")


@pytest.mark.parametrize("name", ["result.json", "config.json"])
def test_directory_with_unrelated_files_is_not_modified(name):
    Path("unrelated").mkdir()
    Path("unrelated", name).write_text("{}")
    with pytest.raises(InputError, match=r"not .* run"):
        run_training(out="unrelated")
    assert [path.name for path in Path("unrelated").iterdir()] == [name]


def test_sigterm_during_a_plugin_import_stops_the_run(wsl):
    Path("slow.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)")
    stopped = wsl("run --q 0.5 --algo slow.py:Any")
    assert (stopped.exit_code, "resumes" in stopped.stderr) == (143, True)
