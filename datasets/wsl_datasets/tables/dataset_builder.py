"""Conversion of a table to a `Dataset` for training, or to `Rows` for prediction."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core import Column, Dataset, InputError, Rows, Split, count
from wsl_datasets.tables.classes import read_supervision
from wsl_datasets.tables.features import read_model_features, read_training_features
from wsl_datasets.tables.images import LazyImages, is_embedded, read_images
from wsl_datasets.tables.roles import describe_role_columns
from wsl_datasets.tables.row_groups import read_group_ids
from wsl_datasets.tables.schema import (
    ColumnSchema,
    format_type_override,
    is_legacy,
    store_column_schemas,
)
from wsl_datasets.tables.table import SPLIT_ALIASES, Table, normalize_name
from wsl_datasets.tables.verified import parse_verified_column

log = logging.getLogger("wsl")

MAX_BENCHMARK_IMAGE_SIDE = 64
"""Embedded images up to this size count as benchmark images, and are trained on from scratch."""


def build_dataset(table: Table, name: str) -> Dataset:
    splits, image_column = read_splits(table), table.find_role_column("image")
    class_names, candidate_mask, labels = read_supervision(table, splits != "test")
    verified = _read_verified_labels(table, class_names)
    # Test rows go last, so that both splits are slices of one memory-mapped array.
    order = np.argsort(splits == "test", kind="stable")
    train_count, columns, has_photos = int((splits != "test").sum()), None, False
    inputs: NDArray[Any]
    if image_column:
        inputs = read_images(table, image_column, order)
        is_large = inputs.shape[1] > MAX_BENCHMARK_IMAGE_SIDE
        has_photos = is_large or not is_embedded(table.data[image_column])
        roles = describe_role_columns(table)
        names = table.data.column_names
        store_column_schemas(table, (roles.get(n, ColumnSchema(n, "any", "unused")) for n in names))
    else:
        inputs, columns = read_training_features(table, class_names, candidate_mask, labels)
        inputs = inputs[order] if train_count < len(order) else inputs
    if candidate_mask is not None and labels is not None:
        labeled = np.flatnonzero(labels >= 0)
        note = f"True labels, for scoring only: {count(len(labeled), 'row')}."
        if table.find_role_column("verified") is None and not is_legacy(table):
            note += " Labels in a column named verified are trained on."
        table.notes.append(note)
        if miss_count := int((~candidate_mask[labeled, labels[labeled]]).sum()):
            table.notes.append(f"The true label is not a candidate in {count(miss_count, 'row')}.")
    fields = {
        "labels": labels,
        "candidates": candidate_mask,
        "ids": _read_ids(table),
        "validation": splits == "val" if "val" in splits else None,
        "verified": verified,
        "group_ids": read_group_ids(table, splits),
    }

    def build_split(rows: slice) -> Split:
        arrays = {key: array[order[rows]] for key, array in fields.items() if array is not None}
        return Split(inputs[rows], **arrays)

    return Dataset(
        name,
        tuple(class_names),
        build_split(slice(train_count)),
        build_split(slice(train_count, None)) if train_count < len(order) else None,
        mirror=is_flip_invariant(class_names),
        groups=_read_superclasses(table, labels, len(class_names)),
        columns=columns,
        photos=has_photos,
        origin=table.source,
        notes=tuple(table.notes),
        annotators=tuple(table.annotator_columns),
        schema=table.schema,
        needs_validation=candidate_mask is not None and not is_legacy(table),
    )


def build_rows(table: Table, shape: tuple[int, ...], expected: Sequence[Column] | None) -> Rows:
    """Read the `expected` feature columns or, if that is None, images of `shape` (H, W, C)."""
    inputs: Any
    if expected is not None:
        inputs, columns = read_model_features(table, expected)
        unusable = np.isin(np.arange(len(inputs)), list(table.unusable_rows))
    elif image_column := table.find_role_column("image"):
        inputs, columns = LazyImages(table, image_column, shape), None
        unusable = inputs.unusable  # Filled in as the images are decoded.
    else:
        raise InputError(f"The model takes images, and {table.source} has no image column.")
    split = Split(inputs, ids=_read_ids(table))
    for note in table.notes:
        log.warning("%s", note)
    return Rows(split, columns, unusable)


def is_flip_invariant(class_names: Sequence[str]) -> bool:
    """Return False if all classes are named like glyphs (7, b), which a horizontal flip changes."""
    return not all(len(name) == 1 or name.isdigit() for name in class_names)


def read_splits(table: Table) -> NDArray[Any]:
    """Return "train", "val" or "test" for each row. An empty cell means "train"."""
    if not (column := table.find_role_column("split")):
        return np.full(len(table.data), "train")
    cells, codes = table.factorize_column(column)
    names = list(map(normalize_name, cells))
    for code, name in enumerate(names):
        if name and name not in SPLIT_ALIASES:
            row = (codes == code).argmax()
            raise table.make_cell_error(column, row, "is not train, val or test.")
    splits: NDArray[Any] = np.array([SPLIT_ALIASES.get(name, "train") for name in names])[codes]
    return splits


def _read_verified_labels(table: Table, class_names: Sequence[str]) -> NDArray[np.int64] | None:
    """Return the (N,) class indices in the verified column, or None if it has none."""
    if not (column := table.find_role_column("verified")):
        return None
    hint = f" If the column is a feature, pass {format_type_override(column, 'category')}."
    labels = parse_verified_column(table, column, class_names, hint)
    return labels if labels.max() >= 0 else None


def _read_ids(table: Table) -> NDArray[Any]:
    """Return the id column, or else the image paths, or else the row indices."""
    column, image_column = map(table.find_role_column, ("id", "image"))
    if not column and image_column and not is_embedded(table.data[image_column]):
        column = image_column
    if not column:
        return np.arange(len(table.data))
    cells, codes = table.factorize_column(column)
    if repeat_count := len(codes) - len(cells):
        table.notes.append(
            f"{count(repeat_count, 'row')} with the same {column} as an earlier row."
        )
    ids: NDArray[Any] = np.array(cells, dtype=object)[codes]
    return ids


def _read_superclasses(
    table: Table, labels: NDArray[Any] | None, class_count: int
) -> tuple[int, ...] | None:
    """Return each class's superclass index, if the table has a coarse_label column."""
    if labels is None or not (column := table.find_column("coarse_label")):
        return None
    coarse = dict(zip(labels.tolist(), table.factorize_column(column)[1].tolist(), strict=True))
    # A class with no rows has no known superclass, so it gets a unique one.
    return tuple(coarse.get(label, -1 - label) for label in range(class_count))
