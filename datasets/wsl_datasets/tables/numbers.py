"""Parsing of numeric columns, with currency signs, percent signs and either decimal separator."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wsl_datasets.tables.schema import format_type_override, is_legacy
from wsl_datasets.tables.table import Table, is_text

MISSING_VALUES = ["", "-", "–", "—", ".", "?", "na", "n/a", "#n/a", "nan", "null", "none"]
MISSING_VALUES += ["#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]  # Formula errors.
NUMBER_SYMBOL_PATTERN = r"[\s\x{00a0}\x{202f}'’$€£¥%]"
INFIX_SYMBOL_PATTERN = rf"(\d){NUMBER_SYMBOL_PATTERN}+(\d{{1,2}}|\d{{4,}})(\D|$)"
"""A symbol between digits that is not a thousands separator: 5'11 is not 511."""
NUMBER_PATTERN = r"^[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|inf(inity)?)$"
DOTTED_DATE_PATTERN = r"^\d+\.\d\d?\.\d+$"
MIN_DISTINCT_NUMBERS = 10
"""A column with fewer distinct numbers may hold category codes."""
Range = tuple[float, float] | None
SEPARATORS = {"point": (".", ","), "comma": (",", ".")}
"""The decimal separator and the thousands separator, for each value of `table.decimal`."""


def is_numeric_text(cells: Collection[str]) -> bool:
    """Return whether some of the normalized `cells` resemble numbers, and the rest are missing."""
    values = [cell for cell in cells if cell not in MISSING_VALUES]
    return bool(values) and all(re.fullmatch(r"\W*\d[\d\W]*(e[-+]?\d+)?", cell) for cell in values)


def cast_to_float(column: pa.ChunkedArray) -> NDArray[Any] | None:
    """Convert unformatted numbers with Arrow's fast cast, or return None if it fails."""
    try:
        return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())
    except pa.ArrowException:
        return None


def clean_numeric_column(table: Table, name: str, is_required: bool) -> pa.ChunkedArray | None:
    """Return a column's cells without symbols if all are numbers, or None if it is not numeric.

    A cell that is not a number is an error if most cells or distinct values are numbers, or if
    `is_required`.
    """
    if not is_text(table.data[name]):
        if is_required:
            raise table.make_cell_error(name, 0, "is not a number.")
        return None
    cells = _strip_symbols(table.data[name])
    date_mask = pc.match_substring_regex(cells, DOTTED_DATE_PATTERN)
    number_mask = pc.and_not(pc.match_substring_regex(cells, NUMBER_PATTERN), date_mask)
    number_count, value_count = pc.sum(number_mask).as_py() or 0, len(cells) - cells.null_count
    if number_count == value_count:
        return cells
    row, hint = pc.index(number_mask, False).as_py(), ""
    if not is_required:
        distinct_count = len(pc.unique(cells.filter(number_mask)))
        has_many_numbers = distinct_count >= MIN_DISTINCT_NUMBERS and (
            distinct_count >= 0.75 * pc.count_distinct(cells).as_py()
        )
        if number_count <= value_count / 2 and not (has_many_numbers and not is_legacy(table)):
            return None
        hint = f" Fix it, or pass {format_type_override(name, 'category')}."
        if not is_legacy(table) and not re.search(r"\d", cells[row].as_py()):
            hint += f" If it is a missing value, pass {format_type_override(name, 'number')}."
    raise table.make_cell_error(name, row, f"is not a number.{hint}")


def parse_formatted_columns(
    table: Table,
    formatted: Mapping[str, pa.ChunkedArray],
    cast_names: Collection[str],
    training_ranges: Mapping[str, Range],
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Parse the cleaned cells in `formatted`, with one decimal separator for the whole table.

    `cast_names` are the columns that `cast_to_float` accepted. Those stored as text help to infer
    the separator, and are parsed again if it is a comma. The separator is stored in `table.schema`.
    """
    text_names = [name for name in cast_names if is_text(table.data[name])]
    style = table.options.decimal or _infer_decimal_style(
        table, formatted, [] if table.is_typed else text_names
    )
    if style:
        table.schema["decimal"] = style
    if style == "comma":
        formatted = {**formatted, **{name: _strip_symbols(table.data[name]) for name in text_names}}
    for name, cells in formatted.items():
        column_style = style or "point"
        if table.is_typed:
            column_style = _choose_typed_style(
                table, name, cells, column_style, training_ranges.get(name)
            )
        if (row := _find_invalid_number(cells, column_style)) >= 0:
            hint = f"Fix it, or pass {format_type_override(name, 'category')}."
            reason = f"is not a number with a decimal {column_style}. {hint}"
            raise table.make_cell_error(name, row, reason)
        percent_mask = _match_percent_signs(table.data[name])
        yield name, _parse_numbers(cells, column_style) / np.where(percent_mask, 100, 1)


def has_percent_signs(column: pa.ChunkedArray) -> bool:
    return is_text(column) and _find_substring(column, "%") >= 0


def _match_percent_signs(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    if not is_text(column):
        return np.zeros(len(column), bool)
    return np.asarray(pc.fill_null(pc.match_substring(column, "%"), False).to_numpy())


def rescale_unsigned_cells(
    table: Table, name: str, values: NDArray[Any], training_range: Range
) -> NDArray[Any]:
    """Read the cells of a percent column that have no percent sign as 20 or as 0.2.

    In training, `training_range` is None, and the range of the cells with a sign is used.
    """
    is_signed = _match_percent_signs(table.data[name])
    if not len(rows := np.flatnonzero(~is_signed & (np.abs(values) > 0))):
        return values
    if training_range is None and len(signed := values[is_signed & np.isfinite(values)]):
        training_range = signed.min(), signed.max()
    unsigned = values[rows]
    best = _choose_by_range({"fraction": unsigned, "percent": unsigned / 100}, training_range)
    if best is None and table.is_typed and np.abs(unsigned).max() <= 1:
        return values  # A workbook stores 20% as 0.2.
    if best is None:
        reason = "has no percent sign, and training cells have one. Add the sign."
        raise table.make_cell_error(name, rows[0], reason)
    if best == "fraction":
        return values
    table.notes.append(f"Read {name} as percentages, like the training cells with a percent sign.")
    return np.where(is_signed, values, values / 100)


def rescale_signed_cells(
    table: Table, name: str, values: NDArray[Any], training_range: tuple[float, float]
) -> NDArray[Any]:
    """Read 20% as 20 or as 0.2, in a column whose training cells had no percent sign."""
    is_signed = _match_percent_signs(table.data[name])
    if not len(rows := np.flatnonzero(is_signed & (np.abs(values) > 0))):
        return values
    readings = {"fraction": values[rows], "percent": values[rows] * 100}
    best, magnitude = _choose_by_range(readings, training_range), max(map(abs, training_range))
    if best is None and 1 < magnitude < 10:
        reason = "has a percent sign, and the training cells had none. Write it as in training."
        raise table.make_cell_error(name, rows[0], reason)
    if best == "fraction" or (best is None and magnitude <= 1):
        return values
    table.notes.append(f"Ignored the percent signs in {name}, to match the training range.")
    return np.where(is_signed, values * 100, values)


def _choose_by_range(readings: Mapping[str, NDArray[Any]], training_range: Range) -> str | None:
    """Return the key of the only reading with most values near the training range, if any."""
    low, high = training_range or (np.nan, np.nan)
    low, high = min(low / 2, low * 2), max(high / 2, high * 2)
    counts = {key: ((low <= values) & (values <= high)).sum() for key, values in readings.items()}
    best = [key for key in counts if counts[key] == max(counts.values())]
    return best[0] if len(best) == 1 else None


def _choose_typed_style(
    table: Table, name: str, cells: pa.ChunkedArray, style: str, training_range: Range
) -> str:
    """Return the separator of a column in which 1.234 may be a stored number or text for 1234."""
    if _find_substring(cells, ",") >= 0:
        valid_styles = [each for each in SEPARATORS if _find_invalid_number(cells, each) < 0]
        return valid_styles[0] if len(valid_styles) == 1 else style
    if style == "point" or (row := _find_substring(cells, ".")) < 0:
        return style
    if is_legacy(table) or _find_invalid_number(cells, "comma") >= 0:
        return "point"
    if _find_invalid_number(cells, "point") >= 0:
        return "comma"
    readings = {each: _parse_numbers(cells, each) for each in SEPARATORS}
    if best := _choose_by_range(readings, training_range) or table.options.decimal:
        return best
    raise table.make_cell_error(
        name,
        row,
        "has an ambiguous point, since other cells have decimal commas. Pass --set "
        "table.decimal=comma if it separates thousands, or table.decimal=point if not.",
    )


def parse_leniently(column: pa.ChunkedArray) -> NDArray[Any]:
    """Parse a column with the decimal separator that fits more cells. Other cells become NaN."""
    if not is_text(column):
        values = cast_to_float(column)
        return np.full(len(column), np.nan) if values is None else values
    cells = _strip_symbols(column)
    parsed = (
        _parse_numbers(pc.if_else(_match_numbers(cells, style), cells, None), style)
        for style in SEPARATORS
    )
    return min(parsed, key=lambda values: np.isnan(values).sum())


def _strip_symbols(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove currency signs and spaces, convert (1) to -1, and convert missing values to null."""
    unique_cells = pc.unique(column)
    cells = pc.replace_substring_regex(unique_cells, INFIX_SYMBOL_PATTERN, r"\1_\2\3")
    cells = pc.utf8_lower(pc.replace_substring_regex(cells, NUMBER_SYMBOL_PATTERN, ""))
    cells = pc.replace_substring_regex(pc.replace_substring(cells, "−", "-"), r"^\((.+)\)$", r"-\1")
    cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUES)), None, cells)
    return pc.take(cells, pc.index_in(column, unique_cells))


def _infer_decimal_style(
    table: Table, formatted: Mapping[str, pa.ChunkedArray], text_names: Collection[str]
) -> str | None:
    """Return the training separator if every cell is valid with it, or else infer one.

    Any cell of the table may determine what 1,234 means. None means that no cell has a comma.
    """

    def is_valid(style: str) -> bool:
        cast_cells = (_strip_symbols(table.data[name]) for name in text_names if style == "comma")
        columns = chain(formatted.values(), cast_cells)
        return all(_find_invalid_number(cells, style) < 0 for cells in columns)

    if (stored_style := table.schema.get("decimal")) in SEPARATORS and is_valid(stored_style):
        return str(stored_style)
    comma_cells = [(n, row) for n, c in formatted.items() if (row := _find_substring(c, ",")) >= 0]
    if not comma_cells:
        return None
    if not is_valid("point"):
        return "comma"
    if not is_valid("comma"):
        return "point"
    raise table.make_cell_error(
        *comma_cells[0],
        "has an ambiguous comma. Pass --set table.decimal=comma if it is the decimal separator, "
        "or table.decimal=point if it separates thousands.",
    )


def _parse_numbers(cells: pa.ChunkedArray, style: str) -> NDArray[Any]:
    decimal, thousands = SEPARATORS[style]
    cells = pc.replace_substring(pc.replace_substring(cells, thousands, ""), decimal, ".")
    return np.asarray(cells.cast(pa.float64()).to_numpy())


def _match_numbers(cells: pa.ChunkedArray, style: str) -> pa.ChunkedArray:
    """Return a mask of the cells that are valid numbers with the separators of `style`."""
    decimal, thousands = map(re.escape, SEPARATORS[style])
    digits = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    pattern = rf"^[-+]?(({digits}({decimal}\d*)?|{decimal}\d+)(e[-+]?\d+)?|inf(inity)?)$"
    return pc.match_substring_regex(cells, pattern)


def _find_invalid_number(cells: pa.ChunkedArray, style: str) -> int:
    """Return the first row that is not a number with the separators of `style`, or -1."""
    return int(pc.index(_match_numbers(cells, style), False).as_py())


def _find_substring(cells: pa.ChunkedArray, substring: str) -> int:
    """Return the first row that contains `substring`, or -1."""
    return int(pc.index(pc.match_substring(cells, substring), True).as_py())
