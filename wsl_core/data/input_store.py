"""Access to a dataset's inputs: resident on the device if they fit, otherwise streamed to it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_RESIDENT_BYTES = 2 * 2**30
"""The largest inputs that are kept resident on the CPU."""


class InputStore:
    """Serves rows as (B, C, H, W) channels-last uint8 images, or (B, d) float32 features."""

    def __init__(
        self, array: NDArray[Any], device: torch.device, rows: NDArray[np.int64] | None = None
    ) -> None:
        """Serve the rows of `array` at the indices `rows`, or all rows by default."""
        self.array, self.device = array, device
        self._row_indices = np.arange(len(array)) if rows is None else rows
        self.values_per_row = array[0].size
        max_bytes = (
            torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else MAX_RESIDENT_BYTES
        )
        is_resident = len(self) * array[0].nbytes <= max_bytes
        self.resident = self._read_rows(np.arange(len(self))).to(device) if is_resident else None

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: Any) -> Tensor:
        if self.resident is None:
            return self._read_rows(index).to(self.device)
        return self.resident[index]

    def iterate_chunks(self, size: int, order: NDArray[np.int64] | None = None) -> Iterator[Tensor]:
        """Yield the rows at the indices `order`, `size` at a time. Streaming prefetches a chunk."""
        if self.resident is not None:
            if order is None:
                yield from self.resident.split(size)
            else:  # Copy once: a host index would synchronize with the device for each chunk.
                index = torch.from_numpy(order).to(self.device)
                yield from (self.resident[chunk_indices] for chunk_indices in index.split(size))
            return
        order = np.arange(len(self)) if order is None else order
        index_chunks = [order[start : start + size] for start in range(0, len(order), size)]
        with ThreadPoolExecutor(1) as executor:
            prefetch = executor.submit(self._read_rows, index_chunks[0])
            for next_indices in index_chunks[1:]:
                chunk, prefetch = prefetch.result(), executor.submit(self._read_rows, next_indices)
                yield chunk.to(self.device)
            yield prefetch.result().to(self.device)

    def _read_rows(self, index: Any) -> Tensor:
        """Copy the rows at `index` from the array to a CPU tensor."""
        rows = np.ascontiguousarray(self.array[self._row_indices[index]])
        if rows.ndim == 4:
            return torch.from_numpy(rows).permute(0, 3, 1, 2)
        return torch.from_numpy(rows).float()


def to_float(rows: Tensor) -> Tensor:
    """Scale uint8 images to floats in [0, 1], and return other tensors unchanged."""
    return rows / 255 if rows.dtype == torch.uint8 else rows
