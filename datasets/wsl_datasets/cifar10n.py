"""CIFAR-10N: CIFAR-10's training images, each with the labels of three annotators."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core import Dataset, InputError, Source, Split, count
from wsl_datasets.benchmark_datasets import load_image_dataset
from wsl_datasets.catalog import CIFAR10N_URL
from wsl_datasets.readers import restricted_pickle
from wsl_datasets.readers.archives import Archive, translate_read_errors

LABEL_FILES = ("cifar10n.npz", "CIFAR-10_human.pt")
ANNOTATOR_KEYS = ("random_label1", "random_label2", "random_label3")
LABEL_KEYS = ("clean_label", *ANNOTATOR_KEYS)
DOWNLOAD_HINT = f"Get data/{LABEL_FILES[1]} from {CIFAR10N_URL}"
BATCH_COUNT, CLASS_COUNT, ROW_COUNT = 5, 10, 50_000


def load_dataset(source: Source, options: object) -> Dataset:
    path = _find_label_file(source.data_dir)
    true_labels, *votes = _read_labels(path)
    images = load_image_dataset(Source("cifar10", source.data_dir), options)
    order = _find_original_order(np.asarray(images.train.labels), true_labels)
    if order is None or len(images.classes) != CLASS_COUNT:
        raise InputError(
            f"Cannot verify which image each row of {path} belongs to: its {len(true_labels):,} "
            f"clean labels are not those of the {len(images.train):,} training images from "
            f"{images.origin}, in any order of CIFAR-10's five batches. Put a complete, unshuffled "
            "CIFAR-10 in --data-dir, such as torchvision's cifar-10-batches-py, and use the "
            f"authors' labels. {DOWNLOAD_HINT}."
        )
    # Restore the original order, so that ids and held-out rows are the same for every copy.
    is_reordered = bool((order != np.arange(len(order))).any())
    inputs = images.train.inputs[order] if is_reordered else images.train.inputs
    candidate_mask = np.eye(CLASS_COUNT, dtype=bool)[np.stack(votes)].sum(0) > 0
    miss_count = int((~candidate_mask[np.arange(len(inputs)), true_labels]).sum())
    notes = (
        f"Sets: the union of three annotators' labels, from {path}. Every row's true label matches"
        f"{', with the images restored to their original order' if is_reordered else ''}.",
        f"The true label is not a candidate in {count(miss_count, 'row')}.",
    )
    return replace(
        images,
        name=source.name,
        train=Split(inputs, true_labels, candidate_mask),
        test=images.test and replace(images.test, ids=None),
        annotators=ANNOTATOR_KEYS,
        notes=images.notes + notes,
    )


def _find_original_order(
    labels: NDArray[Any], true_labels: NDArray[Any]
) -> NDArray[np.int64] | None:
    """Return the index in a copy of each original row, or None if its `labels` are ambiguous.

    The Hub's copy has the five batches in another order. A batch's 10,000 labels identify it.
    """
    if len(labels) != len(true_labels) or len(true_labels) % BATCH_COUNT:
        return None
    matches = (true_labels.reshape(BATCH_COUNT, 1, -1) == labels.reshape(1, BATCH_COUNT, -1)).all(2)
    if (matches.sum(0) != 1).any() or (matches.sum(1) != 1).any():
        return None
    order: NDArray[np.int64] = (
        np.arange(len(labels)).reshape(BATCH_COUNT, -1)[matches.argmax(1)].ravel()
    )
    return order


def _find_label_file(data_dir: Path | None) -> Path:
    for name in LABEL_FILES:
        if data_dir and (data_dir / name).is_file():
            return data_dir / name
    location = f"in {data_dir.resolve()}" if data_dir else "in a directory passed as --data-dir"
    raise InputError(
        f"cifar10n needs its human labels. {DOWNLOAD_HINT}, and put it {location}. "
        f"The same arrays saved as {LABEL_FILES[0]} are also accepted."
    )


def _read_labels(path: Path) -> list[NDArray[np.int64]]:
    """Return the true labels, then each annotator's labels."""
    try:
        if path.suffix == ".pt":
            with translate_read_errors(path):
                arrays = restricted_pickle.load_integer_vectors(path)
        else:
            archive = Archive(path)
            keys = [key for key in LABEL_KEYS if key in archive.shapes]
            if any(math.prod(archive.shapes[key]) > ROW_COUNT for key in keys):
                raise InputError(f"{path} has more than CIFAR-10's {ROW_COUNT:,} rows.")
            arrays = {key: archive.read_array(key) for key in keys}
    except InputError as error:
        raise InputError(f"{error} {DOWNLOAD_HINT}.") from error
    for key in LABEL_KEYS:
        if key not in arrays:
            raise InputError(f"{path} has no {key}. {DOWNLOAD_HINT}.")
        array, shape = arrays[key], (arrays[LABEL_KEYS[0]].size,)
        is_numeric = array.dtype.kind in "iuf"
        if array.shape != shape or not is_numeric or not np.isin(array, range(CLASS_COUNT)).all():
            raise InputError(
                f"In {path}, {key} is not a class from 0 to 9 per row. {DOWNLOAD_HINT}."
            )
    return [arrays[key].astype(np.int64) for key in LABEL_KEYS]
