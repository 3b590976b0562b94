"""Compares a run on two CPU processes under torchrun with a single-process run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from utils import has_same_weights, make_blobs, read_metrics, run_training

# The batch size is odd, so that one shard is padded.
DETERMINISTIC_SETTINGS = {
    "batch_size": 15,
    "precision": "float32",
    "mlp": {"dropout": 0, "width": 16},
}
DETERMINISTIC_SETTINGS |= {"optimizer": "sgd", "lr": 0.05}
ALGORITHMS = ("crosel", "pico", "lws", "pop")
TRAINING_SCRIPT = f"""
from contextlib import suppress
from utils import *
from wsl_core.experiment import checkpoint
from wsl_core.learners.neural.engine import Engine

for algo in {ALGORITHMS}:
    run_training(out=algo, algo=algo, **{DETERMINISTIC_SETTINGS})

checkpoint.MIN_INTERVAL_SECONDS = checkpoint.INTERVAL_TO_SAVE_TIME_RATIO = 0
settings = dict(data=make_image_blobs(), convnet=dict(width=8), epochs=5)
run_training(out="uninterrupted", **settings)
train_epoch = Engine.train_epoch

def stop_after_third_epoch(self, *arguments):
    if self.epoch == 3:
        raise KeyboardInterrupt
    return train_epoch(self, *arguments)

Engine.train_epoch = stop_after_third_epoch
with suppress(KeyboardInterrupt):
    run_training(out="resumed", **settings)
Engine.train_epoch = train_epoch
assert run_training(out="resumed", **settings) == run_training(out="resumed", **settings)
try:
    run_training(out="resumed", seed=1, **settings)
except wsl_core.InputError as error:
    print("InputError: " + str(error))
"""
COMMAND_SCRIPT = """
import atexit, sys, weakref
from contextlib import suppress
import torch
from utils import *
from wsl_core.cli import program
from wsl_core.learners.neural import distributed

# Registered first, so that it runs last.
atexit.register(lambda: sys.stderr.write(f"Group destroyed: {group() is None}\\n"))
run_training(out="run", data=make_image_blobs(), algo="cc", backbone="wrn_10_1", epochs=1)
group = weakref.ref(torch.distributed.group.WORLD)
with suppress(KeyboardInterrupt), distributed.init_distributed(torch.device("cpu")):
    raise KeyboardInterrupt
program()
"""
LOST_PROCESS_SCRIPT = """
import os, sys
from wsl_core.cli import program
from wsl_core.learners.neural.engine import Engine

if os.environ["RANK"] == "1":
    Engine.train_epoch = lambda self: os._exit(0)
sys.argv[1:] = "run --q 0.3 --algo cc --out run".split()
program()
"""
TIMEOUT_SECONDS = 200


def run_rank(script, environment):
    os.environ.update(environment)
    with Path("output").open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    exec(script, {})


@pytest.fixture
def run_two_ranks(forkserver):
    """Return a function that runs a script as torchrun would, without importing torch 3 times."""

    def run_two_ranks(script):
        """Return the exit codes, and the output of both ranks."""
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        environment = {
            "MASTER_ADDR": store.host,
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": "2",
        }
        processes = [
            forkserver.Process(target=run_rank, args=(script, environment | {"RANK": rank}))
            for rank in "01"
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            process.kill()
        return [process.exitcode for process in processes], Path("output").read_text()

    return run_two_ranks


def test_two_processes_match_one_and_resume_exactly(run_two_ranks):
    exit_codes, output = run_two_ranks(TRAINING_SCRIPT)
    assert exit_codes == [0, 0], output
    assert output.count("InputError: resumed") == 2
    for algo in ALGORITHMS:
        reference_directory = run_training(make_blobs(), algo=algo, **DETERMINISTIC_SETTINGS).folder
        weights = (
            load_file(Path(path, "model.safetensors")) for path in (algo, reference_directory)
        )
        torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
        for actual, expected in zip(
            read_metrics(algo), read_metrics(reference_directory), strict=True
        ):
            for metric in ("loss", "selection_ratio", "test_accuracy"):
                assert (actual[metric] or 0) == pytest.approx(expected[metric] or 0, rel=1e-3)
    assert has_same_weights("uninterrupted", "resumed")
    assert read_metrics("resumed")[-1]["test_accuracy"] > 0.9


def test_torchrun_prints_one_result_and_destroys_the_process_group_before_exit():
    """Otherwise Gloo may abort. Neither timm's import nor an interrupt may retain the group."""
    Path("script.py").write_text(COMMAND_SCRIPT)
    launcher = "-m torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1"
    command = "script.py run --q 0.3 --backbone mlp --epochs 3 --json --out command"
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    process = subprocess.run(
        [sys.executable, *launcher.split(), *command.split()],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["test_accuracy"] > 0.8
    assert process.stderr.count("× 2") == 1
    assert process.stderr.count("Group destroyed: True") == 2


def test_lost_process_is_one_error(run_two_ranks):
    exit_codes, output = run_two_ranks(LOST_PROCESS_SCRIPT)
    assert exit_codes == [1, 0]
    assert "Error: Another process of this run ended" in output
    assert "RuntimeError" not in output
