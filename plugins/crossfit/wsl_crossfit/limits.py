"""The size limits of the crossfit learner. This module imports neither torch nor NumPy."""

MAX_ROW_COUNT = 5_000_000
"""The kernel basis takes 2 KiB per row."""
MAX_CLASS_COUNT = 2_000
MAX_POSTERIOR_CELL_COUNT = 10**8
"""Rows × classes. EM holds about 20 float32 arrays of that size."""
MAX_IMAGE_VALUE_COUNT = 4_096
"""Height × width × channels. Distances between the pixels of larger images are uninformative."""


def find_size_error(row_count: int, class_count: int) -> str | None:
    """Describe the first limit that the data exceeds, if any."""
    for size, limit, unit in (
        (row_count, MAX_ROW_COUNT, "rows"),
        (class_count, MAX_CLASS_COUNT, "classes"),
        (row_count * class_count, MAX_POSTERIOR_CELL_COUNT, "rows × classes"),
    ):
        if size > limit:
            return f"{size:,} {unit} exceed crossfit's limit of {limit:,}"
    return None
