import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wsl_core
from bench_utils import patch_workers_in_process
from utils import has_same_weights, make_blobs
from wsl_core import BenchMonitor, InputError
from wsl_core.benchmarking import workers
from wsl_core.benchmarking.grid import expand_grid
from wsl_core.cli.grid_display import GridDisplay

SMALL_MLP = "--backbone mlp --set mlp.width=8 --batch-size 512"
GRID_COMMAND = (
    f"bench --algo cc,crosel,supervised --q 0.3,0.5 {SMALL_MLP} --epochs 2 --workers 2 --out grid"
)
SINGLE_RUN_COMMAND = f"bench --algo cc --q 0.3 {SMALL_MLP} --epochs 1 --out grid"
STALLED_PLUGIN = """
import time
from pathlib import Path
from wsl_baselines.proden import Proden

class Stalled(Proden):
    def update(self, batch, out):
        if Path("stall").exists() and any(Path("grid").glob("*/checkpoint.pt")):
            time.sleep(0.5)
        super().update(batch, out)
"""


@pytest.fixture(autouse=True)
def limit_to_one_core(monkeypatch):
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda **options: 1)


@pytest.fixture
def forked_workers(forkserver, monkeypatch):
    """Start workers from the fork server. The tests of signal masks need spawned workers."""
    monkeypatch.setattr(workers.multiprocessing, "get_context", lambda method: forkserver)


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob("*/result.json")}


@pytest.mark.usefixtures("forked_workers")
def test_relaunch_trains_only_missing_runs(wsl):
    first = wsl(GRID_COMMAND, "--set", "cross.history=1")
    assert first.exit_code == 0
    assert "q = 0.3" in first.stdout
    assert "[5/5]" in first.stderr  # The supervised bound is the same run at every q.
    before = get_result_mtimes("grid")

    relaunch = wsl(GRID_COMMAND, "--set", "cross.history=1", "--seeds", 2)
    assert "10, of which 5 are done already" in relaunch.stderr
    assert before.items() < get_result_mtimes("grid").items()
    assert "over n = 2 seeds" in " ".join(relaunch.stdout.split())

    fingerprints_by_problem = {}
    for run in json.loads(Path("grid/bench.json").read_text())["runs"]:
        problem = run["settings"]["q"], run["settings"]["seed"]
        fingerprints_by_problem.setdefault(problem, set()).add(
            run["fingerprints"]["candidate sets"]
        )
    assert [len(fingerprints) for fingerprints in fingerprints_by_problem.values()] == [1] * 6


def call_after_worker_spawn(monkeypatch, callback):
    start = workers.Worker._start_process

    def start_and_notify(worker):
        start(worker)
        callback(worker.process.pid)

    monkeypatch.setattr(workers.Worker, "_start_process", start_and_notify)


def test_failed_run_is_marked_and_other_runs_continue(wsl, monkeypatch):
    # A terminal sends Ctrl-C to the workers too, which must block it from the start.
    call_after_worker_spawn(monkeypatch, lambda pid: os.kill(pid, signal.SIGINT))
    result = wsl("bench --algo cc --q 0.3 --backbone mlp --epochs 2 --vary lr=1e6,0.1 --workers 1")
    assert result.exit_code == 1
    assert "diverged" in result.stderr
    failed, succeeded = (line for line in result.stdout.splitlines() if line.startswith("cc (lr="))
    assert "† (0 of 1)" in failed
    assert "†" not in succeeded


@pytest.mark.usefixtures("forked_workers")
def test_killed_worker_fails_one_run_and_relaunch_resumes_it(wsl, monkeypatch):
    def kill_once(display, run, fraction):
        patch.undo()
        multiprocessing.active_children()[0].kill()
        Path("stall").unlink()

    Path("stalled.py").write_text(STALLED_PLUGIN)
    Path("stall").touch()  # Prevents the run from ending before it is killed.
    settings = "--q 0.3 --backbone mlp --set mlp.width=8 --epochs 9 --set score_every=0"
    grid = f"bench --algo stalled.py:Stalled,cc {settings} --workers 1 --out grid"
    with monkeypatch.context() as patch:
        patch.setattr("wsl_core.cli.grid_display.GridDisplay.advance", kill_once)
        interrupted = wsl(grid)
    assert (interrupted.exit_code, "died" in interrupted.stderr) == (1, True)
    rows = [
        line for line in interrupted.stdout.splitlines() if line.startswith(("stalled.py", "cc "))
    ]
    assert ["†" in row for row in rows] == [True, False]
    assert not multiprocessing.active_children()

    relaunch = wsl(grid)
    assert (relaunch.exit_code, "of which 1" in relaunch.stderr) == (0, True)
    wsl(f"run --algo stalled.py:Stalled {settings} --out uninterrupted")
    assert has_same_weights(*Path("grid").glob("stalled.py*"), "uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_worker_spawn_leaves_no_child_process(wsl, monkeypatch, signal_number):
    call_after_worker_spawn(monkeypatch, lambda _: os.kill(os.getpid(), signal_number))
    assert wsl(f"{SINGLE_RUN_COMMAND} --seeds 2 --workers 2").exit_code == 128 + signal_number
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("file", "line"), [("mine.py", "EDITED = True\n"), ("rows.csv", "9,a|b\n")]
)
def test_edit_after_launch_fails_pending_runs_without_writing(monkeypatch, file, line):
    class EditingMonitor(BenchMonitor):
        def run_end(self, run, error):
            Path(file).write_text(texts[file] + line)

    texts = {
        "mine.py": "from wsl_baselines.cc import CC\nclass Mine(CC): ...\n",
        "rows.csv": "x,candidates\n" + "1,a|b\n2,b|c\n3,c\n" * 7,
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    trained = patch_workers_in_process(monkeypatch)
    result = wsl_core.bench(
        algo="mine.py:Mine", data="rows.csv", epochs=1, seeds=2, monitor=EditingMonitor()
    )
    assert list(result.failures) == [trained[1].name]
    assert "changed since the launch" in result.failures[trained[1].name]
    assert not trained[1].exists()


def test_concurrent_launch_into_same_directory_is_rejected(wsl, monkeypatch):
    patch_workers_in_process(monkeypatch)
    second = []
    monkeypatch.setattr(GridDisplay, "begin", lambda *_: second.append(wsl(SINGLE_RUN_COMMAND)))
    monkeypatch.setattr(GridDisplay, "run_end", lambda *_: None)
    assert wsl(SINGLE_RUN_COMMAND).exit_code == 0
    assert (second[0].exit_code, "Another process" in second[0].stderr) == (2, True)


@pytest.mark.parametrize(("write_count", "exit_code"), [(0, 2), (2, 1)])
def test_full_disk_is_reported_and_relaunch_succeeds(wsl, monkeypatch, write_count, exit_code):
    def fsync(file):
        if not next(writes, False):
            raise OSError(28, "No space left on device")

    patch_workers_in_process(monkeypatch)
    writes = iter([True] * write_count)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = wsl(SINGLE_RUN_COMMAND)
    assert (result.exit_code, "No space left" in result.stderr) == (exit_code, True)
    assert "Traceback" not in result.stderr
    assert wsl(SINGLE_RUN_COMMAND).exit_code == 0


def test_remaining_time_uses_mean_speed_of_all_runs():
    display, now = GridDisplay(), [0]
    display.progress.get_time = lambda: now[0]
    display.begin(Path("grid"), 4, 0, [])
    now[0] = 100  # The worker has started, and its run resumes halfway.
    for run, start, seconds in (("slow", 0.5, 1350), ("fast", 0, 450)):
        for second in range(seconds + 1):
            now[0] += second > 0
            display.advance(Path(run), start + (1 - start) * second / seconds)
        display.run_end(Path(run), "It failed at the very end.")
    assert str(display.progress.columns[-1].render(display.progress.tasks[0])) == "40.0 min left"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a benchmark"),
        ("smoky", "Did you mean smoke"),
        ("smoke --recipe paper", "pins recipe to quick"),
        ("crosel-main --data mnist", "pins data to cifar10, svhn, cifar100"),
        ("--algo cc,prodn --q 0.5", "Did you mean proden"),
        ("--algo cc --q 0.5,1", "nothing to learn"),
        ("--algo cc --q 0.5,x", "q must be a number"),
        ("--algo cc --q 0.5 --seeds 0", "seeds must be"),
        ("--algo cc --q 0.5 --seeds 1000000000", "the limit is 100,000"),
        ("--algo cc --q 0.5 --trials 0", "trials must be"),
        ("--algo cc --q 0.5 --seeds 1000 --trials 1000", "the limit is 100,000"),
        ("--algo cc --q 0.5 --vary trials=1,2", "trials cannot be varied"),
        ("--algo cc --q 0.5 --trials 2 --select best", "select must be one of"),
        ("--algo cc --q 0.5 --trials 2 --select last", "cannot choose among 2 trials"),
        ("--algo cc --q 0.5 --trials 2 --lr 1 --batch-size 8 --set weight_decay=0", "is pinned"),
        ("--algo cc --q 0.5 --backbone resnet81", "Unknown backbone"),
        ("--algo cc,proden --q 0.5 --set cross.history=2", "No run .* has the option"),
        ("--algo cc,crosel --q 0.5 --set cross.histry=2", "Did you mean cross.history"),
    ],
)
def test_invalid_grid_is_rejected_before_training(wsl, arguments, message):
    result = wsl(f"bench {arguments}")
    assert result.exit_code == 2
    assert re.search(message, result.stderr)
    assert not Path("runs").exists()


def test_unrelated_output_directory_is_rejected():
    Path("notes.txt").touch()
    with pytest.raises(InputError, match="not a benchmark directory"):
        wsl_core.bench(algo="cc", data=make_blobs(), out=".")


@pytest.mark.parametrize(
    ("arguments", "run_count"),
    [
        ("crosel-main", 189),
        ("crosel-main --data svhn --q 0.10,0.5 --algo cc --seeds 1", 2),
        ("crosel-hierarchical", 21),
        ("crosel-criteria", 21),
        ("crosel-comix", 9),
        ("crosel-ablations --data digits --q 0.5,0.7", 66),
        ("smoke", 7),
    ],
)
def test_dry_run_lists_runs(wsl, arguments, run_count):
    assert len(set(wsl(f"bench {arguments} --dry-run").stdout.splitlines())) == run_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data digitz", "Did you mean digits"),
        ("--data gone.csv", "no such file"),
        ("--vary epoch=1,2", "Did you mean epochs"),
        ("--vary lr=0.1,-1", "lr must be"),
        ("--vary mlp.width=8,wide", "mlp.width must be"),
        ("--set cross.history=2", "No run of this grid has the option cross.history"),
        ("--selector cross --set cross.histry=2", "Did you mean cross.history"),
        ("--regularizer comics", "Did you mean comix"),
        ("--workers 0", "workers must be"),
        ("--slurm partiton=gpu", "Did you mean partition"),
    ],
)
def test_dry_run_validates_names_and_values(wsl, arguments, message):
    result = wsl(f"bench --algo cc --q 0.5 --dry-run {arguments}")
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)


def test_dry_run_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from wsl_core.cli import main; main()"
    arguments = ["bench", "crosel-main", "--set", "cross.history=2", "--dry-run"]
    assert b"algo=crosel" in subprocess.check_output([sys.executable, "-c", script, *arguments])


def test_job_has_published_result_of_its_cell():
    (job,) = expand_grid("crosel-main", {"algo": "cc", "data": "cifar10", "q": 0.5}, seeds=1)
    assert (job.cell.published.accuracy, job.cell.published.deviation) == (81.01, 0.38)
    assert job.overrides["recipe"] == "paper"


def test_list_command_shows_benchmarks_first(wsl):
    listed = wsl("list").stdout
    assert listed.startswith("Benchmarks")
    assert "published: up to 97.50%" in listed


def test_allocate_slots_divides_gpus_and_cores(monkeypatch):
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda **options: 8)
    monkeypatch.setattr(workers.torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS")

    def allocate_slots(device, run_count, worker_count=None):
        return [
            (str(s.device), s.thread_count)
            for s in workers.allocate_slots(torch.device(device), run_count, worker_count)
        ]

    assert allocate_slots("cpu", 100) == [("cpu", 1)] * 8
    assert allocate_slots("cpu", 2) == allocate_slots("cpu", 100, 2) == [("cpu", 4)] * 2
    assert allocate_slots("cuda", 100) == [("cuda:0", 4), ("cuda:1", 4)]
    assert allocate_slots("cuda:1", 100) == [("cuda:1", 8)]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert allocate_slots("cpu", 100, 1) == [("cpu", 2)]


def test_extra_algorithm_inherits_benchmark_settings(wsl):
    arguments = "bench crosel-main --algo solar,crosel --data svhn --q 0.3 --seeds 1 --dry-run"
    listed, extra = (set(line.split()) for line in wsl(arguments).stdout.splitlines())
    assert listed ^ extra == {"algo=crosel", "algo=solar"}
    assert {"recipe=paper", "data=svhn", "q=0.3"} <= extra
