"""Reader of the files that torchvision's dataset classes download."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torchvision.datasets

from wsl_core import Dataset, InputError, Split


def read_dataset(class_name: str, root: Path) -> Dataset:
    """Load `torchvision.datasets.<class_name>` from `root`, without downloading."""
    cls = getattr(torchvision.datasets, class_name)
    try:
        if class_name == "SVHN":
            train, test = (cls(root, split=split) for split in ("train", "test"))
            splits = [_build_split(s.data.transpose(0, 2, 3, 1), s.labels) for s in (train, test)]
        else:
            train, test = (cls(root, train=is_train) for is_train in (True, False))
            splits = [_build_split(split.data, split.targets) for split in (train, test)]
    except Exception as error:  # MNIST's files have no checksum, so any exception is possible.
        raise InputError(
            f"torchvision's {class_name} files in {root} are incomplete or corrupt. "
            "Download them again."
        ) from error
    classes = tuple(getattr(train, "classes", "0123456789"))
    groups = _read_superclasses(root / train.base_folder) if class_name == "CIFAR100" else None
    return Dataset(class_name, classes, splits[0], splits[1], groups=groups, origin=str(root))


def _build_split(images: Any, labels: Any) -> Split:
    pixels = np.ascontiguousarray(images)
    return Split(pixels.reshape(*pixels.shape[:3], -1), np.asarray(labels, np.int64))


def _read_superclasses(directory: Path) -> tuple[int, ...]:
    # Safe to unpickle: torchvision has just verified this file against the official checksum.
    batch = pickle.loads((directory / "train").read_bytes(), encoding="latin1")
    coarse = dict(zip(batch["fine_labels"], batch["coarse_labels"], strict=True))
    return tuple(coarse[fine] for fine in sorted(coarse))
