"""Data-parallel training of one run on the processes that `torchrun` starts.

Only the backbone's work is sharded. Every process then gathers the features of the whole batch, so
each computes the same loss and the same per-example state, whatever the algorithm.
"""

import atexit
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed

from wsl_core.device import find_device, fork_seeded_rng
from wsl_core.errors import InputError, TrainingError
from wsl_core.seeding import derive_seed

COLLECTIVE_TIMEOUT = timedelta(hours=24)
"""The other ranks wait in a collective while rank 0 evaluates and saves, which can exceed NCCL's
default of 10 minutes. torchrun detects a dead process without this timeout."""
DISCONNECT_PATTERN = "Connection (reset|closed) by peer|gloo.*Broken pipe|ncclRemoteError"


@dataclass
class _State:
    world_size: int = 1
    is_sharding: bool = False
    forward_count: int = 0


_state = _State()


def get_world_size() -> int:
    """Return the number of processes in this run."""
    return _state.world_size


def is_main_process() -> bool:
    """Return whether this is rank 0, which alone evaluates and writes the run directory."""
    return get_world_size() == 1 or distributed.get_rank() == 0


@contextmanager
def init_distributed(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, initialize the process group, and yield this process's device."""
    is_launched = distributed.is_available() and distributed.is_torchelastic_launched()
    if not is_launched or os.environ["WORLD_SIZE"] == "1":
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := find_device(f"cuda:{os.environ['LOCAL_RANK']}"))
    if not distributed.is_initialized():
        # Imported later (by timm), its default arguments would keep the group alive forever.
        import_module("torch.distributed.nn")
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT
        )
        atexit.register(_destroy_process_group)
    with _override_state("world_size", distributed.get_world_size()):
        try:
            yield device
        except BaseException as error:
            if device.type == "cuda" and not isinstance(error, InputError):
                # NCCL could block forever on the other processes' step.
                atexit.unregister(_destroy_process_group)
            if _is_peer_failure(error):
                raise TrainingError(
                    "Another process of this run ended or became unreachable. The same command "
                    "resumes from the last checkpoint."
                ) from error
            raise


def _is_peer_failure(error: BaseException) -> bool:
    """Return whether a collective failed on a lost connection."""
    return isinstance(error, RuntimeError) and bool(re.search(DISCONNECT_PATTERN, str(error)))


def _destroy_process_group() -> None:
    """Stop Gloo's threads, which abort the process if they acquire the GIL during shutdown."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def enable_sharding() -> AbstractContextManager[None]:
    """Shard forward passes in the context. All processes must make the same network calls."""
    _state.forward_count = 0
    return _override_state("is_sharding", get_world_size() > 1)


def run_sharded_forward(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Return `function(rows)`. Under `enable_sharding`, each process computes every n-th row."""
    if not _state.is_sharding or rows.requires_grad:
        return function(rows)
    # Shards have equal size, padded by wrapping around, and at least 2 rows for batch norm.
    shard_size = max(2, math.ceil(len(rows) / get_world_size()))
    rank = distributed.get_rank()
    shard_indices = torch.arange(shard_size, device=rows.device) * get_world_size() + rank
    _state.forward_count += 1
    # Seed each rank separately, or adjacent rows would get the same dropout mask.
    with fork_seeded_rng(
        derive_seed(torch.initial_seed(), _state.forward_count, rank), rows.device
    ):
        gathered: Tensor = _AllGather.apply(function(rows[shard_indices % len(rows)]))
    return gathered[: len(rows)]


def all_reduce_mean(tensors: list[Tensor]) -> None:
    """Replace each tensor in place by its mean over the processes."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    distributed.all_reduce(flat)
    chunks = flat.div_(get_world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, chunk in zip(tensors, chunks, strict=True):
        tensor.copy_(chunk.view(tensor.shape))


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with its value on rank 0."""
    if get_world_size() == 1:
        return
    for tensor in tensors:
        distributed.broadcast(contiguous := tensor.contiguous(), 0)
        tensor.copy_(contiguous)


def broadcast_object[T](message: T) -> T:
    """Return rank 0's `message` on every process."""
    objects = [message]
    if get_world_size() > 1:
        distributed.broadcast_object_list(objects, 0)
    return objects[0]


class _AllGather(torch.autograd.Function):
    """A differentiable all-gather that interleaves the shards' rows."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        shards = [shard.new_empty(shard.shape) for _ in range(distributed.get_world_size())]
        distributed.all_gather(shards, shard.contiguous())
        return torch.stack(shards, 1).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Scaled up, because the processes' gradients are then averaged and not summed.
        world_size = distributed.get_world_size()
        return world_size * gradient[distributed.get_rank() :: world_size]


@contextmanager
def _override_state(name: str, value: object) -> Iterator[None]:
    """Set the field `name` of `_state` to `value` within the context."""
    previous = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, previous)
