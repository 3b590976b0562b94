"""Every algorithm and command on a simulated CUDA device."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import simulated_cuda
import wsl_core
from test_plugin_api import LoggingAlgorithm, ManualAdam, SelectNothing, build_engine, train_epochs
from utils import (
    StopAfter,
    has_same_weights,
    make_blobs,
    make_image_blobs,
    read_metrics,
    run_training,
)
from wsl_core import Regularizer
from wsl_core.benchmarking import workers
from wsl_core.cli import main
from wsl_core.experiment import checkpoint
from wsl_core.learners.neural import acceleration, cuda_graphs
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")

ALGORITHMS = [spec.name for spec in get_registry().list_specs(AlgorithmSpec)]
EAGER_OPTIONS = "--set compile=false --set replay=false"
EARLY_START = {
    "alim": {"start": 1},
    "fredis": {"interval": 2},
    "pop": {"window": 1},
}
"""Options under which each algorithm's late parts begin within the test's epochs."""
PLUGIN_SOURCE = """
import torch
from wsl_core import Algorithm

class Plugin(Algorithm):
    scale = 1.0

    def __init__(self, task, options):
        super().__init__(task, options)
        self.prior = torch.ones(task.num_classes)

    def loss(self, batch):
        self.scale *= 0.9
        logits = self.net(batch.x)
        return ({}).square().mean()
"""


@pytest.fixture(scope="module")
def simulator_process(forkserver):
    with ProcessPoolExecutor(1, forkserver, simulated_cuda.install_simulator) as executor:
        yield executor


@pytest.fixture
def simulate(simulator_process):
    """Return a function that calls `function(*args, **kwargs)` in the simulator's process."""

    def call_remotely(function, *args, **kwargs):
        call = (Path.cwd(), dict(os.environ), function, args, kwargs)
        result, operation_count = simulator_process.submit(call_in_environment, *call).result()
        call_remotely.operation_count = operation_count
        return result

    return call_remotely


def call_in_environment(directory, environment, function, args, kwargs):
    simulated_cuda.state.operation_count = 0
    with chdir(directory), patch.dict(os.environ, environment, clear=True):
        return function(*args, **kwargs), simulated_cuda.state.operation_count


def train_eager_and_replayed(data, **settings):
    """Train into eager/ and replayed/. Return the eager result and the number of graph replays."""
    settings |= {"device": "cuda", "compile": False, "score_every": 0}
    result = run_training(data, out="eager", replay=False, **settings)
    simulated_cuda.state.replay_count = 0
    run_training(data, out="replayed", replay=True, **settings)
    return result, simulated_cuda.state.replay_count


def train_plugin_eager_and_replayed():
    """Skip the validation of `replayable`, which a plugin file cannot declare."""
    with patch.object(acceleration, "check_replay"):
        return train_eager_and_replayed(make_blobs(), algo="plugin.py:Plugin")


class AlternatingRegularizer(Regularizer):
    """Has batches in one peer per epoch, of the same shapes as the algorithm's."""

    views, is_active = ("weak",), True

    def begin_epoch(self, epoch, selection):
        self.is_active = not self.is_active

    def rows(self, selection):
        return selection.rows & self.is_active

    def loss(self, net, batch):
        penalty = net(batch.x).square().mean()
        self.log_metric("penalty", penalty)
        return penalty


def train_with_alternating_regularizer(replay):
    """Return each epoch's metrics, and the number of graph replays."""
    components = (LoggingAlgorithm, SelectNothing, AlternatingRegularizer)
    engine = build_engine(*components, device="cuda", replay=replay, batch_size=4)
    engine.peers[0].regularizer.is_active = False
    simulated_cuda.state.replay_count = 0
    return [train_epochs(engine, 1).metrics for _ in range(3)], simulated_cuda.state.replay_count


def has_manual_optimizer_moved_head():
    engine = build_engine(ManualAdam, device="cuda")
    head = engine.prediction_networks[0].head
    initial_weight = head.weight.detach().cpu().clone()
    train_epochs(engine, 1)
    return not torch.equal(head.weight.cpu(), initial_weight)


def train_until_interrupted(data, **settings):
    with (
        patch.multiple(checkpoint, MIN_INTERVAL_SECONDS=0, INTERVAL_TO_SAVE_TIME_RATIO=0),
        suppress(KeyboardInterrupt),
    ):
        run_training(data, monitor=StopAfter(3), **settings)


def invoke_command(command):
    with patch.object(workers, "_run_worker_loop", serve_with_simulator):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def serve_with_simulator(*args):
    """Replace the entry point of a benchmark worker, which is a newly spawned process."""
    simulated_cuda.install_simulator()
    workers._run_worker_loop(*args)


def get_device_name(run_directory):
    return json.loads(Path(run_directory, "config.json").read_text())["hardware"]["name"]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_replay_matches_eager_training(simulate, algo):
    settings = {"algo": algo, "mlp": {"width": 16}, "epochs": 4, "warmup": 1}
    if algo in EARLY_START:
        settings[algo] = EARLY_START[algo]
    result, replay_count = simulate(train_eager_and_replayed, make_blobs(row_count=32), **settings)
    assert not [note for note in result.notes if "never began" in note]
    assert get_device_name("eager") == simulated_cuda.DEVICE_NAME
    assert replay_count >= 4
    assert has_same_weights("eager", "replayed")


@pytest.mark.parametrize("recipe", ["quick", "fast", "paper"])
def test_replay_matches_eager_training_on_images(simulate, recipe):
    settings = {"recipe": recipe, "backbone": "convnet", "convnet": {"width": 8}, "warmup": 1}
    _, replay_count = simulate(
        train_eager_and_replayed, make_image_blobs(row_count=40, class_count=10), **settings
    )
    assert replay_count >= 6
    assert has_same_weights("eager", "replayed")


def test_replay_logs_metrics_and_recaptures_when_the_regularizer_changes_peer(simulate):
    eager_metrics, _ = simulate(train_with_alternating_regularizer, replay=False)
    metrics, replay_count = simulate(train_with_alternating_regularizer, replay=True)
    assert metrics == eager_metrics
    assert replay_count == 3 * (6 - cuda_graphs.CAPTURE_WARMUP_STEPS)


def test_optimizer_created_on_the_cpu_updates_parameters_on_the_device(simulate):
    assert simulate(has_manual_optimizer_moved_head)


@pytest.mark.parametrize("replay", [False, True])
def test_resumed_run_matches_uninterrupted_run(simulate, replay):
    settings = {"device": "cuda", "compile": False, "replay": replay, "mlp": {"width": 16}}
    simulate(run_training, make_blobs(), out="uninterrupted", **settings)
    simulate(train_until_interrupted, make_blobs(), out="resumed", **settings)
    first_records = read_metrics("resumed")
    assert len(first_records) == 3
    simulate(run_training, make_blobs(), out="resumed", **settings)
    assert read_metrics("resumed")[:3] == first_records
    assert has_same_weights("uninterrupted", "resumed")


def test_run_labels_predict_and_report_commands(simulate):
    data = make_blobs()
    np.savez(
        "train.npz", X=data.train.inputs, y=data.train.labels, candidates=data.train.candidates
    )
    np.savez("new.npz", X=data.test.inputs)
    simulate(invoke_command, f"run --data train.npz --epochs 10 --out run {EAGER_OPTIONS}")
    assert get_device_name("run") == simulated_cuda.DEVICE_NAME
    assert len(simulate(invoke_command, "labels run").splitlines()) == 1 + 65
    predictions = simulate(invoke_command, "predict run new.npz").splitlines()[1:]
    assert simulate.operation_count > 0
    assert [int(line.split(",")[1]) for line in predictions] == data.test.labels.tolist()
    assert "crosel" in simulate(invoke_command, "report run --format md")
    cpu_probabilities = wsl_core.load_model("run").probabilities(data.test.inputs)
    assert cpu_probabilities.argmax(1).tolist() == data.test.labels.tolist()


def test_bench_command(simulate):
    options = f"--data digits --q 0.3 --backbone mlp --epochs 2 --batch-size 512 {EAGER_OPTIONS}"
    simulate(invoke_command, f"bench --algo crosel,cc --seeds 1 --workers 1 --out grid {options}")
    run_directories = [path.parent for path in Path("grid").glob("*/model.safetensors")]
    assert list(map(get_device_name, run_directories)) == [simulated_cuda.DEVICE_NAME] * 2


def test_plugin_check_command(simulate):
    assert (
        simulate(invoke_command, "plugin check cc --set backbone=mlp --set mlp.width=32").count(
            "pass  "
        )
        == 6
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("logits + self.prior", "on the same device"),
        ("logits @ torch.eye(3)", "on the same device"),
        ("logits + logits.detach().numpy().max()", "numpy"),
        ("logits + logits.max().item()", "stream is capturing: it reads a tensor's value"),
        ("logits + self.prior.to(logits.device)", "stream is capturing: it copies"),
    ],
)
def test_simulator_rejects_invalid_cuda_code(simulate, expression, message):
    Path("plugin.py").write_text(PLUGIN_SOURCE.format(expression))
    assert run_training(algo="plugin.py:Plugin", device="cpu").status == "done"
    with pytest.raises((RuntimeError, TypeError), match=message):
        simulate(train_plugin_eager_and_replayed)


def test_simulated_replay_skips_python_state(simulate):
    Path("plugin.py").write_text(PLUGIN_SOURCE.format("logits - self.scale"))
    simulate(train_plugin_eager_and_replayed)
    assert not has_same_weights("eager", "replayed")
