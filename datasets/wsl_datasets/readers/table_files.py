"""Readers of CSV, Excel, Parquet and JSON Lines files. Text cells are parsed later, by role."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from wsl_core import InputError, count, listing
from wsl_datasets.options import TableOptions, split_names
from wsl_datasets.readers import delimited
from wsl_datasets.readers.encoding import detect_encoding
from wsl_datasets.readers.isolation import ParserCrashError, parse_in_subprocess
from wsl_datasets.readers.workbook import CellTexts, Sheet, format_cell
from wsl_datasets.tables import header_detection, summary_rows
from wsl_datasets.tables.indicators import merge_indicator_columns
from wsl_datasets.tables.table import (
    MAX_UNCOMPRESSED_BYTES,
    ROLES,
    Table,
    get_role_names,
    is_text,
    normalize_name,
    validate_table_size,
)

MAX_ABSENT_CELLS = 10**8
"""The limit for JSON Lines, where a key in one row creates a cell in every row."""


def read_table(path: Path, options: TableOptions, feature_names: Collection[str]) -> Table:
    """Read a table file. A model's `feature_names` help to identify the header row."""
    features, suffix = set(map(normalize_name, feature_names)), path.suffix.lower()
    known_columns = {name for role in ROLES for name in get_role_names(options, role)}
    set_names = split_names(options.annotators) + split_names(options.candidates)
    known_columns |= {*map(normalize_name, set_names), *features}
    try:
        reader, notes = READERS[suffix], list[str]()
        if reader in (delimited.read_table, _read_json_lines) and not options.encoding:
            encoding, notes = detect_encoding(path)
            options = replace(options, encoding=encoding)
        if reader is _read_workbook:
            table = _read_workbook(path, options, known_columns, is_prediction=bool(features))
        else:
            table = reader(path, options, known_columns)
        table.notes[:0] = notes
        summary_rows.reject_units_row(table, features)
        summary_rows.reject_total_rows(table)
        return merge_indicator_columns(header_detection.drop_repeated_headers(table))
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Remove rows or columns.") from None
    except (OSError, ValueError, LookupError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) and suffix != ".parquet":
            raise InputError(
                f"{path} is not {options.encoding} text. Pass its --encoding, such as cp1251 or "
                f"shift_jis. Otherwise it is corrupt, or not a {suffix} file."
            ) from None
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"Cannot read {path}: {cause}. Check that it is a complete, readable {suffix} file."
        ) from error


def _read_workbook(
    path: Path, options: TableOptions, known_columns: Collection[str], is_prediction: bool = False
) -> Table:
    """Read `table.sheet`, or else the only sheet whose header has one of `known_columns`."""
    try:
        workbook = parse_in_subprocess("workbook", path, options.sheet or "")
    except ValueError as error:  # calamine allocates every cell up to a sheet's farthest one.
        if isinstance(error, ParserCrashError) or "Cell limit" in str(error):
            raise InputError(
                f"{path} is corrupt, or too large when uncompressed. Delete any cells far from "
                "the table, read only its sheet with --set table.sheet=NAME, or save it as CSV."
            ) from None
        raise
    if options.sheet and options.sheet not in workbook:
        raise InputError(f"{path} has no sheet {options.sheet}, only {listing([*workbook])}.")
    sheets = {  # Each sheet's (row number, cells), from its header down.
        name: [*rows.items()][header_detection.find_header_index([*rows.values()], known_columns) :]
        for name, sheet in workbook.items()
        if (rows := sheet["rows"])
    }
    matches = [
        n for n in sheets if any(normalize_name(c) in known_columns for c in sheets[n][0][1])
    ]
    if len(sheet_names := matches or [*sheets]) > 1:
        raise InputError(
            f"{path} has the sheets {listing(sheet_names)}. Pass --set table.sheet=NAME."
        )
    if not sheet_names:
        raise InputError(f"{path} has no rows.")
    sheet: Sheet = workbook[sheet_name := sheet_names[0]]
    (header_number, header), *rows = sheets[sheet_name]
    ignored = set(map(normalize_name, split_names(options.ignore)))
    used_columns = {
        index: name
        for index, name in enumerate(header)
        if (key := normalize_name(name)) and key not in ignored
        if not is_prediction or key in known_columns
    }
    if formulas := _describe_cells(sheet["uncalculated_formulas"], used_columns, header_number):
        raise InputError(
            f"{path} has formulas that were never calculated: {formulas}. Open and save it in a "
            "spreadsheet program, or pass --set table.ignore=COLUMN."
        )
    for (number, index), text in sheet["padded_numbers"].items():
        if normalize_name(used_columns.get(index, "")) in get_role_names(options, "id"):
            sheet["rows"][number][index] = text
    rows = [(number, cells) for number, cells in rows if "".join(cells).strip()]
    columns = [pa.array([c[i] or None for _, c in rows], pa.string()) for i in range(len(header))]
    data = header_detection.drop_blank_rows_and_columns(columns, header)
    table = _make_typed_table(path, data, options, [number for number, _ in rows])
    title_count = sum(number < header_number for number in sheet["rows"])
    blank_count = max(sheet["rows"]) - header_number - len(data)
    table.notes += header_detection.describe_skipped_rows(path, title_count, blank_count)
    if errors := _describe_cells(sheet["errors"], used_columns, header_number):
        table.notes.append(f"Error cells, read as empty: {errors}.")
    if skipped := [name for name in sheets if name != sheet_name]:
        table.notes.append(f"Read the sheet {sheet_name}, and skipped {listing(skipped)}.")
    return table


def _describe_cells(cells: CellTexts, columns: dict[int, str], header_number: int) -> str:
    """Summarize, for each of `columns`, its `cells` below the header. Return "" if it has none."""
    numbers_by_column = defaultdict(list)
    for number, index in cells:
        if number > header_number and index in columns:
            numbers_by_column[index].append(number)
    return "; ".join(
        f"{count(len(numbers), 'cell')} in column {columns[index]}, such as "
        f"{cells[numbers[0], index][:40]} on line {numbers[0]}"
        for index, numbers in numbers_by_column.items()
    )


def _read_json_lines(path: Path, options: TableOptions, known_columns: Collection[str]) -> Table:
    """Parse each line in Python: Arrow's reader rejects mixed-type columns and converts dates."""
    rows, line_numbers = [], []
    with path.open(encoding=options.encoding) as file:
        for line_number, line in enumerate(file, 1):
            if not (line := line.lstrip("\ufeff")).strip():
                continue
            try:
                rows.append(dict(json.loads(line).items()))
            except (ValueError, AttributeError, RecursionError):
                raise InputError(f"Line {line_number} of {path} is not a JSON object.") from None
            line_numbers.append(line_number)
    key_counts = Counter(key for row in rows for key in row)
    validate_table_size(str(path), len(rows), len(key_counts))
    if (absent := len(rows) * len(key_counts) - key_counts.total()) > MAX_ABSENT_CELLS:
        raise InputError(f"{path} has {absent:,} absent cells; the limit is {MAX_ABSENT_CELLS:,}.")
    first_spellings: dict[str, str] = {}
    columns = {}
    for key in key_counts:
        other = first_spellings.setdefault(normalize_name(key), key)
        if other != key and not any(key in row and other in row for row in rows):
            raise InputError(f"{path} has {other!r} in some rows and {key!r} in others. Use one.")
        cells: list[Any] = [row.get(key) for row in rows]
        if any(isinstance(cell, list) for cell in cells):
            cells = [
                cell if isinstance(cell, list) else format_cell(cell).split("|") for cell in cells
            ]
            columns[key] = pa.array([list(map(format_cell, cell)) for cell in cells])
        else:
            columns[key] = pa.array([format_cell(cell) or None for cell in cells], pa.string())
    return _make_typed_table(path, pa.table(columns), options, line_numbers)


def _read_parquet(path: Path, options: TableOptions, known_columns: Collection[str]) -> Table:
    """Read text as dictionaries, so that its expanded size is validated before it is expanded."""
    metadata, schema = pyarrow.parquet.read_metadata(path), pyarrow.parquet.read_schema(path)
    validate_table_size(str(path), metadata.num_rows, len(schema))
    # Not from the column metadata: accessing it aborts the process if it is corrupt.
    byte_count = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    _validate_uncompressed_size(path, byte_count)
    text_names = {
        i: f.name for i, f in enumerate(schema) if is_text(f) or f.type == pa.string_view()
    }
    with pyarrow.parquet.ParquetFile(
        path, read_dictionary=[*text_names.values()], page_checksum_verification=True
    ) as file:
        data = file.read()
    data.validate(full=True)
    columns = data.columns
    for chunk in (chunk for index in text_names for chunk in columns[index].chunks):
        if isinstance(chunk, pa.DictionaryArray):
            byte_count += (
                pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
            )
    _validate_uncompressed_size(path, byte_count)
    columns = [c.cast(pa.large_string()) if i in text_names else c for i, c in enumerate(columns)]
    return _make_typed_table(path, pa.table(columns, data.column_names), options)


def _validate_uncompressed_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"{path} decompresses to {byte_count // 10**9:,} GB or more; the limit is "
            f"{MAX_UNCOMPRESSED_BYTES // 10**9} GB."
        )


def _make_typed_table(
    path: Path, data: pa.Table, options: TableOptions, line_numbers: Sequence[int] = ()
) -> Table:
    lookup = line_numbers.__getitem__ if line_numbers else None
    return Table(str(path), data, options, str(path.parent), is_typed=True, get_line_number=lookup)


READERS: dict[str, Callable[[Path, TableOptions, Collection[str]], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), delimited.read_table),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    ".parquet": _read_parquet,
}
