"""`split=hashed`: holds out groups of rows by a seeded hash of their ids.

A group's assignment depends only on its own id and on the groups before it, so appending rows does
not change it.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from wsl_core.config.schema import HoldoutConfig
from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.dataset import Dataset
from wsl_core.data.duplicates import find_row_groups
from wsl_core.seeding import derive_seed, make_rng

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

COUNT_TOLERANCE = 0.1
"""The relative deviation from the requested number of groups at which the hash is overridden."""
QUOTA_BLOCK_SIZE = 1024
MAX_FALLBACK_ATTEMPTS = 100


def sample_hashed_holdout(dataset: Dataset, holdout: HoldoutConfig, seed: int) -> tuple[Mask, Mask]:
    """Return masks of the validation rows and of the test rows."""
    split, row_ids = dataset.train, dataset.train.names
    first_rows, groups = np.unique(find_row_groups(split, row_ids), return_inverse=True)
    keys = ((row_ids[row] or str(row)).encode(errors="replace") for row in first_rows.tolist())
    checksums = np.fromiter(map(zlib.crc32, keys), np.uint64, len(first_rows))
    is_training = np.ones(len(split), bool) if split.validation is None else split.validation == 0
    is_required = np.zeros(len(first_rows), bool)
    is_required[groups[_find_first_class_rows(dataset, np.flatnonzero(is_training))]] = True
    available, masks = np.arange(len(first_rows)), {}
    for name, fraction in (("test", holdout.test), ("validation", holdout.validation)):
        is_held_out = np.zeros(len(first_rows), bool)
        if fraction:
            scores = _hash_to_unit_interval(checksums[available], derive_seed(seed, name))
            is_held_out[available] = _apply_quota(
                scores < fraction, is_required[available], fraction, make_rng(seed, name).random()
            )
            if not is_held_out.any():
                ranked = available[scores.argsort()[:MAX_FALLBACK_ATTEMPTS]]
                is_held_out[_find_redundant_group(dataset, groups, ranked, is_training)] = True
        masks[name], available = is_held_out[groups], available[~is_held_out[available]]
        is_training &= ~masks[name]
    return masks["validation"], masks["test"]


def _hash_to_unit_interval(values: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """Map `values` to uniform numbers in [0, 1), with the finalizer of SplitMix64."""
    values = values + np.uint64(seed)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((values ^ (values >> 31)) >> 11) / 2**53


def _apply_quota(is_drawn: Mask, is_required: Mask, fraction: float, offset: float) -> Mask:
    """Return the groups to hold out: the drawn ones, corrected so every prefix is near `fraction`.

    Required groups are never held out. `offset`, in [0, 1), randomizes the rounding of the bounds.
    """
    targets = fraction * np.arange(1, len(is_drawn) + 1)
    minima = np.floor((1 - COUNT_TOLERANCE) * targets + offset)
    maxima = np.floor((1 + COUNT_TOLERANCE) * targets + offset) + 1
    is_held_out, total = is_drawn & ~is_required, 0
    for start in range(0, len(is_drawn), QUOTA_BLOCK_SIZE):
        block = slice(start, start + QUOTA_BLOCK_SIZE)
        totals = total + is_held_out[block].cumsum()
        if ((minima[block] <= totals) & (totals <= maxima[block])).all():
            total = int(totals[-1])
            continue
        for index in (start + np.flatnonzero(~is_required[block])).tolist():
            is_allowed = is_drawn[index] and total < maxima[index]
            is_held_out[index] = is_allowed or total < minima[index]
            total += int(is_held_out[index])
    return is_held_out


def _find_first_class_rows(dataset: Dataset, rows: Indices) -> Indices:
    """Return each class's first row among `rows`, and its first row with no other candidate.

    True labels are read only if the dataset has no candidate sets. Unlabeled rows are skipped.
    """
    split, class_count = dataset.train, len(dataset.classes)
    if split.candidates is None:
        if split.labels is None:
            return rows[:0]
        rows = rows[split.labels[rows] >= 0]
        return rows[np.unique(split.labels[rows], return_index=True)[1]]
    first_rows = np.full((2, class_count), -1)
    for block in iterate_row_blocks(len(rows), class_count):
        mask = split.candidates[rows[block]].astype(bool, copy=False)
        set_sizes = mask.sum(1, keepdims=True)
        for found, max_size in zip(first_rows, (class_count - 1, 1), strict=True):
            eligible = mask & (set_sizes <= max_size)
            new_classes = np.flatnonzero((found < 0) & eligible.any(0))
            found[new_classes] = rows[block][eligible[:, new_classes].argmax(0)]
        if first_rows.min() >= 0:
            break
    return np.extract(first_rows >= 0, first_rows)


def _find_redundant_group(
    dataset: Dataset, groups: Indices, ranked_groups: Indices, is_training: Mask
) -> list[int]:
    """Return the first of `ranked_groups` that training can spare, as a list of at most one.

    Training must keep two rows, and a row of each class.
    """
    class_counts = _count_class_rows(dataset, np.flatnonzero(is_training))
    for group in ranked_groups.tolist():
        rows = np.flatnonzero(is_training & (groups == group))
        is_last = (_count_class_rows(dataset, rows) == class_counts) & (class_counts > 0)
        if is_training.sum() - len(rows) >= 2 and not is_last.any():
            return [group]
    return []


def _count_class_rows(dataset: Dataset, rows: Indices) -> Indices:
    """Return, for each class, the number of labeled `rows` that have it as a candidate."""
    split, counts = dataset.train, np.zeros(len(dataset.classes), np.int64)
    if split.candidates is not None:
        for block in iterate_row_blocks(len(rows), len(counts)):
            mask = split.candidates[rows[block]]
            counts += np.count_nonzero(mask[~mask.all(1)], 0)
    elif split.labels is not None:
        labels = split.labels[rows]
        np.add.at(counts, labels[labels >= 0], 1)
    return counts
