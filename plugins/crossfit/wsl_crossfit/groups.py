"""Groups of rows that are held out together, such as the copies of one record."""

import torch
from torch import Tensor

MAX_GROUP_SIZE = 512
MAX_GROUP_FRACTION = 0.25
MAX_BLOCK_ROW_COUNT = 4096


def split_large_groups(groups: Tensor) -> Tensor:
    """Return (N,) group indices in which each row of an oversized group is its own group.

    Holding out a group takes memory quadratic in its size, and needs other rows to train on.
    """
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    is_oversized = sizes[groups] > min(MAX_GROUP_SIZE, MAX_GROUP_FRACTION * len(groups))
    rows = torch.arange(len(groups), device=groups.device)
    return torch.where(is_oversized, rows + len(sizes), groups)


def find_first_rows(groups: Tensor) -> Tensor:
    """Return the (N,) index of the first row of each row's group."""
    rows = torch.arange(len(groups), device=groups.device)
    first_rows = rows.new_full((int(groups.max()) + 1,), len(rows))
    return first_rows.scatter_reduce_(0, groups, rows, "amin")[groups]


def list_group_blocks(groups: Tensor) -> list[Tensor]:
    """List (G, S) row indices, each of G groups of one size S. Single rows are omitted."""
    sizes = groups.bincount()[groups]
    rows = (sizes > 1).nonzero()[:, 0]
    rows = rows[groups[rows].argsort(stable=True)]
    sizes = sizes[rows]
    return [
        block
        for size in sizes.unique().tolist()
        for block in rows[sizes == size].view(-1, size).split(MAX_BLOCK_ROW_COUNT // size)
    ]


def get_block_entries(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the (G, S, S) entries of an (N, N) matrix that are within a group."""
    return block[:, :, None], block[:, None]
