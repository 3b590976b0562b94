"""Row blocks of bounded size, for computations whose full result would be rows × classes."""

from collections.abc import Iterator

MAX_BLOCK_VALUES = 2**22


def iterate_row_blocks(row_count: int, values_per_row: int) -> Iterator[slice]:
    """Yield consecutive slices of `row_count` rows, each with at most `MAX_BLOCK_VALUES` values.

    A block has at least one row.
    """
    block_size = max(1, MAX_BLOCK_VALUES // values_per_row)
    for start in range(0, row_count, block_size):
        yield slice(start, min(start + block_size, row_count))
