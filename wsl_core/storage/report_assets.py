"""`evidence.safetensors`: the arrays that a report plots, so it needs neither data nor torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsl_core.storage.arrays import ArraySchema, read_arrays, validate_arrays
from wsl_core.storage.run_directory import RunDirectory

TEST_SCHEMA: ArraySchema = {"test_labels": (np.int64, "M"), "test_predictions": (np.int64, "M")}
GALLERY_SCHEMA: ArraySchema = {
    "images": (np.uint8, "GHWC"),
    "candidates": (np.bool_, "GK"),
    "chosen": (np.int64, "G"),
    "confidence": (np.float32, "G"),
    "labels": (np.int64, "G"),
}


@dataclass(frozen=True)
class ReportAssets:
    """Predictions for M labeled test rows, and G training thumbnails. Field names are file keys."""

    FILE_NAME: ClassVar[str] = "evidence.safetensors"

    test_labels: NDArray[Any] | None = None
    test_predictions: NDArray[Any] | None = None
    images: NDArray[Any] | None = None
    candidates: NDArray[Any] | None = None
    chosen: NDArray[Any] | None = None
    """The inferred label of each thumbnail."""
    confidence: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    """The true label of each thumbnail, or −1."""

    def to_bytes(self) -> bytes:
        arrays = {name: array.copy() for name, array in vars(self).items() if array is not None}
        return safetensors.numpy.save(arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the assets, which are empty if the file was removed before sharing the run."""
        path = directory / cls.FILE_NAME
        if not path.exists():
            return cls()
        arrays = read_arrays(path)
        class_count = len(RunDirectory(directory).read_metadata()["data"]["classes"])
        groups = [group for group in (TEST_SCHEMA, GALLERY_SCHEMA) if group.keys() & arrays.keys()]
        schema = {name: entry for group in groups for name, entry in group.items()}
        validate_arrays(path, arrays, schema, K=class_count)
        return cls(**arrays)
