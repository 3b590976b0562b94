"""Check every algorithm on CUDA, then print the GPU rows of docs/performance.md.

    python benchmarks/gpu.py

The exit code is 1 if a check fails. `--device cpu` runs the checks without CUDA graphs.
"""

import argparse
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import epoch
import numpy as np
import torch

import wsl_core
from wsl_core import Dataset, Monitor, Split
from wsl_core.experiment import checkpoint
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

CLASS_COUNT, EPOCH_COUNT = 4, 6
BASE_SETTINGS = {"epochs": EPOCH_COUNT, "warmup": 2, "batch_size": 32, "precision": "float32"}
BASE_SETTINGS |= {"q": 0.3, "convnet.width": 8, "strong_view": "randaugment"}
CROSEL_VARIANTS = (
    {"backbone": "wrn_10_1", "optimizer": "sgd", "lr": 0.01},
    {"backbone": "mlp", "optimizer": "adam", "lr": 0.001, "mlp.dropout": 0.5, "mlp.masking": 0.1},
    {"convnet.depth": 3, "cross.bank": "pass", "main_view": "cutout"},
)
"""Settings that cover the other backbones and optimizers."""
COMPILE_TOLERANCE = 0.3
"""The maximum relative difference between the compiled and eager weight updates of an epoch."""


def make_pattern_split(row_count, seed):
    """Return 16×16 images that are a fixed pattern for each class, plus noise."""
    labels = np.arange(row_count) % CLASS_COUNT
    patterns = np.random.default_rng(0).normal(size=(CLASS_COUNT, 4, 4, 3))
    noise = np.random.default_rng(seed).normal(size=(row_count, 16, 16, 3))
    images = patterns.repeat(4, 1).repeat(4, 2)[labels] + noise
    return Split((128 + 40 * images).clip(0, 255).astype(np.uint8), labels)


DATASET = Dataset("patterns", tuple("abcd"), make_pattern_split(256, 1), make_pattern_split(200, 2))


class InterruptHalfway(Monitor):
    def epoch_end(self, record):
        if record["epoch"] == EPOCH_COUNT // 2:
            raise KeyboardInterrupt


def has_same_weights(*results):
    return len({Path(result.folder, "model.safetensors").read_bytes() for result in results}) == 1


class DeviceChecks:
    """The checks of one configuration. Each `check_*` method returns whether it passed."""

    def __init__(self, output_directory, device, settings):
        self.output_directory, self.device = Path(output_directory), device
        self.settings = BASE_SETTINGS | settings
        if "backbone" in settings:
            del self.settings["convnet.width"]

    def run_training(self, name, **overrides):
        """Train in the subdirectory `name`. Finished runs are cached, so checks can share them."""
        settings = {"device": self.device, "replay": self.device != "cpu"} | self.settings
        return wsl_core.run(data=DATASET, out=self.output_directory / name, **settings | overrides)

    def check_graph_replay(self):
        """Check that CUDA graph replay gives the same weights as eager execution."""
        eager = self.run_training("eager", replay=False)
        return has_same_weights(eager, self.run_training("reference"))

    def check_resume(self):
        """Check that a resumed run gives the same weights as an uninterrupted one."""
        with suppress(KeyboardInterrupt):
            self.run_training("resumed", monitor=InterruptHalfway())
        return has_same_weights(self.run_training("resumed"), self.run_training("reference"))

    def check_cpu_portability(self):
        """Check that the checkpoint resumes on a CPU, and the model has the same accuracy there."""
        with suppress(KeyboardInterrupt):
            self.run_training("moved", monitor=InterruptHalfway())
        moved = self.run_training("moved", device="cpu", replay=False)
        reference = self.run_training("reference")
        probabilities = wsl_core.load_model(reference.folder).probabilities(DATASET.test.inputs)
        cpu_accuracy = (probabilities.argmax(1) == DATASET.test.labels).mean()
        has_hardware_note = "resumed on other hardware" in " ".join(moved.notes)
        accuracy_error = abs(cpu_accuracy - reference.test_accuracy)
        return accuracy_error <= 0.01 and has_hardware_note == (self.device != "cpu")

    def check_compile(self):
        """Check that compiled and eager weight updates agree within `COMPILE_TOLERANCE`."""
        eager, compiled = (self.compute_weight_update(use_compile) for use_compile in (False, True))
        return bool((eager - compiled).norm() < COMPILE_TOLERANCE * eager.norm())

    def compute_weight_update(self, use_compile):
        """Return the change in the backbone's weights over four steps, in the default precision."""
        settings = self.settings | {"data": DATASET, "precision": "auto", "warmup": 0}
        settings |= {"optimizer": "sgd", "lr": 0.003, "backbone_lr": 1, "batch_size": 64}
        # Compiled code samples different random numbers.
        settings |= {key: 0 for key in ("mlp.dropout", "mlp.masking") if key in settings}
        settings |= {"compile": use_compile, "replay": use_compile and self.device != "cpu"}
        engine = epoch.build_engine(settings, torch.device(self.device))
        if engine.selector:  # Fill the memory banks, so that co-mix is active.
            for _ in range(3):
                engine.selector.observe(engine.candidate_mask.float().expand(2, -1, -1))
            engine.load_modules(engine.state_dict())
        weights = list(engine.prediction_networks[0].backbone.parameters())
        initial_weights = torch.cat([weight.detach().flatten() for weight in weights])
        engine.train_epoch()
        return torch.cat([weight.detach().flatten() for weight in weights]) - initial_weights


CHECKS = {
    "replayed = eager": DeviceChecks.check_graph_replay,
    "resumed = uninterrupted": DeviceChecks.check_resume,
    "on a CPU": DeviceChecks.check_cpu_portability,
    "compiled ≈ eager": DeviceChecks.check_compile,
}


def check_configuration(device, settings):
    """Run `CHECKS` on one configuration, print its table row, and return whether all passed."""
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    # Checkpoint every epoch, so that the runs resume after the warm-up.
    checkpoint.MIN_INTERVAL_SECONDS = checkpoint.INTERVAL_TO_SAVE_TIME_RATIO = 0
    statuses = []
    with tempfile.TemporaryDirectory() as output_directory:
        checks = DeviceChecks(output_directory, device, settings)
        for check in CHECKS.values():
            try:
                statuses.append("pass" if check(checks) else "FAIL")
            except Exception:
                print(settings, traceback.format_exc(), file=sys.stderr)
                statuses.append("ERROR")
    print(f"| {' '.join(map(str, settings.values()))} | {' | '.join(statuses)} |", flush=True)
    return set(statuses) == {"pass"}


def check_algorithms(algorithms, device, worker_count):
    """Check each algorithm in a worker process, and return whether all passed."""
    cases = [{"algo": "crosel", **variant} for variant in CROSEL_VARIANTS if "crosel" in algorithms]
    cases += [{"algo": algo} for algo in algorithms]
    print(f"| case | {' | '.join(CHECKS)} |\n|---|{'---|' * len(CHECKS)}", flush=True)
    # One process per case, because a failed graph capture can leave the CUDA context unusable.
    with (
        patch.dict(os.environ, WSL_TENSORBOARD="0", TORCHINDUCTOR_COMPILE_THREADS="1"),
        ProcessPoolExecutor(worker_count, max_tasks_per_child=1) as pool,
    ):
        return all(list(pool.map(partial(check_configuration, device), cases)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--algo", help="comma-separated algorithm names (default: all)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=max(1, os.cpu_count() - 2))
    parser.add_argument("--only", choices=("checks", "speed"))
    args, all_passed = parser.parse_args(), True
    if args.only != "speed":
        registered = [spec.name for spec in get_registry().list_specs(AlgorithmSpec)]
        algorithms = args.algo.split(",") if args.algo else registered
        all_passed = check_algorithms(algorithms, args.device, args.workers)
    if args.only != "checks":
        print(f"\n{epoch.TABLE_HEADER}")
        device = torch.device(args.device)
        for backbone, row_count in (("wrn_28_2", epoch.CIFAR10_ROW_COUNT), ("wrn_34_10", 12_288)):
            print(epoch.benchmark_backbone(backbone, device, row_count, 4096), flush=True)
    sys.exit(not all_passed)
