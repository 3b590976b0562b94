"""Parsing and comparison of dates and times, which each file format writes differently."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core import count
from wsl_datasets.tables.numbers import MISSING_VALUES
from wsl_datasets.tables.schema import ColumnSchema, DateOrder, format_type_override
from wsl_datasets.tables.table import Table, is_text

DATE_PATTERN = re.compile(r"\d{1,4}([-/. ])(\d\d?|[a-z]{3,9})\1\d{1,4}([ t]\d\d?:.*)?")
TIMESTAMP_PATTERN = re.compile(
    r"(?P<day>[^:]*?)(?:(?:^|,? |t)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r" ?(?P<period>[ap]m)? ?(?P<zone>z|utc|[-+]\d\d(?::?\d\d)?)?)?"
)
NUMERIC_DAY_PATTERN = re.compile(r"\d\d?([-/.])\d\d?\1\d{4}|\d\d?/\d\d?/\d\d|\d\d([-.])\d\d\2\d\d")
"""A date whose day and month may be in either order. The version number 1.2.10 is not one."""
UNAMBIGUOUS_DAY_PATTERN = re.compile(r"(1[6-9]|2\d)\d\d(-\d\d|([-/.])\d\d?\3\d\d?)|.*[a-z]{3}.*\d")
UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%Y %m", "%d %b %Y", "%d %B %Y", "%d %b %y"),
    *("%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y"),
)
ORDERED_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y")}
MIN_DATE_FRACTION = 0.9
SAMPLE_CELL_COUNT = 200
SECONDS_PER_DAY = 86_400


def has_dates(table: Table, name: str) -> bool:
    """Return whether at least `MIN_DATE_FRACTION` of a sample of the cells are dates or times."""
    column = table.data[name].drop_null()
    if not (is_text(column) or pa.types.is_temporal(column.type)):
        return False
    sample = column.take(np.arange(0, len(column), max(1, len(column) // SAMPLE_CELL_COUNT)))
    cells = [cell.strip().lower() for cell in sample.cast("large_string").to_pylist()]
    matches = [
        any(not np.isnan(_parse_timestamp(cell, order)) for order in ORDERED_FORMATS)
        for cell in cells
        if cell not in MISSING_VALUES
    ]
    return bool(matches) and sum(matches) >= MIN_DATE_FRACTION * len(matches)


def read_dates(table: Table, name: str, schema: ColumnSchema) -> NDArray[Any]:
    """Return (N,) days since 1970 in UTC, and set `schema.date_order` if the cells determine it."""
    cells, codes = table.factorize_column(name)
    cells = [cell.strip().lower() for cell in cells]
    if not schema.date_order:
        schema.date_order = _infer_date_order(table, name, cells, codes)
    days = np.array([_parse_timestamp(cell, schema.date_order or "dmy") for cell in cells])[codes]
    is_present = np.array([cell not in MISSING_VALUES for cell in cells])[codes]
    if len(invalid_rows := np.flatnonzero(np.isnan(days) & is_present)):
        if len(invalid_rows) > is_present.sum() / 2:
            order = f" in the order {schema.date_order}" if schema.date_order else ""
            reason = f"is not a date{order}. Write it like 2024-03-14."
            raise table.make_cell_error(name, invalid_rows[0], reason)
        table.notes.append(
            f"In {name}, read as empty: {count(len(invalid_rows), 'cell')} with no valid date, "
            f"first in data row {invalid_rows[0] + 1}."
        )
    return np.asarray(days)


def _infer_date_order(
    table: Table, name: str, cells: list[str], codes: NDArray[Any]
) -> DateOrder | None:
    """Return the order under which more `cells` are valid, or None if no cell depends on it."""
    indices = [index for index, cell in enumerate(cells) if NUMERIC_DAY_PATTERN.match(cell)]
    day_first, month_first = (
        np.array([_parse_timestamp(cells[index], order) for index in indices])
        for order in ORDERED_FORMATS
    )
    if np.array_equal(day_first, month_first, equal_nan=True):
        return None
    if difference := np.isnan(month_first).sum() - np.isnan(day_first).sum():
        return "dmy" if difference > 0 else "mdy"
    if all("." in cells[index][:3] for index in indices):  # No locale writes month.day.year.
        return "dmy"
    raise table.make_cell_error(
        name,
        (codes == indices[(day_first != month_first).argmax()]).argmax(),
        f"is an ambiguous date. Pass {format_type_override(name, 'date-dmy')} if the day is "
        "first, or date-mdy if the month is.",
    )


def _parse_timestamp(cell: str, order: str) -> float:
    """Convert a lowercase date, time of day or both to days since 1970, or NaN if invalid."""
    if not cell or len(cell) > 50 or not (match := TIMESTAMP_PATTERN.fullmatch(cell)):
        return np.nan
    days = _parse_day(match["day"], order) if match["day"] else 0.0
    if not match["hour"]:
        return days
    hour = int(match["hour"])
    if match["period"]:
        hour = hour % 12 + (12 if match["period"] == "pm" else 0)
    elif not match["day"]:  # Hours past 23 continue into the next day, as in 24:00.
        days, hour = divmod(hour, 24)
    zone = "Z" if match["zone"] in (None, "z", "utc") else match["zone"]
    try:
        clock_time = time.fromisoformat(f"{hour:02}{match['rest']}{zone}")
    except ValueError:
        return np.nan
    return days + datetime.combine(datetime(1970, 1, 1), clock_time).timestamp() / SECONDS_PER_DAY


@lru_cache(2**16)
def _parse_day(text: str, order: str) -> float:
    formats: tuple[str, ...] = ()
    if NUMERIC_DAY_PATTERN.fullmatch(text):
        formats = ORDERED_FORMATS[order]
    elif UNAMBIGUOUS_DAY_PATTERN.fullmatch(text):
        formats = UNAMBIGUOUS_FORMATS
    for date_format in formats:
        with suppress(ValueError):
            day = datetime.strptime(re.sub(r"[-/., ]+", " ", text), date_format)
            return day.replace(tzinfo=UTC).timestamp() / SECONDS_PER_DAY
    return np.nan


def is_date(value: str) -> bool:
    return bool(DATE_PATTERN.fullmatch(value))


def parse_iso_date(value: str) -> datetime | None:
    """Parse a lowercase ISO 8601 date with an optional time, or return None."""
    with suppress(ValueError):
        if is_date(value):
            return datetime.fromisoformat(value.upper())
    return None


def has_format_mismatch(values: Collection[str], expected: Collection[str]) -> bool:
    """Return whether `expected` holds only dates, and none of `values` shares their format."""
    formats = set(map(_get_date_format, expected))
    are_dates = bool(expected) and all(map(is_date, expected))
    return are_dates and formats.isdisjoint(map(_get_date_format, values))


def _get_date_format(date: str) -> str:
    """Replace digits and letters by placeholders, and drop the time: 2024-03-14 gives 00-0-0."""
    day = re.sub(r"[ t]\d\d?:.*", "", date)
    return re.sub(r"\d\d?", "0", re.sub("[a-z]+", "a", day))
