"""Time each algorithm's epoch relative to CC's, and its checkpoint, with the `quick` recipe."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from epoch import build_engine, make_dataset, make_random_data, time_call

from wsl_core.device import find_device
from wsl_core.experiment.checkpoint import Checkpointer
from wsl_core.experiment.history import History
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

TABLE_ROW_COUNT, IMAGE_COUNT = 12_800, 512


def time_epoch_and_checkpoint(algo, dataset, device):
    """Return the seconds of an epoch after the warm-up, and of saving a checkpoint."""
    settings = {"algo": algo, "data": dataset, "validation": 0, "warmup": 0, "batch_size": 256}
    if algo == "crosel":
        settings["cross.history"] = 1
    engine = build_engine(settings, device)
    engine.train_epoch()
    with tempfile.TemporaryDirectory() as directory:
        checkpointer = Checkpointer(Path(directory, "checkpoint.pt"), engine, History())
        checkpoint_seconds = time_call(checkpointer.save_if_due, device)
    return time_call(engine.train_epoch, device), checkpoint_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = find_device(parser.parse_args().device)
    features = np.random.default_rng(0).normal(size=(TABLE_ROW_COUNT, 100))
    table = make_dataset(features, make_random_data(TABLE_ROW_COUNT)[1])
    images = make_dataset(*make_random_data(IMAGE_COUNT))
    print("| algorithm | table | images | checkpoint |\n|---|---|---|---|")
    cc_table_seconds, cc_image_seconds = (
        min(time_epoch_and_checkpoint("cc", dataset, device)[0] for _ in range(3))
        for dataset in (table, images)
    )
    for spec in get_registry().list_specs(AlgorithmSpec):
        if not spec.candidates:
            table_seconds, _ = time_epoch_and_checkpoint(spec.name, table, device)
            image_seconds, checkpoint_seconds = time_epoch_and_checkpoint(spec.name, images, device)
            print(
                f"| {spec.name} | {table_seconds / cc_table_seconds:.1f}× "
                f"| {image_seconds / cc_image_seconds:.1f}× | {1000 * checkpoint_seconds:.0f} ms |",
                flush=True,
            )
    print(
        f"\nCC: {TABLE_ROW_COUNT / cc_table_seconds:,.0f} rows/s, "
        f"{IMAGE_COUNT / cc_image_seconds:,.0f} images/s"
    )
