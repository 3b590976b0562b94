"""Detects device mismatches without a GPU, by tracking which CPU tensors would be on one.

Code runs on the CPU with `TRACKED_DEVICE` in place of a CUDA device, so any torch build works.
A function mode handles explicit placement (`device=`, `.to()`, `.cpu()`), which is a no-op below
the Python API. A dispatch mode propagates placement through ATen operations and validates them.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from wsl_core.authoring.device_rules import find_rejected_cpu_tensors, list_tensors
from wsl_core.authoring.source_location import format_plugin_location, is_plugin_frame
from wsl_core.learners.neural import augmentation

TRACKED_DEVICE = torch.device("cpu", 1)
"""The mock GPU. torch allocates on the CPU and ignores the index."""

UNCHECKED_FUNCTIONS = {"backward", "grad", "__deepcopy__"}
"""Their internal transfers are invisible to the function mode."""
DATA_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


class DeviceMismatchError(Exception):
    """An operation that would raise an error on a GPU."""


@contextmanager
def track_devices() -> Iterator[None]:
    """Treat `TRACKED_DEVICE` as a GPU in the current thread.

    Raises:
        DeviceMismatchError: From the first operation that would fail on a GPU.
    """
    tracker = _Tracker()
    with torch.compiler.set_stance("force_eager"), _PlacementMode(tracker), tracker:
        yield


@dataclass(eq=False)
class _Origin:
    """Where a CPU tensor was computed, and the origins of the CPU tensors that it came from."""

    location: str = ""
    inputs: list["_Origin"] = field(default_factory=list)

    def list_ancestors(self) -> list["_Origin"]:
        """Return this origin and its transitive inputs, nearest first."""
        ancestors = [self]
        for origin in ancestors:
            ancestors += [parent for parent in origin.inputs if parent not in ancestors]
        return ancestors


class _Tracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.origins = WeakIdKeyDictionary()
        """Maps a storage to its `_Origin`, or to None if it is on the GPU."""
        self.is_gpu_call = False
        """Whether the current torch function has a GPU input, which its temporaries follow."""
        self.is_checking = True
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    def get_origin(self, tensor: Tensor) -> _Origin | None:
        origin: _Origin | None = self.origins.setdefault(_get_storage(tensor), _Origin())
        return origin

    def is_on_gpu(self, tensor: Tensor) -> bool:
        return self.get_origin(tensor) is None

    def set_placement(self, tensor: Tensor, on_gpu: bool, inputs: list[Tensor]) -> None:
        origin = None
        if not on_gpu:
            stack = traceback.walk_stack(sys._getframe())
            location = format_plugin_location(s for s in stack if s[0] not in self._outer_frames)
            origin = _Origin(location, [*filter(None, map(self.get_origin, inputs))])
        self.origins[_get_storage(tensor)] = origin

    def move(self, tensor: Tensor, on_gpu: bool, inputs: list[Tensor]) -> Tensor:
        """Return `tensor` with the requested placement, cloned if it aliases one of `inputs`."""
        if self.is_on_gpu(tensor) != on_gpu:
            tensor = tensor.clone() if _is_alias(tensor, inputs) else tensor
            self.set_placement(tensor, on_gpu, [])
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rejected = find_rejected_cpu_tensors(func, args, kwargs, self.is_on_gpu)
        if rejected and self.is_checking and not _is_in_builtin_view():
            raise DeviceMismatchError(self._describe_mismatch(func, rejected[0]))
        result = func(*args, **kwargs)
        # lift_fresh returns its argument, a new tensor built from Python data.
        inputs = [] if func is torch.ops.aten.lift_fresh.default else list_tensors(args, kwargs)
        on_gpu = any(map(self.is_on_gpu, inputs)) if inputs else self.is_gpu_call
        for output in list_tensors(result):
            if not _is_alias(output, inputs):
                self.set_placement(output, on_gpu, inputs)
        return result

    def _describe_mismatch(self, operation: Any, tensor: Tensor) -> str:
        origin = self.get_origin(tensor)
        assert origin is not None
        ancestors = origin.list_ancestors()
        mismatch = f"{operation.overloadpacket.__name__} combines it with a GPU tensor"
        attributes = {
            self.get_origin(value): name for name, value in _iterate_unregistered_tensors()
        }
        for ancestor in ancestors:
            if ancestor in attributes:
                return (
                    f"{attributes[ancestor]} stays on the CPU, and {mismatch}. Only buffers, "
                    "parameters and submodules move to the GPU: wrap a tensor in nn.Buffer(...), "
                    "and a list of modules in nn.ModuleList(...)."
                )
        return (
            f"A tensor is created on the CPU{ancestors[-1].location}, and {mismatch}. Pass "
            "device=task.candidates.device (self.task outside __init__), or call .to() with it."
        )


class _PlacementMode(TorchFunctionMode):
    def __init__(self, tracker: _Tracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, kwargs, name = self.tracker, kwargs or {}, getattr(func, "__name__", "")
        inputs = list_tensors(args, kwargs)
        is_indexing = name in ("__getitem__", "__setitem__")
        is_gpu_call = any(map(tracker.is_on_gpu, inputs[:1] if is_indexing else inputs))
        if is_gpu_call and func == Tensor.device.__get__:
            return TRACKED_DEVICE
        if is_gpu_call and func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return is_plugin_frame(sys._getframe(1))  # Libraries would call the CUDA driver.
        if name == "pin_memory":
            return args[0]
        if name == "cuda":
            return tracker.move(args[0], True, inputs)
        if is_gpu_call and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceMismatchError(
                "A GPU tensor is converted to a NumPy array. Call .cpu() on it first."
            )
        if is_gpu_call and is_indexing:
            # CUDA accepts CPU indices. torch's fast paths assume that real devices are equal.
            index = tree_map_only(Tensor, lambda each: tracker.move(each, True, inputs), args[1])
            args = (args[0], index, *args[2:])
        on_gpu = self._get_requested_placement(func, name, args, kwargs)
        if on_gpu:  # Otherwise .to() would copy a tensor that is already on the mock GPU.
            args = tuple("cpu" if _is_gpu_device(value) else value for value in args)
            kwargs = {key: "cpu" if _is_gpu_device(v) else v for key, v in kwargs.items()}
        tracker.is_gpu_call, tracker.is_checking = is_gpu_call, name not in UNCHECKED_FUNCTIONS
        try:
            result = func(*args, **kwargs)
        finally:
            tracker.is_gpu_call, tracker.is_checking = False, True
        if on_gpu is None:
            return result
        return tree_map_only(Tensor, lambda output: tracker.move(output, on_gpu, inputs), result)

    def _get_requested_placement(self, func: Any, name: str, args: Any, kwargs: Any) -> bool | None:
        """Return whether the call puts its result on the GPU, or None if its inputs decide."""
        target = kwargs.get("device")
        if name in ("to", "type_as"):
            targets = (*args[1:], *kwargs.values())
            target = next((t for t in targets if isinstance(t, Tensor | torch.device | str)), None)
        elif name == "cpu" or (name == "type" and isinstance(args[-1], type)):  # torch.FloatTensor
            target = "cpu"
        elif target is None and func in DATA_CONSTRUCTORS:
            data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
            target = data if isinstance(data, Tensor) else "cpu"
        elif target is None and (
            name in ("new", "new_tensor", "__deepcopy__") or func == Tensor.grad.__get__  # type: ignore[union-attr]
        ):
            target = args[0]
        if isinstance(target, Tensor):
            return self.tracker.is_on_gpu(target)
        return None if target is None else _is_gpu_device(target)


def _is_gpu_device(value: object) -> bool:
    prefixes = (str(TRACKED_DEVICE), "cuda")
    return isinstance(value, torch.device | str) and str(value).startswith(prefixes)


def _is_in_builtin_view() -> bool:
    """Built-in views transfer their random parameters only to a real CUDA device."""
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__package__") == augmentation.__name__ for frame, _ in stack)


def _get_storage(tensor: Tensor) -> object:
    """Return the object that `tensor` shares with its views. A sparse tensor has no storage."""
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_alias(tensor: Tensor, others: list[Tensor]) -> bool:
    storage = _get_storage(tensor)
    return any(storage is _get_storage(other) for other in others)


def _iterate_unregistered_tensors() -> Iterator[tuple[str, Tensor]]:
    """Yield each unregistered tensor attribute of the modules on the call stack, with its name."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not isinstance(module := frame.f_locals.get("self"), nn.Module):
            continue
        for name, value in vars(module).items():
            if name in ("_buffers", "_parameters", "_modules"):
                continue
            for leaf in tree_leaves(value):
                state = [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, nn.Module) else []
                for tensor in list_tensors(leaf, state):
                    yield f"{type(module).__name__}.{name}", tensor
