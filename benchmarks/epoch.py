"""Time a CroSel epoch of the `paper` recipe: wsl against a plain PyTorch loop.

    python benchmarks/epoch.py --backbone wrn_28_2 --device cpu --rows 1280

Times are for an epoch after the warm-up, with both networks' steps and bank updates, scaled to
CIFAR-10's 50,000 rows. Each implementation first runs untimed, which excludes compilation and
kernel autotuning. On a GPU, wsl runs with compile=true and replay=true.
"""

import argparse
import time

import numpy as np
import torch
from plain_crosel import PlainCroSel

from wsl_core import Dataset, Split
from wsl_core.data import loading
from wsl_core.device import describe_device, find_device
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.experiment.plan import RunPlan

CIFAR10_ROW_COUNT = 50_000
TABLE_HEADER = (
    "| device | backbone | plain loop | wsl | ratio | augmentation | untimed first epoch |\n"
    "|---|---|---|---|---|---|---|"
)


def make_random_data(row_count):
    """Return random images and their candidate mask. Timings do not depend on the pixel values."""
    rng = np.random.default_rng(0)
    candidate_mask = rng.random((row_count, 10)) < 0.5
    candidate_mask[np.arange(row_count), rng.integers(10, size=row_count)] = True
    return rng.integers(256, size=(row_count, 32, 32, 3), dtype=np.uint8), candidate_mask


def make_dataset(inputs, candidate_mask):
    return Dataset("random", tuple("0123456789"), Split(inputs, candidates=candidate_mask))


def build_engine(settings, device):
    return Pipeline(RunPlan.create(settings, *loading.load_dataset(settings), device)).engine


def time_call(function, device):
    """Return the wall-clock seconds of `function()`, including the CUDA kernels that it queues."""
    start_time = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start_time


def time_baseline_epoch(backbone, device, row_count):
    PlainCroSel(*make_random_data(128), backbone, device).time_epoch()
    seconds = PlainCroSel(*make_random_data(row_count), backbone, device).time_epoch()
    return seconds * CIFAR10_ROW_COUNT / row_count


def time_wsl_epoch(backbone, device, row_count, **overrides):
    """Return the seconds of an epoch, of its batch augmentation alone, and of the first 4 steps."""
    images, candidate_mask = make_random_data(row_count)
    settings = {"data": make_dataset(images, candidate_mask), "recipe": "paper", "lr": 0.01}
    settings |= {"backbone": backbone, "validation": 0, "warmup": 0, "comix.dynamic": False}
    settings |= dict.fromkeys(("compile", "replay"), device.type == "cuda")
    # Select every label from the first epoch on.
    settings |= {"cross.history": 1, "cross.threshold": 0, "cross.candidate": False}
    engine = build_engine(settings | overrides, device)
    engine.selector.observe(torch.tensor(candidate_mask, device=device).float().expand(2, -1, -1))
    engine.load_modules(engine.state_dict())
    steps_per_epoch, engine.steps_per_epoch = engine.steps_per_epoch, 4
    first_seconds = time_call(engine.train_epoch, device)
    engine.steps_per_epoch = steps_per_epoch
    epoch_seconds = time_call(engine.train_epoch, device)
    augmentation_seconds = time_call(
        lambda: [None for peer_index in (0, 1) for _ in engine.iterate_batches(peer_index)], device
    )
    scale = CIFAR10_ROW_COUNT / row_count
    return epoch_seconds * scale, augmentation_seconds * scale, first_seconds


def benchmark_backbone(backbone, device, row_count, baseline_row_count=None, **overrides):
    """Time both implementations, and return a Markdown row for `TABLE_HEADER`."""
    baseline_seconds = time_baseline_epoch(backbone, device, baseline_row_count or row_count)
    epoch_seconds, augmentation_seconds, first_seconds = time_wsl_epoch(
        backbone, device, row_count, **overrides
    )
    return (
        f"| {describe_device(device)} | {backbone} | {baseline_seconds:.1f} s "
        f"| {epoch_seconds:.1f} s | {baseline_seconds / epoch_seconds:.1f}× "
        f"| {augmentation_seconds / epoch_seconds:.1%} | {first_seconds:.0f} s |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backbone", default="wrn_28_2")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, default=1280)
    parser.add_argument("--compile", action="store_true", help="use torch.compile on a CPU too")
    args = parser.parse_args()
    overrides = {"compile": True} if args.compile else {}
    print(TABLE_HEADER)
    print(benchmark_backbone(args.backbone, find_device(args.device), args.rows, **overrides))
