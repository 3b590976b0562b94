"""Reader of `.npz` files, and of `.mat` files, the usual format of partial-label datasets."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core import Dataset, InputError, Rows, Split, listing, refuse_too_large
from wsl_datasets.options import TableOptions, split_names
from wsl_datasets.readers.archives import Archive
from wsl_datasets.tables.dataset_builder import is_flip_invariant
from wsl_datasets.tables.table import SPLIT_ALIASES, normalize_name

SUFFIXES = (".mat", ".npz")
ROLE_KEYS = {
    "features": ("data", "features", "x", "inputs", "images"),
    "candidates": ("partial_target", "candidates", "p_labels", "y_p", "p_target", "partial_labels"),
    "label": ("target", "label", "labels", "logitlabels", "y"),
    "id": ("id", "ids"),
    "split": ("split",),
}
FOLD_KEYS = ("tr", "te")
Array = NDArray[Any]


def read_dataset(path: Path, options: TableOptions, name: str) -> Dataset:
    file = ArrayFile(path, options)
    has_prefixes = not file.find_key("features") and bool(file.find_key("features", "train_"))
    stored = [file.read_split("train_" if has_prefixes else "")]
    if has_prefixes and file.find_key("features", "test_"):
        stored.append(file.read_split("test_"))
    if stored[0].candidate_mask is None and stored[0].labels is None:
        raise file.make_key_error("candidates")
    class_values = file.infer_class_values(stored)
    refuse_too_large(str(path), len(stored[0].inputs), len(class_values))
    splits = [file.convert_split(split, class_values) for split in stored]
    notes = [f"Keys: {', '.join(f'{role} = {key}' for role, key in file.used_keys.items())}."]
    if "classes" in file.shapes and not (file.stored_classes or options.classes):
        notes.append("classes is not used: it must be plain text or integers. Set table.classes.")
    if not has_prefixes and all(key in file.shapes for key in FOLD_KEYS):
        splits = [splits[0].take(indices) for indices in file.select_fold(len(splits[0]))]
        notes.append(f"Stored split {options.fold}; --set table.fold=N selects another.")
    elif not has_prefixes and (cells := stored[0].split_names) is not None:
        names = np.array([SPLIT_ALIASES.get(normalize_name(str(cell)), "") for cell in cells])
        if "" in names:
            raise InputError(f"In {path}, {file.used_keys['split']} must hold train, val or test.")
        all_rows = replace(splits[0], validation=names == "val" if "val" in names else None)
        splits = [
            all_rows.take(np.flatnonzero(mask)) for mask in (names != "test", names == "test")
        ]
    classes = tuple(split_names(options.classes) or file.get_class_names(class_values))
    if len(classes) != len(class_values):
        raise InputError(f"{path} has {len(class_values)} classes and {len(classes)} class names.")
    test = splits[1] if len(splits) > 1 and len(splits[1]) else None
    mirror = is_flip_invariant(classes)
    return Dataset(name, classes, splits[0], test, mirror, origin=str(path), notes=tuple(notes))


def read_rows(path: Path, options: TableOptions) -> Rows:
    stored = ArrayFile(path, options).read_split("", roles=("features", "id"))
    return Rows(Split(stored.inputs, ids=stored.ids))


@dataclass(frozen=True)
class StoredSplit:
    """One split's arrays, with a row per example. `labels` is a vector or a one-hot matrix."""

    inputs: Array
    candidate_mask: Array | None
    labels: Array | None
    ids: Array | None
    split_names: Array | None


class ArrayFile(Archive):
    """An archive whose keys are assigned to the roles of `ROLE_KEYS`."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        super().__init__(path)
        self.options = options
        self.used_keys: dict[str, str] = {}

    def find_key(self, role: str, prefix: str = "") -> str | None:
        """Return the key that the option `role` names, or else a default key, after `prefix`."""
        requested = getattr(self.options, role)
        assigned = [(getattr(self.options, other) or "").lower() for other in ROLE_KEYS]
        names = [requested.lower()] if requested else set(ROLE_KEYS[role]).difference(assigned)
        matches = [key for key in self.shapes if key.lower() in [prefix + name for name in names]]
        if len(matches) > 1:
            raise self.make_key_error(role, f"{' and '.join(matches)} could each be the {role}.")
        return matches[0] if matches else None

    def make_key_error(self, role: str, reason: str = "") -> InputError:
        shapes = [f"{key} ({'×'.join(map(str, shape))})" for key, shape in self.shapes.items()]
        summary = f"Cannot find the {role} in {self.path}. {reason}".rstrip()
        return InputError(
            f"{summary} Its keys are: {listing(shapes, 30)}. Select them with --set "
            "table.features=KEY, table.candidates=KEY and table.label=KEY."
        )

    def read_split(self, prefix: str, roles: Collection[str] = ROLE_KEYS) -> StoredSplit:
        """Read the arrays for `roles`. The shapes of all roles determine the row axis."""
        keys: dict[str, str] = {}
        for role in ROLE_KEYS:
            if key := self.find_key(role, prefix):
                keys[role] = key
                self.used_keys.setdefault(role, key)
            elif role == "features" or (getattr(self.options, role) and prefix != "test_"):
                raise self.make_key_error(role)
        shape = self.shapes[feature_key := keys.pop("features")]
        if not 2 <= len(shape) <= 4 or min(shape) < 1:
            raise self.make_key_error("features", f"{feature_key} is neither a matrix nor images.")
        shared_axes = [all(size in self.shapes[key] for key in keys.values()) for size in shape]
        is_transposed = shared_axes == [False, True]
        row_count, *row_shape = shape[::-1] if is_transposed else shape
        keys = {role: key for role, key in keys.items() if role in roles}
        widths = [self._get_row_width(role, key, row_count) for role, key in keys.items()]
        refuse_too_large(str(self.path), row_count, max(widths, default=1), row_shape)
        arrays = {role: self._read_row_array(role, key, row_count) for role, key in keys.items()}
        inputs = self.read_array(feature_key)
        if inputs.dtype.kind not in "biuf":
            raise self.make_key_error("features", f"{feature_key} does not hold real numbers.")
        inputs = inputs.T if is_transposed else inputs[..., None] if inputs.ndim == 3 else inputs
        return StoredSplit(inputs, *map(arrays.get, ("candidates", "label", "id", "split")))

    def _get_row_width(self, role: str, key: str, row_count: int) -> int:
        """Validate the shape of `key` for `role`, and return its number of values per example."""
        shape = self.shapes[key]
        if math.prod(shape) == row_count:
            if role == "candidates":
                raise self.make_key_error(role, f"{key} is a vector; expected a 0/1 matrix.")
        elif len(shape) != 2 or row_count not in shape or role not in ("candidates", "label"):
            raise self.make_key_error(role, f"The shape of {key} does not match {row_count} rows.")
        return math.prod(shape) // row_count

    def _read_row_array(self, role: str, key: str, row_count: int) -> Array:
        """Read `key` as an (N,) vector or an (N, K) bool matrix."""
        array = self.read_array(key)
        if array.dtype.kind not in "biufU":
            raise self.make_key_error(role, f"{key} holds neither real numbers nor plain text.")
        if array.size == row_count:
            return array.ravel()
        if array.dtype.kind == "U" or not np.isin(array, (-1, 0, 1)).all():
            raise self.make_key_error(role, f"{key} is not a 0/1 matrix.")
        return np.ascontiguousarray((array if len(array) == row_count else array.T) > 0)

    def infer_class_values(self, splits: list[StoredSplit]) -> list[Any]:
        """Return the value that represents each class in a label vector."""
        vectors = [s.labels for s in splits if s.labels is not None and s.labels.ndim == 1]
        if len({vector.dtype.kind == "U" for vector in vectors}) > 1:
            raise InputError(
                f"In {self.path}, labels are text in one split and numbers in another."
            )
        values = sorted({v for vector in vectors for v in vector.tolist() if not _is_missing(v)})
        if values and isinstance(values[0], str):  # Text labels match by name.
            return split_names(self.options.classes) or self.get_class_names(values)
        stored = self.stored_classes
        if values and values[-1] > len(stored) and set(values) <= set(stored):
            return stored  # Numbers too large to be indices match by value.
        arrays = (splits[0].candidate_mask, splits[0].labels)
        matrix = next((array for array in arrays if array is not None and array.ndim == 2), None)
        if matrix is None:
            return values
        class_count = matrix.shape[1]
        first = 0 if 0 in values else 1 if class_count in values else int(self.is_matlab)
        return list(range(first, first + class_count))

    def convert_split(self, stored: StoredSplit, class_values: list[Any]) -> Split:
        """Convert labels to class indices (-1 if unknown), and empty sets to full ones."""
        candidate_mask, labels = stored.candidate_mask, stored.labels
        if labels is not None and labels.ndim == 2:
            if labels.shape[1] != len(class_values) or (labels.sum(1) > 1).any():
                raise self.make_key_error("candidates", "The label matrix is not one-hot.")
            labels = np.where(labels.any(1), labels.argmax(1), -1)
        elif labels is not None:
            indices = {value: index for index, value in enumerate(class_values)}
            if invalid := {v for v in labels.tolist() if v not in indices and not _is_missing(v)}:
                raise InputError(f"In {self.path}, the label {min(invalid)} is not a class.")
            labels = np.array([indices.get(value, -1) for value in labels.tolist()])
        if candidate_mask is not None:
            candidate_mask = candidate_mask | ~candidate_mask.any(1, keepdims=True)
        ids = np.arange(len(stored.inputs)) if stored.ids is None else stored.ids
        return Split(stored.inputs, labels, candidate_mask, ids)

    @cached_property
    def stored_classes(self) -> list[Any]:
        """The values of the key `classes`, if they are text or integers."""
        if "classes" not in self.shapes:
            return []
        refuse_too_large(str(self.path), 1, math.prod(self.shapes["classes"]))
        array = self.read_array("classes")
        return list(array.ravel().tolist()) if array.dtype.kind in "iuU" else []

    def get_class_names(self, class_values: list[Any]) -> list[str]:
        stored = [str(name).strip() for name in self.stored_classes]
        return stored or [str(value).removesuffix(".0") for value in class_values]

    def select_fold(self, row_count: int) -> list[Array]:
        """Return the training and test row indices of the stored split `table.fold`."""
        folds_by_key = [self._read_folds(key, row_count) for key in FOLD_KEYS]
        if self.options.fold > (fold_count := min(map(len, folds_by_key))):
            raise InputError(
                f"table.fold={self.options.fold}, but {self.path} stores {fold_count} splits."
            )
        # Files written from Python count from 0.
        first = int(all(fold.all() for folds in folds_by_key for fold in folds))
        selected = [np.sort(folds[self.options.fold - 1]) - first for folds in folds_by_key]
        if np.bincount(indices := np.concatenate(selected)).max() > 1 or indices.max() >= row_count:
            raise InputError(
                f"In {self.path}, tr and te must be row numbers, with no row twice or in both."
            )
        return selected

    def _read_folds(self, key: str, row_count: int) -> list[Array]:
        """Read `key`, a vector or a cell array of vectors, as a list of row numbers per fold."""
        cells = []
        if math.prod(self.shapes[key]) <= row_count:
            array = self.read_array(key)
            cells = list(array.ravel()) if array.dtype == object else [array]
        folds = [c.ravel().astype(float) for c in cells if c.size and c.dtype.kind in "iuf"]
        is_valid = all(np.array_equal(fold, fold.clip(0, row_count).round()) for fold in folds)
        if not folds or len(folds) < len(cells) or not is_valid:
            raise InputError(f"In {self.path}, {key} does not hold row numbers.")
        return [fold.astype(np.int64) for fold in folds]


def _is_missing(label: object) -> bool:
    return label in (-1, "") or label != label
