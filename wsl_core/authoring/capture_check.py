"""Detects operations that a CUDA graph cannot capture, by inspecting a step on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from wsl_core.authoring.device_rules import INDEXING_OPERATIONS

HOST_READ_ERROR = (
    "reads a tensor's value on the host (.item(), `if`, F.one_hot or torch.distributions)"
)
DYNAMIC_SHAPE_ERROR = (
    "creates a tensor whose shape depends on values (indexing by a mask, nonzero or unique)"
)
OPERATION_ERRORS = {
    "lift_fresh": "creates a tensor from Python data (torch.tensor, or t[rows, columns] = number)",
    "randperm": "calls torch.randperm (use torch.rand(n, device=...).argsort())",
    "_sample_dirichlet": "samples from torch.distributions (for a Beta, use MixUp)",
    "_standard_gamma": "samples from torch.distributions",
}


class CaptureChecker(TorchDispatchMode):
    """Collects in `errors` a message for each uncapturable operation in the wrapped functions."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.errors: list[str] = []
        self._function_name = ""

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` with its operations checked. `name` prefixes its error messages."""

        def call_checked(*args: Any) -> Any:
            self._function_name = name
            with self:
                return function(*args)

        return call_checked

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if error := find_capture_error(func, args, kwargs or {}):
            self.errors.append(f"{self._function_name} {error}")
        return func(*args, **kwargs or {})


def find_capture_error(operation: Any, args: Any, kwargs: Any) -> str | None:
    """Return why a CUDA graph cannot capture the ATen overload `operation`, or None."""
    name = operation.overloadpacket.__name__
    if name in INDEXING_OPERATIONS:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return DYNAMIC_SHAPE_ERROR if has_mask else None
    if torch.Tag.data_dependent_output in operation.tags:
        return HOST_READ_ERROR
    if torch.Tag.dynamic_output_shape in operation.tags and kwargs.get("output_size") is None:
        return DYNAMIC_SHAPE_ERROR
    return OPERATION_ERRORS.get(name)
