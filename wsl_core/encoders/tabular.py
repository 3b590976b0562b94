"""Encodes a table's columns as float32 features, with statistics of the training rows only."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wsl_core.data.dataset import Column, Dataset, Split
from wsl_core.data.limits import MAX_FEATURE_CELLS
from wsl_core.errors import InputError
from wsl_core.formatting import count, listing

PLAIN_CATEGORY_LIMIT = 100
"""The one-hot features of each column under `preprocessing=plain`, and the minimum limit."""
MAX_ONE_HOT_FEATURES = 10_000
MAX_ONE_HOT_CELLS = 2**28
"""Rows × one-hot features under `preprocessing=robust`: 1 GiB of float32."""
TRIM_FRACTION, CLIP_MARGIN = 0.02, 3
CORE_TRIM_FRACTION, CORE_MARGIN = 0.1, 10
"""Values over `CORE_MARGIN` ranges away from the central distinct values are trimmed too."""
COMMON_FRACTION = 0.25
"""A value in more of the rows is never an outlier. Zero needs only `TRIM_FRACTION`."""
SAMPLE_ROWS = 20_000
CHUNK_ROWS = 8192


@dataclass(frozen=True)
class ColumnEncoding:
    """The encoding of one column. The field names are keys in `config.json`."""

    name: str
    fill: float = 0.0
    """The training mean, which replaces a missing value."""
    constant: bool = False
    """Whether the column was constant in training. If so, every value becomes `fill`."""
    categories: tuple[str, ...] | None = None
    """The values that each get a one-hot feature. Any other value encodes as all zeros."""
    offset: float = 0.0
    """The `Column.offset` of the training data, which `fill` and `bounds` are relative to."""
    bounds: tuple[float, float] | None = None
    """The interval that values are clipped to."""
    has_indicator: bool = False
    """Whether an additional 0/1 feature marks the missing values."""

    def to_dict(self) -> dict[str, Any]:
        """Return the first four fields, and each later one that is set."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {key: value for i, (key, value) in enumerate(values.items()) if i < 4 or value}


@dataclass(frozen=True)
class TabularEncoder:
    encodings: Sequence[ColumnEncoding]
    notes: Sequence[str] = ()
    """The imputed, one-hot and ignored columns, for the run summary."""
    outlier_rows: Mapping[str, NDArray[np.int64]] = field(default_factory=dict, compare=False)
    """The indices of the clipped training rows, by column name."""

    @classmethod
    def fit(
        cls,
        inputs: NDArray[Any],
        row_indices: NDArray[np.int64],
        columns: Sequence[Column] | None,
        is_robust: bool = False,
    ) -> Self:
        """Compute each column's encoding from the rows of `inputs` at `row_indices`.

        `is_robust` adds clipping and missing-value indicators, and raises the category limit.
        """
        column_count, row_count = inputs.shape[1], len(row_indices)
        columns = columns or make_default_columns(column_count)
        sums, present_counts = np.zeros(column_count), np.zeros(column_count, np.int64)
        minima, maxima = np.full(column_count, np.inf), np.full(column_count, -np.inf)
        for start in range(0, row_count, CHUNK_ROWS):
            chunk = inputs[row_indices[start : start + CHUNK_ROWS]].astype(np.float32, copy=False)
            sums += np.nansum(chunk, 0, np.float64)
            present_counts += (~np.isnan(chunk)).sum(0)
            minima = np.fmin(minima, np.fmin.reduce(chunk))
            maxima = np.fmax(maxima, np.fmax.reduce(chunk))
        means = sums / np.maximum(present_counts, 1)
        categories, notes = _select_categories(inputs, row_indices, columns, is_robust)
        sample_indices = row_indices[:: math.ceil(row_count / SAMPLE_ROWS)]
        encodings, missing_counts, outlier_rows = [], {}, {}
        for index, column in enumerate(columns):
            if column.categories is not None:
                encodings.append(ColumnEncoding(column.name, categories=categories[index]))
                continue
            missing_count = int(row_count - present_counts[index])
            has_indicator = is_robust and 2 <= missing_count <= row_count - 2
            is_constant = not (minima[index] < maxima[index] or has_indicator)
            mean, bounds = float(means[index]), None
            if is_robust and not is_constant:
                bounds = _compute_bounds(inputs[sample_indices, index])
                if not bounds[0] <= minima[index] <= maxima[index] <= bounds[1]:
                    values = inputs[row_indices, index].astype(np.float32)
                    bounds = _compute_bounds(values)
                    mean = float(np.nanmean(values.clip(*bounds), dtype=np.float64))
                    if len(rows := row_indices[(values < bounds[0]) | (values > bounds[1])]):
                        outlier_rows[column.name] = rows
            encodings.append(
                ColumnEncoding(
                    column.name, mean, is_constant, None, column.offset, bounds, has_indicator
                )
            )
            if missing_count and not is_constant:
                missing_counts[column.name] = missing_count
        ignored = [item.name for item in encodings if item.constant or item.categories == ()]
        if len(ignored) == len(encodings):
            raise InputError(f"No column distinguishes the rows: {listing(ignored)}.")
        missing = count(sum(missing_counts.values()), "empty cell")
        names_by_note = {
            f"Filled {missing} with the training mean": list(missing_counts),
            "Emptiness is also a feature": [item.name for item in encodings if item.has_indicator],
            "Categories, as a feature for each repeated value": [
                f"{item.name} ({len(item.categories):,})" for item in encodings if item.categories
            ],
            "Ignored, being constant or text that never repeats": ignored,
        }
        summary = [f"{note}: {listing(names)}." for note, names in names_by_note.items() if names]
        return cls(encodings, summary + notes, outlier_rows)

    def get_notes(self, dataset: Dataset) -> list[str]:
        """Return `notes`, and a note that locates the outliers in the training `dataset`."""
        ids, locations = dataset.train.ids, []
        for name, rows in self.outlier_rows.items():
            location = f"{'non-test' if dataset.test else 'data'} row {rows[0] + 1}"
            if dataset.test and "columns" in dataset.schema and ids is not None:
                # A table with no id column has its row indices as ids.
                location = f"data row {ids[rows[0]] + 1}" if ids.dtype.kind == "i" else location
            others = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            locations.append(f"{name} ({location}{others})")
        return [*self.notes, *([f"Clipped outliers: {listing(locations)}."] if locations else [])]

    @property
    def feature_count(self) -> int:
        return sum(
            1 + item.has_indicator if item.categories is None else len(item.categories)
            for item in self.encodings
        )

    def encode(self, split: Split, columns: Sequence[Column] | None) -> NDArray[np.float32]:
        """Return the numeric columns, their missing-value indicators, and then the one-hots."""
        inputs, encodings = split.inputs, self.encodings
        if len(inputs) * self.feature_count > MAX_FEATURE_CELLS:
            raise InputError(
                f"{len(inputs):,} rows × {self.feature_count:,} features exceed the limit of "
                f"{MAX_FEATURE_CELLS:,}."
            )
        if columns is None and any(item.categories is not None for item in encodings):
            raise InputError("The model was trained on text columns, so it needs a table.")
        numeric, lows, highs = self._get_numeric_bounds()
        fill_values = np.array([item.fill for item in numeric], np.float32)
        is_constant = np.array([item.constant for item in numeric], bool)
        indicated = np.flatnonzero([item.has_indicator for item in numeric])
        # In a column of one value or blank, such as a checkbox, any other value counts as blank.
        checkboxes = np.flatnonzero(lows == highs)
        features = np.zeros((len(inputs), self.feature_count), np.float32)
        offset = len(numeric) + len(indicated)
        for rows, chunk in self._iterate_numeric_chunks(inputs, columns):
            is_missing = ~np.isfinite(chunk) | is_constant
            is_missing[:, checkboxes] = chunk[:, checkboxes] != lows[checkboxes]
            np.clip(chunk, lows, highs, out=chunk)
            features[rows, : len(numeric)] = np.where(is_missing, fill_values, chunk)
            features[rows, len(numeric) : offset] = is_missing[:, indicated]
        for index, column in enumerate(columns or ()):
            if categories := encodings[index].categories:
                positions = {value: position for position, value in enumerate(categories, offset)}
                # The final -1 is the position of a missing value, whose code becomes -1.
                lookup = np.array([*(positions.get(v, -1) for v in column.categories or ()), -1])
                one_hot = lookup[np.nan_to_num(inputs[:, index], nan=-1).astype(np.int64)]
                features[np.flatnonzero(one_hot >= 0), one_hot[one_hot >= 0]] = 1
                offset += len(positions)
        return features

    def describe_anomalies(
        self, inputs: NDArray[Any], columns: Sequence[Column] | None
    ) -> list[str]:
        """Return warnings for the infinite `inputs`, and for those outside the clipping bounds."""
        numeric, lows, highs = self._get_numeric_bounds()
        counts = np.zeros((2, len(numeric)), np.int64)
        for _, chunk in self._iterate_numeric_chunks(inputs, columns):
            is_infinite = np.isinf(chunk)
            is_outlier = ((chunk < lows) | (chunk > highs)) & ~is_infinite & (lows < highs)
            counts += [is_infinite.sum(0), is_outlier.sum(0)]
        titles = (
            "Infinite values, read as empty",
            "Values far outside the training range, clipped",
        )
        return [
            f"{title}: {listing(names)}."
            for title, row_counts in zip(titles, counts.tolist(), strict=True)
            if (
                names := [
                    f"{item.name} ({count(row_count, 'row')})"
                    for item, row_count in zip(numeric, row_counts, strict=True)
                    if row_count
                ]
            )
        ]

    def _get_numeric_bounds(self) -> tuple[list[ColumnEncoding], NDArray[Any], NDArray[Any]]:
        """Return the numeric columns' encodings, lower bounds and upper bounds."""
        numeric = [item for item in self.encodings if item.categories is None]
        bounds = np.array([item.bounds or (-np.inf, np.inf) for item in numeric], np.float32)
        lows, highs = bounds.reshape(-1, 2).T.copy()
        return numeric, lows, highs

    def _iterate_numeric_chunks(
        self, inputs: NDArray[Any], columns: Sequence[Column] | None
    ) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """Yield row slices, and float32 copies of their numeric columns at the training offsets."""
        indices = [index for index, item in enumerate(self.encodings) if item.categories is None]
        shifts = np.array(
            [(columns[i].offset if columns else 0.0) - self.encodings[i].offset for i in indices]
        )
        for start in range(0, len(inputs), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            chunk = inputs[rows].take(indices, 1)
            if shifts.any():
                chunk = chunk.astype(np.float64) + shifts
            yield rows, chunk.astype(np.float32, copy=False)


def make_default_columns(column_count: int) -> tuple[Column, ...]:
    """Name the columns of a plain array x0, x1, and so on."""
    return tuple(Column(f"x{index}") for index in range(column_count))


def _compute_bounds(values: NDArray[Any]) -> tuple[float, float]:
    """Trim the extreme distinct `values`, and widen the rest by `CLIP_MARGIN` times their range.

    Quantiles of the rows would flatten a sparse or binary column; those of distinct values do not.
    """
    values = values[~np.isnan(values)].astype(np.float32)
    unique, counts = np.unique(values, return_counts=True)
    if not len(unique):
        return math.inf, -math.inf
    is_kept = counts > np.where(unique == 0, TRIM_FRACTION, COMMON_FRACTION) * max(len(values), 4)
    is_kept |= _find_untrimmed_values(unique)
    low, high = unique[is_kept][[0, -1]].tolist()
    # With few values the trimmed range can be tiny, so each side is trimmed separately.
    bottom, top = (low, high) if len(unique) >= 20 else unique[[0, -1]].tolist()
    return low - CLIP_MARGIN * (top - low), high + CLIP_MARGIN * (high - bottom)


def _find_untrimmed_values(unique: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the sorted `unique` values that are neither at an end nor far outliers."""
    if len(unique) <= 2:
        return np.ones(len(unique), bool)
    trim_count = math.ceil(TRIM_FRACTION * len(unique))
    core_start = math.ceil(CORE_TRIM_FRACTION * len(unique))
    low, high = unique[[core_start, -1 - core_start]].tolist()
    margin = CORE_MARGIN * (high - low)
    is_untrimmed: NDArray[np.bool_] = (low - margin <= unique) & (unique <= high + margin)
    is_untrimmed[:trim_count] = is_untrimmed[-trim_count:] = False
    return is_untrimmed


def _select_categories(
    inputs: NDArray[Any], row_indices: NDArray[np.int64], columns: Sequence[Column], is_robust: bool
) -> tuple[dict[int, tuple[str, ...]], list[str]]:
    """Return each categorical column's one-hot values by column index, and notes on dropped ones.

    These are the most frequent values that occur in at least two rows, but not in all. A value
    that occurs once could only help a model to memorize its row.
    """
    ranked = {}
    for index, column in enumerate(columns):
        if column.categories is not None:
            codes = inputs[row_indices, index]
            counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64))
            repeated = np.flatnonzero((counts > 1) & (counts < len(codes))).tolist()
            ranked[index] = sorted((-int(counts[c]), column.categories[c]) for c in repeated)
    limit = PLAIN_CATEGORY_LIMIT
    if is_robust:  # The largest limit per column at which all columns fit in the budget.
        budget = min(MAX_ONE_HOT_FEATURES, MAX_ONE_HOT_CELLS // len(inputs))
        sizes = sorted(map(len, ranked.values()))
        for rank, size in enumerate(sizes):
            share = min(size, budget // (len(sizes) - rank))
            limit, budget = max(limit, share), budget - share
    notes = [
        f"{columns[index].name} exceeds the limit of {limit:,} categories. Read as empty: "
        f"{count(len(dropped), 'rarer value')}, in "
        f"{count(-sum(negated for negated, _ in dropped), 'training row')}."
        for index, values in ranked.items()
        if (dropped := values[limit:])
    ]
    selected = {
        i: tuple(sorted(name for _, name in values[:limit])) for i, values in ranked.items()
    }
    return selected, notes
