"""submitit's local executor, and its Slurm executor against mock Slurm commands."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import wsl_core
from utils import SMALL_RUN_SETTINGS, has_same_weights, make_blobs, run_training
from wsl_core.benchmarking.slurm import cluster, options
from wsl_core.benchmarking.slurm.queue import JobQueue

pytest.importorskip("submitit")

GRID_COMMAND = "bench --algo cc --q 0.3 --backbone mlp --epochs 1 --seeds 3 --out grid"
PREEMPTED_PLUGIN = """
import os, signal, time
from pathlib import Path
from wsl_baselines.cc import CC

class Preempted(CC):
    def begin_epoch(self, epoch):
        if "SUBMITIT_FOLDER" in os.environ:
            first = not Path("warned").exists()
            with open("epochs", "a") as file:
                file.write(str(epoch))
            if epoch == 1 and first:
                Path("warned").touch()
                os.kill(os.getpid(), signal.SIGTERM)  # Slurm may signal the worker too.
                os.kill(os.getpid(), signal.SIGUSR2)
                os.kill(os.getppid(), signal.SIGUSR2)
                time.sleep(60)
"""
FAILING_PLUGIN = """
import os
from wsl_baselines.cc import CC

class FailingAlgorithm(CC):
    def begin_epoch(self, epoch):
        if os.environ.get("HAS_FAILED") or not os.path.exists("failed"):
            os.environ["HAS_FAILED"] = "1"
            open("failed", "w").close()
            raise RuntimeError("This process is unusable.")
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Mock sbatch, which appends its script to `submitted`, and squeue, which prints `queued`."""
    commands = {
        "sbatch": 'cat "$1" >> submitted; echo Submitted batch job 7',
        "squeue": '[ -n "$SQUEUE_PARTITION" ] || cat queued',
        "srun": "",
    }
    (directory := tmp_path / "bin").mkdir()
    for name, script in commands.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    Path("queued").touch()
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(cluster.POLL_SECONDS, "slurm", 0)
    return directory


def test_preempted_job_is_requeued_and_resumes():
    Path("preempted.py").write_text(PREEMPTED_PLUGIN)
    settings = SMALL_RUN_SETTINGS | {"algo": "preempted.py:Preempted", "data": make_blobs()}
    result = wsl_core.bench(slurm={"cluster": "local"}, lr=[0.01, 1e9], **settings)
    assert Path("epochs").read_text().startswith("01123")
    (error,) = result.failures.values()
    assert "diverged" in error
    (seed_result,) = result.report.cells[0].finished_seeds
    assert has_same_weights(
        seed_result.best_run.directory.path, run_training(lr=0.01, **settings).folder
    )


def test_jobs_survive_ctrl_c_and_are_not_submitted_twice(slurm, wsl, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    flags = "--slurm partition=a;b --slurm array_size=2 --slurm sbatch.mail-type=END --workers 1"
    Path("queued").write_text("7_0\n7_1\n")
    monkeypatch.setattr(cluster, "time", SimpleNamespace(sleep=interrupt))
    stopped = wsl(f"{GRID_COMMAND} {flags}")
    assert (stopped.exit_code, "scancel 7" in stopped.stderr) == (130, True)
    script = Path("submitted").read_text()
    for flag in ("array=0-1%1", "partition='a;b'", "mail-type=END", "time=60", "requeue"):
        assert f"#SBATCH --{flag}\n" in script
    assert " --cpus-per-task=1 " in script.partition("\nsrun ")[2]

    assert "Waiting for 3 runs" in wsl(f"{GRID_COMMAND} {flags}").stderr
    assert "still has jobs queued" in wsl(GRID_COMMAND).stderr
    assert Path("submitted").read_text() == script

    Path("queued").write_text("")  # squeue now reports every job as ended.
    monkeypatch.setattr(cluster, "time", time)
    canceled = wsl(f"{GRID_COMMAND} {flags}")
    assert Path("submitted").read_text().count("#!/bin/bash") == 2
    assert (canceled.exit_code, canceled.stderr.count("ended before the run")) == (1, 3)


def test_gpu_jobs_get_gpu_recipe_on_cpu_login_node(slurm, monkeypatch):
    monkeypatch.setattr(
        "wsl_core.data.loading.IN_MEMORY", wsl_core.DatasetSpec(name="blobs", summary="", target="")
    )
    data = make_blobs(row_count=8, shape=(16, 16, 3))
    recipes = []
    for gpus in (0, 1):
        result = wsl_core.bench(algo="cc", data=data, backbone="mlp", slurm={"gpus_per_node": gpus})
        (run,) = json.loads((result.folder / "bench.json").read_text())["runs"]
        recipes.append(run["settings"]["recipe"])
    assert recipes == ["quick", "paper"]


def test_sbatch_error_is_reported(slurm, wsl):
    (slurm / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    result = wsl(f"{GRID_COMMAND} --slurm partition=nope")
    assert (result.exit_code, "invalid partition" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("partiton=gpu", "Did you mean partition"),
        ("timeout_min=soon", "timeout_min must be an integer"),
        ("partition=a\nb", "one line"),
        ("sbatch.array=0-3", "sets sbatch.array itself"),
        ("sbatch.parsable=true", "reading the job IDs"),
        ("gpu", "expects KEY=VALUE"),
        ("partition=gpu", "has no sbatch"),
    ],
)
def test_invalid_options_are_rejected(wsl, monkeypatch, option, message):
    monkeypatch.setenv("PATH", "")
    result = wsl(GRID_COMMAND, "--slurm", option)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not Path("grid").exists()


def test_job_restarts_worker_after_failure():
    Path("failing.py").write_text(FAILING_PLUGIN)
    settings = {
        "algo": "failing.py:FailingAlgorithm",
        "data": make_blobs(),
        "epochs": 1,
        "seeds": 2,
    }
    result = wsl_core.bench(slurm={"cluster": "local"}, **settings)
    (error,) = result.failures.values()
    assert "unusable" in error
    assert len(result.report.cells[0].finished_seeds) == 1


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('[slurm]\ncluster = "local"\nsetup = "touch ran"', "--slurm"),
        ('"slurm.sbatch.comment" = "x"', "--slurm"),
        ('algo = "mine.py:Mine"', "--algo"),
        ('algo = ["cc", "mine.py:Mine"]', "--algo"),
    ],
)
def test_config_file_cannot_execute_code(wsl, text, hint):
    Path("mine.py").write_text("open('ran', 'w').close()")
    Path("untrusted.toml").write_text(text)
    for command in ("run", "bench smoke"):
        result = wsl(f"{command} --config untrusted.toml")
        assert (result.exit_code, hint in result.stderr) == (2, True)
    assert not Path("ran").exists()


def test_output_path_with_newline_is_rejected(slurm):
    with pytest.raises(wsl_core.InputError, match="one line of text"):
        wsl_core.bench(algo="cc", data=make_blobs(), slurm={}, out="a\nb")
    assert not Path("submitted").exists()


def test_stale_jobs_block_only_unfinished_runs(monkeypatch):
    settings = {"algo": "cc", "data": make_blobs(), "epochs": 1, "out": "grid"}
    monkeypatch.setenv("PATH", "")
    Path("grid/slurm").mkdir(parents=True)
    Path("grid/bench.json").write_text('{"format": 1, "runs": []}')
    Path("grid/slurm/jobs.json").write_text('[{"cluster": "slurm", "id": "7_0", "runs": []}]')
    with pytest.raises(wsl_core.InputError, match=r"delete grid.slurm.jobs\.json"):
        wsl_core.bench(**settings)
    (run,) = json.loads(Path("grid/bench.json").read_text())["runs"]
    wsl_core.run(**settings | {"out": Path("grid", run["folder"])})
    assert not wsl_core.bench(**settings).failures


def test_invalid_job_id_is_rejected():
    Path("slurm").mkdir()
    Path("slurm/jobs.json").write_text('[{"cluster": "local", "id": "seven", "runs": []}]')
    with pytest.raises(wsl_core.InputError, match=r"jobs\.json is corrupt"):
        JobQueue(Path(), has_pending_runs=True)


def test_false_sbatch_flag_is_omitted():
    flags = {"exclusive": "false", "requeue": False, "contiguous": "true", "nice": 0}
    parameters = options.build_executor_parameters(
        *options.parse_slurm_options({"sbatch": flags}), None
    )
    assert parameters["additional_parameters"] == {"contiguous": True, "nice": 0}


@pytest.mark.parametrize(
    ("key", "zero", "nonzero"),
    [
        ("sbatch.gpus", "0", "10"),
        ("sbatch.gpus", "false", 1),
        ("sbatch.gpus_per_task", "a100:0", "a100:1"),
        ("gres", "gpu:0,disk:1", "disk:0,gpu"),
    ],
)
def test_zero_gpu_count_is_no_gpu_request(key, zero, nonzero):
    assert not options.has_gpu_request(*options.parse_slurm_options({key: zero}))
    assert options.has_gpu_request(*options.parse_slurm_options({key: nonzero}))


def test_submission_hides_enclosing_job_and_keeps_sbatch_configuration(slurm, wsl, monkeypatch):
    (slurm / "sbatch").write_text("#!/bin/sh\nenv > environment; echo Submitted batch job 7\n")
    for name in ("SLURM_MEM_PER_NODE", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    wsl(f"{GRID_COMMAND} --slurm partition=gpu")
    variables = set(Path("environment").read_text().splitlines())
    assert {"SLURM_CONF=1", "SBATCH_ACCOUNT=1"} <= variables
    assert "SLURM_MEM_PER_NODE=1" not in variables
