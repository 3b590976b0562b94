"""Finds the rows that share an id or have identical inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.dataset import Split
from wsl_core.seeding import make_rng

MIN_CHANCE_COPIES = 5
"""A table is discrete if independent columns would give the average row this many copies."""
MIN_COMMON_COUNT, MIN_COMMON_FRACTION = 10, 0.05
"""An input above both limits is a common value of the population, not a duplicated record."""
FREQUENCY_SAMPLE_ROWS = 10_000


def hash_inputs(inputs: NDArray[Any]) -> NDArray[np.uint64]:
    """Return an (N,) 64-bit hash of each row. Features are compared as float32."""
    byte_count = math.prod(inputs.shape[1:]) * (4 if inputs.ndim == 2 else 1)
    word_count = math.ceil(byte_count / 8)
    multipliers = make_rng(0, "row hash").integers(2**64, size=word_count, dtype=np.uint64) | 1
    hashes = np.empty(len(inputs), np.uint64)
    for rows in iterate_row_blocks(len(inputs), 8 * byte_count):  # 512 KiB fit in the CPU cache.
        block = inputs[rows]
        if block.ndim == 2:  # Give -0.0 and every NaN a canonical bit pattern.
            block = block.astype(np.float32, order="C") + np.float32(0)
            block[np.isnan(block)] = np.nan
        words = np.zeros((len(block), word_count), np.uint64)
        words.view(np.uint8)[:, :byte_count] = block.reshape(len(block), -1).view(np.uint8)
        # A product modulo 2⁶⁴ discards most of a word's high bits, so fold them into the low ones.
        words ^= words >> 32
        words ^= words >> 16
        hashes[rows] = words @ multipliers
    return hashes


def find_row_groups(split: Split, row_ids: list[str]) -> NDArray[np.int64]:
    """Return the index of the first row of each row's group, as an (N,) array.

    Rows with the same non-empty id, the same `split.group_ids` value or duplicated inputs are in
    one group, transitively.
    """
    groupings = [_find_input_groups(split.inputs)]
    if split.group_ids is not None:
        groupings.append(_find_first_occurrences(split.group_ids))
    if len(set(row_ids)) < len(row_ids):
        first_rows: dict[str, int] = {}
        id_groups = [
            first_rows.setdefault(row_id, row) if row_id else row
            for row, row_id in enumerate(row_ids)
        ]
        groupings.append(np.array(id_groups))
    if len(groupings) == 1:
        return groupings[0]

    from scipy.sparse import coo_array, csgraph

    edges = np.tile(np.arange(len(split)), len(groupings)), np.concatenate(groupings)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(split), len(split)))
    return _find_first_occurrences(csgraph.connected_components(graph, directed=False)[1])


def find_shared_ids(
    train: Split, train_indices: NDArray[np.int64], test: Split, test_indices: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Return a mask of the `test_indices` that share an id or a group id with `train_indices`."""
    is_shared = _find_shared_row_ids(train, train_indices, test, test_indices)
    if train.group_ids is not None and test.group_ids is not None:
        is_shared |= np.isin(test.group_ids[test_indices], train.group_ids[train_indices])
    return is_shared


def _find_shared_row_ids(
    train: Split, train_indices: NDArray[np.int64], test: Split, test_indices: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Return a mask of the `test_indices` whose id also occurs in a row of `train_indices`.

    If both sets of rows are numbered consecutively from 0 or 1, as separate files often are, equal
    ids identify one record only if the inputs are identical too.
    """
    is_shared = np.zeros(len(test_indices), bool)
    if train.ids is None or test.ids is None:
        return is_shared
    train_ids, test_ids = train.ids[train_indices], test.ids[test_indices]
    if test_ids.dtype.kind in "iu" and np.array_equal(test.ids, np.arange(len(test))):
        return is_shared  # A reader's default ids.
    train_rows = dict(zip(map(str, train_ids.tolist()), train_indices.tolist(), strict=True))
    train_rows.pop("", None)
    matches = np.array([train_rows.get(str(row_id), -1) for row_id in test_ids.tolist()])
    is_shared = matches >= 0
    if is_shared.any() and _is_row_numbering(train_ids) and _is_row_numbering(test_ids):
        test_hashes = hash_inputs(test.inputs)[test_indices]
        is_shared &= hash_inputs(train.inputs)[matches] == test_hashes
    return is_shared


def _is_row_numbering(ids: NDArray[Any]) -> bool:
    """Return whether `ids` are the consecutive integers from 0 or from 1."""
    start = int(str(ids[0]) == "1")
    return all(str(row_id) == str(number) for number, row_id in enumerate(ids, start))


def _find_input_groups(inputs: NDArray[Any]) -> NDArray[np.int64]:
    """Return the index of the first row that each row duplicates, or else its own index.

    Inputs that repeat naturally are not duplicates. New data repeats them too, and holding out all
    of their rows would remove a part of the input space from training.
    """
    rows, groups = np.arange(len(inputs)), _find_first_occurrences(hash_inputs(inputs))
    copy_counts = np.bincount(groups)[groups]
    if inputs.ndim == 2 and copy_counts.mean() >= MIN_CHANCE_COPIES and _is_discrete(inputs):
        return rows
    is_common = copy_counts > max(MIN_COMMON_COUNT, MIN_COMMON_FRACTION * len(rows))
    return np.where(is_common, rows, groups)


def _is_discrete(inputs: NDArray[Any]) -> bool:
    """Return whether the columns have so few values that identical rows are expected by chance."""
    sample_size = min(len(inputs), FREQUENCY_SAMPLE_ROWS)
    rows = np.sort(make_rng(0, "frequencies").choice(len(inputs), sample_size, replace=False))
    expected_copies = float(len(inputs))
    for column in inputs.T:
        frequencies = np.unique(column[rows], return_counts=True)[1] / sample_size
        expected_copies *= frequencies @ frequencies
        if expected_copies < MIN_CHANCE_COPIES:
            return False
    return True


def _find_first_occurrences(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return, for each element, the index of the first element that equals it."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]
