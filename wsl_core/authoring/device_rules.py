"""CUDA's rules for ATen operations whose arguments are on both the CPU and the GPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

CROSS_DEVICE_OPERATIONS = {
    "copy_",
    "fill_",
    "is_same_size",
    "_has_compatible_shallow_copy_type",
    "_ctc_loss",
    "_pack_padded_sequence",
}
INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}
ASSIGNMENT_OPERATIONS = {"index_put_", "_index_put_impl_", "index_fill_", "masked_fill_"}
"""These accept a 0-dim value, their last tensor argument, from any device."""
NO_CPU_SCALAR_PREFIXES = ("cat", "stack", "addmm", "index_select", "index_add", "scatter", "gather")
"""Name prefixes of the operations that reject even a 0-dim CPU tensor."""


def list_tensors(*values: object) -> list[Tensor]:
    """Return the tensors in `values`, including those nested in lists, tuples and dicts."""
    tensors = []
    for value in values:  # Called for every operation, where pytree's flattening is too slow.
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            tensors += list_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def find_rejected_cpu_tensors(
    operation: Any, args: Any, kwargs: Any, is_on_gpu: Callable[[Tensor], bool]
) -> list[Tensor]:
    """Return the CPU arguments for which CUDA would raise a device mismatch error.

    Args:
        operation: The ATen overload, as `__torch_dispatch__` receives it with `args` and `kwargs`.
        is_on_gpu: Whether a tensor counts as being on the GPU.
    """
    name = operation.overloadpacket.__name__
    tensors = list_tensors(args, kwargs)
    if name in ASSIGNMENT_OPERATIONS and tensors[-1].ndim == 0:
        tensors = tensors[:1] + tensors[1:-1]
    if name in CROSS_DEVICE_OPERATIONS or len(set(map(is_on_gpu, tensors))) < 2:
        return []
    indices = list_tensors(args[1]) if name in INDEXING_OPERATIONS and is_on_gpu(args[0]) else []
    outputs = list_written_tensors(operation, args, kwargs)

    def is_accepted(tensor: Tensor) -> bool:
        if is_on_gpu(tensor) or any(tensor is index for index in indices):
            return True
        is_output = any(tensor is output for output in outputs)
        return tensor.ndim == 0 and not is_output and not name.startswith(NO_CPU_SCALAR_PREFIXES)

    return [tensor for tensor in tensors if not is_accepted(tensor)]


def list_written_tensors(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the arguments that the ATen overload `operation` modifies in place."""
    written = []
    for position, parameter in enumerate(operation._schema.arguments):
        # Batch normalization updates its running statistics without declaring it in its schema.
        is_running_statistic = parameter.name.startswith("running_")
        if is_running_statistic or (parameter.alias_info and parameter.alias_info.is_write):
            written.append(args[position] if position < len(args) else kwargs.get(parameter.name))
    return list_tensors(written)
