"""The in-memory representation that every dataset reader produces."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.fingerprint import RawText, compute_fingerprint
from wsl_core.data.limits import compute_max_magnitude, find_inputs_error, refuse_too_large
from wsl_core.errors import InputError
from wsl_core.formatting import count, listing
from wsl_core.plugins.specs import DatasetStats, InputType

TINY_IMAGE_SIDE = 16


def format_unique_id(row_id: str, occurrence: int) -> str:
    """Append a row's value in `Split.id_occurrences` to its id, unless that value is 0."""
    return f"{row_id}#{occurrence}" if occurrence else row_id


@dataclass(frozen=True)
class Source:
    """The location of a dataset.

    Attributes:
        name: The value of `--data`.
        data_dir: The value of `--data-dir`, if any.
        schema: For prediction, the `Dataset.schema` of the training data. For training, it is
            empty, or `{"defaults": "0.2"}` if that release's parsing rules apply.
        data: A data frame, an Arrow table or a list of images, if the data is in memory.
    """

    name: str
    data_dir: Path | None = None
    schema: Mapping[str, Any] = field(default_factory=dict, hash=False)
    data: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Column:
    """A feature column.

    Attributes:
        name: The column's name.
        categories: The values of a categorical column, whose cells are indices into this tuple.
        offset: The number that the reader subtracted from each cell, to keep float32 precision.
    """

    name: str
    categories: tuple[str, ...] | None = None
    offset: float = 0.0


@dataclass(frozen=True)
class Split:
    """The arrays of a training or test split.

    Attributes:
        inputs: (N, H, W, C) uint8 images with C = 1 or 3, or (N, d) features with NaN if missing.
        labels: (N,) true class indices, −1 if unknown. Used only to generate candidate sets and to
            compute metrics.
        candidates: (N, K) bool candidate mask.
        ids: (N,) row identifiers. The default is the row index.
        validation: (N,) bool mask of the dataset's own validation rows.
        verified: (N,) class indices that a person confirmed, −1 elsewhere. In the training split,
            such a row has that class as its only candidate, and is never held out.
        weights: (N,) finite, non-negative row weights, of which at least one is positive.
        group_ids: (N,) integers that are equal for related rows, such as those of one patient, in
            both splits. Such rows are held out together, like rows with one id.
    """

    inputs: NDArray[Any]
    labels: NDArray[np.int64] | None = None
    candidates: NDArray[np.bool_] | None = None
    ids: NDArray[Any] | None = None
    validation: NDArray[np.bool_] | None = None
    verified: NDArray[np.int64] | None = None
    weights: NDArray[np.floating] | None = None
    group_ids: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: NDArray[np.int64]) -> "Split":
        """Return a split with only the rows at the indices `rows`."""
        arrays: Any = [getattr(self, item.name) for item in fields(self)]
        return Split(*(None if array is None else array[rows] for array in arrays))  # type: ignore[arg-type]

    @property
    def names(self) -> list[str]:
        """The row identifiers as strings."""
        return list(map(str, range(len(self)) if self.ids is None else self.ids))

    @property
    def id_occurrences(self) -> NDArray[np.int64]:
        """(N,) each row's rank, from 1, among the rows with its id, or 0 if its id is unique."""
        totals, seen = Counter(names := self.names), Counter[str]()
        occurrences = np.zeros(len(names), np.int64)
        for row, name in enumerate(names):
            if totals[name] > 1:
                seen[name] += 1
                occurrences[row] = seen[name]
        return occurrences

    @property
    def unique_names(self) -> list[str]:
        """The row identifiers, with the suffixes #1, #2 and so on where one is repeated."""
        return list(map(format_unique_id, self.names, self.id_occurrences.tolist()))

    @property
    def rows_fingerprint(self) -> str:
        """The hash of the inputs and the ids, which no label affects."""
        return compute_fingerprint(self.inputs_fingerprint, self.names)

    @cached_property
    def inputs_fingerprint(self) -> str:
        return compute_fingerprint(self.inputs)

    @property
    def fingerprint(self) -> str:
        arrays = (self.labels, self.candidates, self.validation)
        optional = [a for a in (self.verified, self.weights, self.group_ids) if a is not None]
        return compute_fingerprint(self.inputs_fingerprint, self.names, *arrays, *optional)


@dataclass(frozen=True)
class Dataset:
    """A validated dataset. Pass one as `data` to `run`, or return one from a reader.

    Attributes:
        name: The name in run directories and reports.
        classes: The class names, in index order.
        train: The training split.
        test: The test split, if any.
        mirror: Whether a horizontal flip preserves an image's class. False for digits.
        groups: The superclass index of each class.
        columns: The feature columns, if they have names.
        photos: Whether the inputs are a user's photos, which get a pretrained backbone by default.
        origin: The location that the data was read from, for the run summary.
        notes: The reader's remarks on what it inferred or changed, for the run summary.
        annotators: The annotators whose labels were merged into the candidate sets.
        schema: The reader's inferred parsing rules, as JSON. They are stored with the model, and
            returned to the reader in `Source.schema` for prediction.
        needs_validation: Whether validation rows are held out by default even if test rows have
            true labels, so that an optional label column does not change the training rows.

    Raises:
        InputError: An array has an invalid shape, dtype or value, or exceeds a size limit.
    """

    name: str
    classes: tuple[str, ...]
    train: Split = field(repr=False)
    test: Split | None = field(default=None, repr=False)
    mirror: bool = True
    groups: tuple[int, ...] | None = None
    columns: tuple[Column, ...] | None = field(default=None, repr=False)
    photos: bool = False
    origin: str = "memory"
    notes: tuple[str, ...] = ()
    annotators: tuple[str, ...] = ()
    schema: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    needs_validation: bool = False

    def __post_init__(self) -> None:
        if len(self.classes) < 2 or len(self.train) < 2:
            raise InputError(f"{self.name} needs at least 2 classes and 2 training rows.")
        for split_name, split in (("training", self.train), ("test", self.test)):
            if split is None:
                continue
            refuse_too_large(self.name, len(split), len(self.classes), split.inputs.shape[1:])
            if error := find_inputs_error(split.inputs) or self._find_split_error(split):
                raise InputError(f"In the {split_name} split of {self.name}, {error}.")
        self._replace_infinities()

    def _replace_infinities(self) -> None:
        """Convert infinite features to missing values, and add a note."""
        for attribute in ("train", "test"):
            split = getattr(self, attribute)
            if split is None or split.inputs.dtype.kind != "f":
                continue
            if compute_max_magnitude(split.inputs) != np.inf:
                continue
            is_infinite = np.isinf(split.inputs)
            indices = np.flatnonzero(is_infinite.any(0))
            names = [self.columns[index].name if self.columns else f"x{index}" for index in indices]
            cells = count(int(is_infinite.sum()), "infinite value")
            inputs = np.where(is_infinite, np.nan, split.inputs)
            object.__setattr__(self, attribute, replace(split, inputs=inputs))
            location = " in the test rows" if attribute == "test" else ""
            note = f"Read {cells}{location} as empty: {listing(names)}."
            object.__setattr__(self, "notes", (*self.notes, note))

    def _find_split_error(self, split: Split) -> str | None:
        """Describe the first array of `split` that is inconsistent with the dataset, if any."""
        inputs, mask, weights = split.inputs, split.candidates, split.weights
        row_count, class_count = len(split), len(self.classes)
        if inputs.shape[1:] != self.train.inputs.shape[1:]:
            return f"rows have the shape {inputs.shape[1:]}, not {self.train.inputs.shape[1:]}"
        for name, labels in (("labels", split.labels), ("verified", split.verified)):
            if labels is not None and (
                getattr(labels, "shape", None) != (row_count,)
                or labels.dtype.kind not in "iu"
                or not -1 <= labels.min() <= labels.max() < class_count
            ):
                return (
                    f"{name} must be {row_count} integers from 0 to {class_count - 1}, or -1 where "
                    "unknown, in a NumPy array"
                )
        if weights is not None and (
            getattr(weights, "shape", None) != (row_count,)
            or weights.dtype.kind not in "iuf"
            or not (weights.min() >= 0 and 0 < weights.max() < np.inf)
        ):
            return (
                f"weights must be {row_count} finite, non-negative numbers, not all zero, in a "
                "NumPy array"
            )
        if mask is not None:
            is_binary = mask.dtype == bool or (mask == (mask > 0)).all()
            if mask.shape != (row_count, class_count) or not is_binary:
                return f"candidates must be a {row_count} × {class_count} matrix of 0 and 1"
            if not mask.any(1).all():
                return f"row {mask.any(1).argmin()} has no candidate"
        if any(
            each is not None and len(each) != row_count for each in (split.ids, split.validation)
        ):
            return f"ids and validation must have {row_count} entries"
        if split.group_ids is not None and getattr(split.group_ids, "shape", None) != (row_count,):
            return f"group_ids must be {row_count} integers, in a NumPy array"
        return None

    @property
    def stats(self) -> DatasetStats:
        train, test = self.train, self.test
        inputs: InputType = "features"
        if train.inputs.ndim == 4:
            inputs = "tiny images" if min(train.inputs.shape[1:3]) < TINY_IMAGE_SIDE else "images"
        # Only the presence of labels may affect the settings, never their values.
        has_test_labels = test is not None and test.labels is not None and not self.needs_validation
        return DatasetStats(
            name=self.name,
            inputs=inputs,
            row_count=len(train),
            class_count=len(self.classes),
            mirror=self.mirror,
            photos=self.photos and inputs == "images",
            has_candidates=train.candidates is not None,
            has_holdout=has_test_labels or train.validation is not None,
            has_validation=train.validation is not None,
        )

    @cached_property
    def fingerprint(self) -> str:
        splits = [split.fingerprint for split in (self.train, self.test) if split]
        # Stored runs depend on this exact text, whatever fields Column has.
        columns = self.columns and type(self.columns)(
            RawText(f"Column(name={column.name!r}, categories={column.categories!r})")  # type: ignore[misc]
            for column in self.columns
        )
        return compute_fingerprint(self.classes, columns, splits)


@dataclass(frozen=True)
class Rows:
    """New inputs for a trained model, as a reader's `rows` function returns them.

    Attributes:
        split: The inputs and their ids.
        columns: The feature columns, in the model's order.
        unusable: (N,) bool mask of the rows that get an empty label, such as corrupt images.
    """

    split: Split
    columns: tuple[Column, ...] | None = None
    unusable: NDArray[np.bool_] | None = None
