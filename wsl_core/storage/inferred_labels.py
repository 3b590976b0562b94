"""`labels.safetensors`: the label and the posterior that a run inferred for each non-test row."""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsl_core.errors import InputError
from wsl_core.storage.arrays import ArraySchema, read_arrays, validate_arrays
from wsl_core.storage.files import decode_json

SCHEMA: ArraySchema = {
    "labels": (np.int64, "N"),
    "confidence": (np.float32, "N"),
    "candidates": (np.uint8, "NB"),  # Packed bits.
    "selected": (np.bool_, "N"),
    "suspect": (np.bool_, "N"),
    "ids": (np.uint8, "T"),  # A JSON list.
}
DETAILS_SCHEMA: ArraySchema = {
    "suggested": (np.int64, "N"),
    "suspect_score": (np.float32, "N"),
    "verified": (np.bool_, "N"),
    "split_indices": (np.uint32, "N"),
    "occurrences": (np.uint32, "N"),
    "probabilities": (np.uint16, "NM"),
    "top_classes": (np.uint32, "NC"),
}
PROBABILITY_SCALE = 2**16 - 1
MAX_DENSE_CELLS, MAX_DENSE_CLASS_COUNT = 2**25, 100
"""Above both limits, only `TOP_CLASS_COUNT` probabilities of each row are stored."""
TOP_CLASS_COUNT = 32


@dataclass(frozen=True)
class LabelDetails:
    """The arrays that 0.2.0 and earlier did not store. The field names are file keys."""

    suggested: NDArray[np.int64]
    """The most probable class, inside the candidate set or not."""
    suspect_score: NDArray[np.float32]
    """The probability that the true class is outside the candidate set."""
    verified: NDArray[np.bool_]
    split_indices: NDArray[np.uint32]
    """Each row's index in the dataset's training split."""
    occurrences: NDArray[np.uint32]
    """As `Split.id_occurrences`."""
    probabilities: NDArray[np.uint16]
    """The posterior times `PROBABILITY_SCALE`: (N, K), or that of `top_classes`."""
    top_classes: NDArray[np.uint32]
    """Each row's most probable classes, or shape (N, 0) if every class is stored."""

    @classmethod
    def allocate(
        cls,
        split_indices: NDArray[Any],
        occurrences: NDArray[Any],
        verified: NDArray[np.bool_],
        class_count: int,
    ) -> Self:
        """Create the details of N rows, with the arrays that depend on the posterior unset."""
        row_count = len(split_indices)
        is_dense = class_count <= max(MAX_DENSE_CLASS_COUNT, MAX_DENSE_CELLS // row_count)
        return cls(
            suggested=np.empty(row_count, np.int64),
            suspect_score=np.empty(row_count, np.float32),
            verified=verified,
            split_indices=split_indices.astype(np.uint32),
            occurrences=occurrences.astype(np.uint32),
            probabilities=np.empty(
                (row_count, class_count if is_dense else TOP_CLASS_COUNT), np.uint16
            ),
            top_classes=np.empty((row_count, 0 if is_dense else TOP_CLASS_COUNT), np.uint32),
        )

    def encode_posterior(self, rows: NDArray[np.int64], posterior: NDArray[Any]) -> None:
        """Store the (B, K) `posterior` of `rows`."""
        if top_count := self.top_classes.shape[1]:
            self.top_classes[rows] = classes = posterior.argpartition(-top_count)[:, -top_count:]
            posterior = np.take_along_axis(posterior, classes, 1)
        self.probabilities[rows] = np.rint(posterior.clip(0, 1) * PROBABILITY_SCALE)

    def decode_posterior(self, rows: slice | NDArray[np.int64], class_count: int) -> NDArray[Any]:
        """Return the (B, K) posterior of `rows`. Omitted classes share the remainder equally."""
        posterior: NDArray[Any] = self.probabilities[rows] / PROBABILITY_SCALE
        if top_count := self.top_classes.shape[1]:
            stored, remainder = posterior, (1 - posterior.sum(1, keepdims=True)).clip(0)
            posterior = np.repeat(remainder / (class_count - top_count), class_count, 1)
            np.put_along_axis(posterior, self.top_classes[rows], stored, 1)
        posterior /= posterior.sum(1, keepdims=True)
        return posterior

    def is_consistent(self, class_count: int) -> bool:
        """Return whether every row has a distribution over `class_count` classes."""
        width, top_count = self.probabilities.shape[1], self.top_classes.shape[1]
        if top_count:
            return bool(width == top_count < class_count and self.top_classes.max() < class_count)
        return bool(width == class_count and self.probabilities.any(1).all())


@dataclass(frozen=True)
class InferredLabels:
    """The field names, except for `details`, are file keys."""

    FILE_NAME: ClassVar[str] = "labels.safetensors"

    ids: list[str]
    labels: NDArray[np.int64]
    confidence: NDArray[np.float32]
    """The label's posterior probability. Up to 0.2.0, its probability among the candidates."""
    selected: NDArray[np.bool_]
    candidates: NDArray[np.uint8]
    """The (N, K) candidate mask, as `np.packbits` packs its rows."""
    suspect: NDArray[np.bool_]
    details: LabelDetails | None = None
    """None for a run of 0.2.0 or earlier."""

    @property
    def set_sizes(self) -> NDArray[np.int64]:
        """The (N,) number of candidates of each row."""
        set_sizes: NDArray[np.int64] = np.bitwise_count(self.candidates).sum(1, np.int64)
        return set_sizes

    def unpack_candidates(
        self, rows: slice | NDArray[np.int64], class_count: int
    ) -> NDArray[np.bool_]:
        """Return the (B, K) candidate mask of `rows`."""
        return np.unpackbits(self.candidates[rows], 1, class_count).view(bool)

    def to_bytes(self) -> bytes:
        arrays = {name: getattr(self, name) for name in SCHEMA}
        arrays["ids"] = np.frombuffer(json.dumps(self.ids).encode(), np.uint8)
        return safetensors.numpy.save(arrays | (vars(self.details) if self.details else {}))

    @classmethod
    def load(cls, directory: Path, class_count: int) -> Self:
        arrays: dict[str, Any] = read_arrays(path := directory / cls.FILE_NAME)
        has_details = bool(arrays.keys() & DETAILS_SCHEMA.keys())
        schema = {**SCHEMA, **DETAILS_SCHEMA} if has_details else SCHEMA
        validate_arrays(path, arrays, schema, K=class_count, B=math.ceil(class_count / 8))
        arrays["ids"] = decode_json(path, arrays["ids"].tobytes(), list[str])
        if has_details:
            names = [item.name for item in fields(LabelDetails)]
            arrays["details"] = LabelDetails(*map(arrays.pop, names))
        inferred = cls(**arrays)
        if not inferred._is_consistent(class_count):
            raise InputError(f"{path} is corrupt: its labels are inconsistent with its rows.")
        return inferred

    def _is_consistent(self, class_count: int) -> bool:
        """Return whether each row has an id, and a label that is a candidate or is suggested."""
        if not 0 < len(self.ids) == len(self.labels) or self.labels.min() < 0:
            return False
        byte_indices, bit_indices = np.divmod(self.labels, 8)
        packed = self.candidates[np.arange(len(self.labels)), byte_indices]
        is_valid = packed & (0x80 >> bit_indices) > 0
        if details := self.details:
            if details.suggested.min() < 0 or not details.is_consistent(class_count):
                return False
            is_valid |= self.labels == details.suggested
        return bool(is_valid.all())
