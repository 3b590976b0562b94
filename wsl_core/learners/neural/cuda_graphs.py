"""Captures a training step as a CUDA graph, and replays it.

A step is hundreds of small kernels. A replay launches them all at once, and runs the peers' kernels
concurrently.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wsl_core.learners.neural.components import Batch
from wsl_core.learners.neural.peer import Peer, StepBatches

CAPTURE_WARMUP_STEPS = 2
"""Eager steps before a capture, which compile the backbone and autotune its kernels."""


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    """The static tensors that the graph reads its batches from."""
    loss: Tensor


class CudaGraphRunner:
    """Steps all peers in one graph, and captures it again when the batch shapes change."""

    def __init__(self, peers: Sequence[Peer], device: torch.device) -> None:
        self._peers, self._device = peers, device
        self._lr = torch.zeros((), device=device)
        self._shapes: list[list[torch.Size]] = []
        self._warmup_step_count = 0
        self._captured: _CapturedStep | None = None

    def step(self, peer_batches: Sequence[StepBatches], lr: float) -> Tensor:
        """Step each peer, and return the sum of the losses, which the next call overwrites."""
        self._lr.fill_(lr)
        # Per peer: in a flat list, a regularizer's batch could match the next peer's main batch.
        shapes = [[tensor.shape for tensor in _list_tensors(batches)] for batches in peer_batches]
        if shapes != self._shapes:
            self._shapes, self._warmup_step_count, self._captured = shapes, 0, None
        if self._warmup_step_count < CAPTURE_WARMUP_STEPS:
            self._warmup_step_count += 1
            return self._step_on_streams(peer_batches)
        self._captured = self._captured or self._capture_step(peer_batches)
        for target, source in zip(self._captured.inputs, _list_tensors(peer_batches), strict=True):
            target.copy_(source)
        self._captured.graph.replay()
        return self._captured.loss

    def _capture_step(self, peer_batches: Sequence[StepBatches]) -> _CapturedStep:
        static_batches = _map_tensors(torch.clone, peer_batches)
        gc.collect()  # Freeing an earlier run's graph during the capture would invalidate it.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_get_stream(self._device, -1)):
            loss = self._step_on_streams(static_batches)
        return _CapturedStep(graph, _list_tensors(static_batches), loss)

    def _step_on_streams(self, peer_batches: Sequence[StepBatches]) -> Tensor:
        """Step each peer on its own CUDA stream, and return the sum of the losses."""
        main_stream, losses = torch.cuda.current_stream(self._device), []
        streams = [_get_stream(self._device, index) for index in range(len(self._peers))]
        for peer, batches, stream in zip(self._peers, peer_batches, streams, strict=True):
            stream.wait_stream(main_stream)
            with torch.cuda.stream(stream):
                losses.append(peer.step(*batches, self._lr))
        for stream in streams:
            main_stream.wait_stream(stream)
        return torch.stack(losses).sum()


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Return a stream that later runs reuse, because each stream retains a cuBLAS workspace."""
    return torch.cuda.Stream(device)


def _map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Apply `function` to each tensor in `value`: a tensor, a `Batch`, a sequence, or None."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Batch):
        return Batch(*_map_tensors(function, [getattr(value, f.name) for f in fields(Batch)]))
    return None if value is None else tuple(_map_tensors(function, item) for item in value)


def _list_tensors(value: object) -> list[Tensor]:
    """Return the tensors that `_map_tensors` visits, in order."""
    tensors: list[Tensor] = []
    _map_tensors(tensors.append, value)
    return tensors
