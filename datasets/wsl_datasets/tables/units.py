"""Conversion of cells such as 72.5 kg, 34:01 and ND to plain numbers or missing values."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from wsl_core import count, listing
from wsl_datasets.tables.numbers import MIN_DISTINCT_NUMBERS, MISSING_VALUES
from wsl_datasets.tables.schema import ColumnSchema
from wsl_datasets.tables.table import Table, is_text

QUANTITY_PATTERN = re.compile(
    r"(?P<number>[-+−]?[.,]?\d[\d.,]*)(?P<space>\s*)(?P<unit>(?:°|[^\W\d_]){1,12}(?:/[^\W\d_]+)?)"
)
DURATION_PATTERN = re.compile(r"(?:(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d(?:\.\d+)?)")
DURATION_UNIT = "[h:]mm:ss"
MAX_MISSING_MARKERS = 10
SAMPLE_ROW_COUNT = 20


def infer_notation(table: Table, name: str, schema: ColumnSchema) -> None:
    """Set `schema.unit` and, if the type is given as "number", `schema.missing_markers`."""
    if not is_text(column := table.data[name]):
        return
    if schema.type == "number":
        is_word = pc.invert(pc.match_substring_regex(column, r"(?i)\d|^\W*inf(inity)?\s*$"))
        markers = _list_values(column.filter(is_word), schema)
        if 0 < len(markers) <= MAX_MISSING_MARKERS:
            schema.missing_markers = tuple(sorted(markers))
            table.notes.append(
                f"In {name}, read as empty: {count(len(markers), 'value')}, {listing(markers)}."
            )
    sample = _list_values(column[:SAMPLE_ROW_COUNT], schema)
    sample = sample or _list_values(column.drop_null()[:SAMPLE_ROW_COUNT], schema)
    if not all(QUANTITY_PATTERN.fullmatch(c) or DURATION_PATTERN.fullmatch(c) for c in sample):
        return
    if unit := _find_common_unit(_list_values(column, schema), bool(schema.type)):
        schema.type, schema.unit = "number", unit
        description = f"durations ({unit}), in seconds" if unit == DURATION_UNIT else unit
        table.notes.append(f"Read {name} as numbers: {description}.")


def strip_notation(table: Table, name: str, schema: ColumnSchema) -> None:
    """Replace the column in `table.data` by one without the schema's unit and missing markers."""
    if not (schema.unit or schema.missing_markers) or not is_text(table.data[name]):
        return
    cells, codes = table.factorize_column(name)
    converted: list[str | None] = []
    for code, cell in enumerate(map(str.strip, cells)):
        if cell in schema.missing_markers or cell.lower() in MISSING_VALUES:
            converted.append(None)
        elif schema.unit == DURATION_UNIT and (match := DURATION_PATTERN.fullmatch(cell)):
            hours, minutes, seconds = map(float, match.groups("0"))
            converted.append(str(3600 * hours + 60 * minutes + seconds))
        elif schema.unit and (match := QUANTITY_PATTERN.fullmatch(cell)):
            if match["unit"] != schema.unit:
                reason = f"is not in the training unit, {schema.unit}. Convert it."
                raise table.make_cell_error(name, (codes == code).argmax(), reason)
            converted.append(match["number"])
        else:
            converted.append(cell)
    column = pa.array(converted, pa.string()).take(codes)
    if schema.unit == DURATION_UNIT and all(
        DURATION_PATTERN.fullmatch(cell.strip())
        for cell, value in zip(cells, converted, strict=True)
        if value
    ):
        column = column.cast(pa.float64())  # Independent of the table's decimal separator.
    table.data = table.data.set_column(table.data.column_names.index(name), name, column)


def _list_values(column: pa.ChunkedArray, schema: ColumnSchema) -> list[str]:
    """Return the distinct stripped cells that are not missing values."""
    cells = pc.unique(pc.utf8_trim_whitespace(column)).drop_null().to_pylist()
    return [c for c in cells if c.lower() not in MISSING_VALUES and c not in schema.missing_markers]


def _find_common_unit(values: list[str], is_number: bool) -> str | None:
    """Return the unit of all `values`, if any. `is_number` means that the type is given."""
    if values and all(map(DURATION_PATTERN.fullmatch, values)):
        # Up to 24:00, the cells may be times of day.
        exceeds_day = any(int(v.partition(":")[0]) >= 24 and v[:5] != "24:00" for v in values)
        has_fraction = any(v.count(":") == 1 and "." in v for v in values)
        return DURATION_UNIT if is_number or exceeds_day or has_fraction else None
    matches = list(filter(None, map(QUANTITY_PATTERN.fullmatch, values)))
    if len(matches) < len(values) or len({match["unit"] for match in matches}) != 1:
        return None
    # A few values with no space, such as 3G and 4G, are categories.
    is_quantity = is_number or len(values) >= MIN_DISTINCT_NUMBERS or matches[0]["space"]
    return matches[0]["unit"] if is_quantity else None
