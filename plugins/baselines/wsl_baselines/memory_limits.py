"""Checks, before training, that a step with quadratic memory use stays within a fixed limit."""

from wsl_core import InputError, Task

MAX_TENSOR_ELEMENTS = 2**30
"""4 GiB in float32. The backward pass holds several such tensors."""


def check_class_pair_memory(task: Task, per_row: bool = False) -> None:
    """Raise `InputError` if a (K, K) tensor, or (B, K, K) with `per_row`, exceeds the limit."""
    pair_count = task.num_classes**2
    max_batch_size = MAX_TENSOR_ELEMENTS // pair_count
    action = (
        f"Lower --batch-size to {max_batch_size:,}, or choose" if max_batch_size > 1 else "Choose"
    )
    _check_element_count(
        pair_count * (task.batch_size if per_row else 1),
        f"every pair of the {task.num_classes:,} classes",
        f"{action} another --algo, such as scl_nl.",
    )


def check_row_pair_memory(task: Task, column_count: int) -> None:
    """Raise `InputError` if a (B, `column_count`) tensor exceeds the limit."""
    _check_element_count(
        task.batch_size * column_count,
        f"each of a batch's {task.batch_size:,} rows with {column_count:,} others",
        "Lower --batch-size.",
    )


def _check_element_count(element_count: int, comparison: str, hint: str) -> None:
    if element_count > MAX_TENSOR_ELEMENTS:
        raise InputError(
            f"This algorithm compares {comparison}, which requires a tensor of {element_count:,} "
            f"elements; the limit is {MAX_TENSOR_ELEMENTS:,}. {hint}"
        )
