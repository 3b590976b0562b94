"""Inference of a table's column types, and conversion of its features to one float matrix."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core import Column, InputError, count, listing, refuse_too_large
from wsl_datasets.column_options import FEATURE_TYPES
from wsl_datasets.options import split_names
from wsl_datasets.tables import categories, dates, numbers, roles, units
from wsl_datasets.tables.schema import (
    FEATURE,
    ColumnSchema,
    format_type_override,
    is_legacy,
    load_column_schemas,
    parse_type_overrides,
    store_column_schemas,
)
from wsl_datasets.tables.table import (
    MAX_COLUMNS,
    ROLES,
    Table,
    normalize_name,
    normalize_whitespace,
)
from wsl_datasets.tables.vectors import parse_vectors

INDEX_COLUMN_PATTERN = re.compile(r"|unnamed: \d+|__index_level_\d+__")
"""The column names under which pandas and R write row numbers."""
UNUSED_TYPES = {
    "id": "identifiers",
    "text": "free text",
    "image": "image paths",
    "class": "the true label",
}
"""The description of each type that is not a feature."""
MAX_MAGNITUDE = 1e18
CHUNK_ROWS = 2000
"""Not a power of two, at which transposing a chunk causes cache conflicts."""
Features = tuple[NDArray[np.float32], tuple[Column, ...]]
"""(N, D) values, NaN where missing, and their D columns."""


@dataclass
class ParsedColumn:
    values: NDArray[Any]
    """(width, N) numbers, or indices into `categories`."""
    categories: tuple[str, ...] | None = None


def read_training_features(
    table: Table,
    class_names: Sequence[str],
    candidate_mask: NDArray[Any] | None,
    labels: NDArray[Any] | None,
) -> Features:
    """Infer each column's type and role, store them in `table.schema`, and read the features."""
    overrides = dict.fromkeys(
        map(table.require_column, split_names(table.options.text)), "category"
    )
    overrides |= {
        table.require_column(n): t for n, t in parse_type_overrides(table.options).items()
    }
    role_schemas = roles.describe_role_columns(table)
    schemas = {
        name: _apply_type_override(
            ColumnSchema(normalize_whitespace(name), "", FEATURE), overrides.get(name, "")
        )
        for name in _select_features(table, role_schemas, overrides)
    }
    detector, parsed = roles.LabelDetector(class_names, candidate_mask, labels), {}
    suspects: dict[str, None] = {}
    serial_names: dict[str, None] = {}
    for name, column in _parse_columns(table, schemas, None):
        schema = schemas[name]
        if schema.is_percent and not is_legacy(table):
            column.values = numbers.rescale_unsigned_cells(table, name, column.values[0], None)[
                None
            ]
        if name not in overrides and not is_legacy(table) and schema.type != "vector":
            if detector.is_label(name, column.values[0], column.categories):
                schema.type = "class"
            elif schema.type == "number" and roles.is_numeric_id(name, column.values[0]):
                schema.type = "id"
            elif schema.type == "number" and roles.is_serial(name, column.values[0]):
                serial_names[name] = None
            elif detector.determines_class(column.values[0]):
                suspects[name] = None
        if schema.type in FEATURE_TYPES:
            _record_statistics(table, schema, column.values)
            parsed[name] = _convert_to_float32(table, name, schema, column)
    features = {name: s for name, s in schemas.items() if s.type in FEATURE_TYPES}
    samples = (parsed[n].values[0, : roles.SAMPLE_ROW_COUNT] for n in features if features[n].range)
    if any((sample[np.isfinite(sample)] % 1).any() for sample in samples):
        table.schema.setdefault("decimal", "point")  # No cell had a comma.
    _exclude_unused_columns(table, schemas, overrides)
    if suspects:
        table.notes.append(
            f"Features with one value for each class: {listing([*suspects])}. If one is the true "
            f"label, pass {format_type_override(next(iter(suspects)), 'ignore')}."
        )
    if serial_names:
        table.notes.append(
            f"Features that increase with each row: {listing([*serial_names])}. If one is an "
            f"identifier, pass {format_type_override(next(iter(serial_names)), 'ignore')}."
        )
    schemas |= role_schemas
    store_column_schemas(table, (schemas[n] for n in table.data.column_names if n in schemas))
    return _concatenate_columns(table, [(features[name], parsed[name]) for name in features])


def read_model_features(table: Table, expected: Sequence[Column]) -> Features:
    """Read a model's `expected` columns with the stored schema, and mark the empty rows."""
    stored = [schema for schema in load_column_schemas(table) if schema.role == FEATURE]
    if not stored:  # The model is from 0.2.0, or was trained on arrays.
        table.schema["defaults"] = "0.2"
        stored = [
            ColumnSchema(c.name, "number" if c.categories is None else "category", FEATURE)
            for c in expected
        ]
    if sum(schema.width for schema in stored) != len(expected):
        raise InputError("data.schema in the run's config.json does not match data.columns.")
    overrides = {normalize_name(n): t for n, t in parse_type_overrides(table.options).items()}
    schemas, model_categories, missing, start = {}, {}, [], 0
    for schema in stored:
        columns, start = expected[start : start + schema.width], start + schema.width
        if all(column.categories == () for column in columns):  # The model ignores the column.
            continue
        if (name := table.find_column(schema.name)) is None:
            missing.append(schema.name)
            continue
        if schema.type == "date" and overrides.get(normalize_name(name), "").startswith("date"):
            _apply_type_override(schema, overrides[normalize_name(name)])
        schemas[name], model_categories[name] = schema, columns[0].categories
    if missing:
        raise InputError(f"{table.source} lacks columns that the model needs: {listing(missing)}.")
    parsed = {}
    for name, column in _parse_columns(table, schemas, model_categories):
        schema = schemas[name]
        if schema.range:
            rescale = (
                numbers.rescale_unsigned_cells
                if schema.is_percent
                else numbers.rescale_signed_cells
            )
            column.values = rescale(table, name, column.values[0], schema.range)[None]
        parsed[schema.name] = _convert_to_float32(table, name, schema, column)
    if not is_legacy(table):
        _validate_empty_cells(table, [(schema, parsed[schema.name]) for schema in schemas.values()])
    empty_row = np.full(len(table.data), np.nan, np.float32)
    for schema in (schema for schema in stored if schema.name not in parsed):
        values = np.broadcast_to(empty_row, (schema.width, len(empty_row)))
        parsed[schema.name] = ParsedColumn(values, ())
    return _concatenate_columns(table, [(schema, parsed[schema.name]) for schema in stored])


def _apply_type_override(schema: ColumnSchema, override: str) -> ColumnSchema:
    schema.type = override.partition("-")[0]
    if override in ("date-dmy", "date-mdy"):
        schema.date_order = "dmy" if override == "date-dmy" else "mdy"
    return schema


def _select_features(
    table: Table, role_schemas: dict[str, ColumnSchema], overrides: dict[str, str]
) -> list[str]:
    """Return the named columns that have no role and are not in `table.ignore`."""
    # Not features by default, even if an option assigns their role to another column.
    reserved = {"coarse_label", "fine_label", *ROLES} - (
        {"verified"} if is_legacy(table) else set()
    )
    reserved -= set(map(normalize_name, parse_type_overrides(table.options)))
    remaining = [
        name
        for name in table.data.column_names
        if name not in role_schemas and normalize_name(name) not in reserved
    ]
    selected = [c for c in remaining if not INDEX_COLUMN_PATTERN.fullmatch(normalize_name(c))]
    for name in selected:
        if overrides.get(name) in ROLES.keys() - {"id"}:
            raise InputError(f"table.types makes {name} a second {overrides[name]} column.")
    if len(selected) < len(remaining):
        table.notes.append("Ignored the columns that have no name.")
    if {"confidence", "selected", "suspect"} <= set(selected):
        outputs = ("confidence", "selected", "suspect", "suggested", "suspect_score")
        names = "|".join(name for name in outputs if name in selected)
        table.notes.append(
            "Some columns come from `wsl labels`: label is a model's prediction, not the truth. "
            f"--set 'table.ignore=label|{names}' excludes them."
        )
    if not 0 < len(selected) <= MAX_COLUMNS:
        raise InputError(
            f"{table.source} needs an image column, or from 1 to {MAX_COLUMNS:,} feature columns. "
            f"It has: {listing(table.data.column_names)}."
        )
    return selected


def _parse_columns(
    table: Table,
    schemas: dict[str, ColumnSchema],
    model_categories: dict[str, tuple[str, ...] | None] | None,
) -> Iterator[tuple[str, ParsedColumn]]:
    """Parse each feature column by its schema, and infer the type of a schema that has none.

    A number column is yielded again if the table's decimal separator turns out to be a comma.
    `model_categories` is None in training.
    """
    _decode_arrow_types(table, schemas)
    cast_names, formatted, is_training = [], {}, model_categories is None
    for name, schema in schemas.items():
        if is_training and schema.type in ("", "number") and not is_legacy(table):
            units.infer_notation(table, name, schema)
        units.strip_notation(table, name, schema)
        column, infers_type = table.data[name], not schema.type and not is_legacy(table)
        if infers_type and pa.types.is_boolean(column.type):
            schema.type = "boolean"
        if schema.type in ("", "number") and (values := numbers.cast_to_float(column)) is not None:
            schema.type = "number"
            cast_names.append(name)
            yield name, ParsedColumn(values[None])
            continue
        if infers_type and not schema.type:
            if (vectors := parse_vectors(column)) is not None and len(vectors) > 1:
                schema.type, schema.width = "vector", len(vectors)
                yield name, ParsedColumn(vectors)
                continue
            schema.type = "date" if dates.has_dates(table, name) else ""
        if schema.type in ("", "number"):
            cells = numbers.clean_numeric_column(table, name, bool(schema.type))
            if cells is not None:
                schema.type, formatted[name] = "number", cells
                schema.is_percent |= is_training and numbers.has_percent_signs(column)
                continue
            schema.type = roles.infer_string_type(table, name) if infers_type else "category"
        if schema.type == "date":
            yield name, ParsedColumn(dates.read_dates(table, name, schema)[None])
        elif schema.type == "vector":
            yield name, ParsedColumn(_read_vectors(table, name, schema, is_training))
        elif schema.type in ("boolean", "category"):
            if is_training and not is_legacy(table):
                schema.is_case_sensitive = categories.infer_case_sensitivity(table, name)
            known = model_categories[name] if model_categories else None
            names, indices = categories.encode_categories(table, name, schema, known)
            yield name, ParsedColumn(indices[None], names)
    ranges = {} if is_training else {name: schema.range for name, schema in schemas.items()}
    for name, values in numbers.parse_formatted_columns(table, formatted, cast_names, ranges):
        yield name, ParsedColumn(values[None])


def _decode_arrow_types(table: Table, schemas: dict[str, ColumnSchema]) -> None:
    """Convert dictionary columns to their values, and durations to seconds."""
    for index, field in enumerate(table.data.schema):
        if field.name in schemas and pa.types.is_dictionary(field.type):
            column = table.data.column(index).cast(field.type.value_type)
        elif field.name in schemas and pa.types.is_duration(field.type) and not is_legacy(table):
            column = pa.array(table.data.column(index).to_numpy() / np.timedelta64(1, "s"))
        else:
            continue
        table.data = table.data.set_column(index, field.name, column)


def _read_vectors(table: Table, name: str, schema: ColumnSchema, is_training: bool) -> NDArray[Any]:
    """Return the (width, N) values of a column that must hold vectors."""
    column = table.data[name]
    if not is_training and column.null_count == len(column):
        return np.full((schema.width, len(column)), np.nan)
    vectors = parse_vectors(column)
    if vectors is None or not (is_training or len(vectors) == schema.width):
        length = "equal length" if is_training else f"length {schema.width}"
        raise InputError(f"Column {name} of {table.source} must hold numeric lists of {length}.")
    schema.width = len(vectors)
    return vectors


def _record_statistics(table: Table, schema: ColumnSchema, values: NDArray[Any]) -> None:
    """Store in `schema` what prediction needs to know of the (width, N) training `values`."""
    is_finite = np.isfinite(values[0])
    schema.missing_fraction = 1 - int(np.count_nonzero(is_finite)) / len(is_finite)
    if schema.type not in ("number", "date") or is_legacy(table) or not is_finite.any():
        return
    finite = values[0][is_finite] if schema.missing_fraction else values[0]
    if schema.type == "number":
        schema.range = float(finite.min()), float(finite.max())
    sample = np.unique(finite[: roles.SAMPLE_ROW_COUNT])
    median, spread = (
        sample[len(sample) // 2],
        sample[len(sample) * 3 // 4] - sample[len(sample) // 4],
    )
    schema.offset = 0.0
    # float32 would round the values, to under 1,000 steps in their interquartile range.
    if 0 < spread < 1e-4 * abs(median) < MAX_MAGNITUDE and _is_rounded_by_float32(sample):
        # Rounded, so that appending rows rarely changes it.
        schema.offset = round(float(median), -math.ceil(math.log10(spread)) - 1)


def _is_rounded_by_float32(values: NDArray[Any]) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) != values).any())


def _convert_to_float32(
    table: Table, name: str, schema: ColumnSchema, column: ParsedColumn
) -> ParsedColumn:
    """Subtract `schema.offset`, and reject finite values beyond `MAX_MAGNITUDE`."""
    values = column.values - schema.offset if schema.offset else column.values
    if max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) > MAX_MAGNITUDE:
        is_too_large = ((np.abs(values) > MAX_MAGNITUDE) & np.isfinite(values)).any(0)
        if is_too_large.any():
            reason = "is too large: the limit is ±1e18."
            raise table.make_cell_error(name, is_too_large.argmax(), reason)
    return replace(column, values=values.astype(np.float32))


def _exclude_unused_columns(
    table: Table, schemas: dict[str, ColumnSchema], overrides: dict[str, str]
) -> None:
    """Reduce the schema of each non-feature to its name and type, and report the inferred ones."""
    messages = []
    for column_type, description in UNUSED_TYPES.items():
        names = [name for name in schemas if schemas[name].type == column_type]
        schemas |= {name: ColumnSchema(schemas[name].name, column_type, "unused") for name in names}
        if inferred := [name for name in names if name not in overrides]:
            is_numeric = numbers.cast_to_float(table.data[inferred[0]]) is not None
            usable_type = "number" if is_numeric else "category"
            usable_type = "image" if column_type == "image" else usable_type
            messages.append(
                f"Not used, being {description}: {listing(inferred)}. To use one, pass "
                f"{format_type_override(inferred[0], usable_type)}."
            )
    if not any(schema.role == FEATURE for schema in schemas.values()):
        raise InputError(" ".join([f"{table.source} has no feature column.", *messages]))
    table.notes += messages


def _validate_empty_cells(
    table: Table, columns: Sequence[tuple[ColumnSchema, ParsedColumn]]
) -> None:
    """Mark empty rows as unusable and reject empty columns, unless training makes them likely."""
    is_empty_row, empty_schemas = np.ones(len(table.data), bool), []
    for schema, column in columns:
        is_empty = np.isnan(column.values).all(0)
        is_empty_row &= is_empty
        if is_empty.all():
            empty_schemas.append(schema)
    if is_empty_row.any() and math.prod(schema.missing_fraction for schema, _ in columns) < 0.05:
        rows = np.flatnonzero(is_empty_row)
        table.unusable_rows.update(rows.tolist())
        table.notes.append(
            f"No label for {count(len(rows), 'row')} in which every feature is empty, first in "
            f"data row {rows[0] + 1}."
        )
    row_count = int((~is_empty_row).sum())
    # A column that was mostly empty in training, such as a checkbox, may be empty in any file.
    unexpected = [
        schema.name
        for schema in empty_schemas
        if schema.missing_fraction < 0.5 and schema.missing_fraction**row_count < 1e-6
    ]
    if unexpected and row_count > 1:
        raise InputError(
            f"In {table.source}, columns that the model needs are empty in every row: "
            f"{listing(unexpected)}. Fill them, or retrain with them in table.ignore."
        )
    if unexpected:
        table.notes.append(f"Empty, though never empty in training: {listing(unexpected)}.")


def _concatenate_columns(
    table: Table, parsed: Sequence[tuple[ColumnSchema, ParsedColumn]]
) -> Features:
    refuse_too_large(table.source, len(table.data), 1, [sum(schema.width for schema, _ in parsed)])
    columns = tuple(
        Column(
            f"{schema.name}[{index}]" if schema.type == "vector" else schema.name,
            column.categories,
            schema.offset,
        )
        for schema, column in parsed
        for index in range(schema.width)
    )
    inputs = np.empty((len(table.data), len(columns)), np.float32)
    for start in range(0, len(inputs), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        inputs[rows] = np.concatenate([column.values[:, rows] for _, column in parsed]).T
    return inputs, columns
