"""Small datasets, builders and assertions shared by the tests."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import wsl_core
from wsl_core import Batch, Dataset, Monitor, Split, Task
from wsl_core.config.overrides import flatten_overrides
from wsl_core.data import loading
from wsl_core.experiment.plan import RunPlan

SMALL_RUN_SETTINGS = {"epochs": 4, "warmup": 2, "batch_size": 16}


def load_reference_cases(name):
    cases = json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())["cases"]
    return {case["name"]: case for case in cases}


def as_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def as_mask(values):
    return torch.tensor(values, dtype=torch.bool)


def assert_matches(actual, expected):
    torch.testing.assert_close(actual.double(), as_float64(expected), atol=1e-6, rtol=1e-6)


def make_task(candidates, network=torch.nn.Identity, epochs=200, warmup=0):
    """Build a `Task`. The default network is the identity, so a batch's views are its logits."""
    return Task(candidates, network, epochs, warmup)


def make_batch(candidates, *views, index=None):
    index = torch.arange(len(candidates)) if index is None else torch.tensor(index)
    return Batch(index, candidates, views)


def make_blobs(row_count=65, class_count=3, shape=(6,), q=0.4, seed=0):
    """Build well-separated classes with candidate sets: images if `shape` is 3-D, else features."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(class_count, *shape))

    def make_split(size):
        labels = np.arange(size) % class_count
        inputs = centers[labels] + 0.2 * rng.normal(size=(size, *shape))
        if len(shape) == 3:
            inputs = (128 + 50 * inputs).clip(0, 255).astype(np.uint8)
        true_mask = np.eye(class_count, dtype=bool)[labels]
        return Split(inputs, labels, true_mask | (rng.random((size, class_count)) < q))

    classes = tuple(f"class {index}" for index in range(class_count))
    return Dataset("blobs", classes, make_split(row_count), make_split(30))


def make_image_blobs(**options):
    return make_blobs(shape=(8, 8, 3), **options)


def run_training(data=None, **settings):
    return wsl_core.run(
        data=make_blobs() if data is None else data, **SMALL_RUN_SETTINGS | settings
    )


def make_plan(device="cpu", **settings):
    overrides = flatten_overrides(settings)
    return RunPlan.create(overrides, *loading.load_dataset(overrides), torch.device(device))


def encode_training_split(plan):
    return plan.encoder.encode(plan.problem.dataset.train, plan.problem.dataset.columns)


def has_same_weights(first_directory, second_directory):
    first = load_file(Path(first_directory, "model.safetensors"))
    second = load_file(Path(second_directory, "model.safetensors"))
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def read_metrics(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


class StopAfter(Monitor):
    """Raises `KeyboardInterrupt` at the end of `epoch`."""

    def __init__(self, epoch):
        self.epoch = epoch

    def epoch_end(self, record):
        if record["epoch"] == self.epoch:
            raise KeyboardInterrupt


def save_images(directory, *names):
    """Save random 20×20 images, tinted red if the name contains "ant"."""
    for seed, name in enumerate(names):
        pixels = np.random.default_rng(seed).integers(100, size=(20, 20, 3), dtype=np.uint8)
        pixels[..., 0] += 150 * ("ant" in name)
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(directory, name))
