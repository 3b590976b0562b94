"""Reader of delimited text: CSV and TSV."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, tee
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from wsl_core import InputError, count
from wsl_datasets.options import TableOptions
from wsl_datasets.tables.header_detection import (
    HEADER_SEARCH_ROWS,
    describe_skipped_rows,
    drop_blank_rows_and_columns,
    find_header_index,
)
from wsl_datasets.tables.table import Table, normalize_name, validate_table_size

DELIMITERS = ",;\t|"
MAX_ROW_LENGTH = 2**24
BLANK_CHARACTERS = " \t,;\x1a"
"""The characters that an empty row may contain. The last is DOS's end-of-file marker."""


@dataclass
class RowLayout:
    """The lines that a file's data rows occupy."""

    line_numbers: list[int] = field(default_factory=list)
    """The first line of each non-blank row."""
    blank_count: int = 0
    multiline_count: int = 0
    merged_ranges: list[tuple[int, int]] = field(default_factory=list)
    """The first and last line of each multiline row in which every line is a complete row."""


def read_table(path: Path, options: TableOptions, known_columns: Collection[str]) -> Table:
    encoding = options.encoding or "utf-8"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    records = _read_first_records(path, encoding)
    if not "".join(records).strip():
        raise InputError(f"{path} has no rows.")
    newline_count, has_quotes, is_unterminated = _scan_text(path, encoding)
    rows = [re.split(f"[{DELIMITERS}]", record.strip()) for record in records]
    header = records[header_index := find_header_index(rows, known_columns)]
    delimiter = _detect_delimiter(header, known_columns)
    skip_count = "".join(records[: header_index + 1]).count("\n")
    try:
        (names,) = csv.reader(
            [header], delimiter=delimiter, skipinitialspace=True, strict="\n" in header[:-1]
        )
    except csv.Error:
        raise _make_quote_error(path, skip_count - header.count("\n") + 1) from None
    validate_table_size(str(path), 1, len(names))
    keys = [str(index) for index in range(len(names))]
    if skip_count == newline_count and (not is_unterminated or not header.endswith("\n")):
        raise InputError(f"{path} has no rows below its header: {header[:80]!r}.")

    is_quoted = options.quoting != "none"
    validate_rows = partial(
        _validate_rows, path, encoding, delimiter, is_quoted, skip_count, len(names)
    )
    try:
        data = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                skip_rows=skip_count,
                column_names=keys,
                encoding=encoding,
                block_size=MAX_ROW_LENGTH,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if is_quoted else False,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(BLANK_CHARACTERS) else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        validate_rows()  # Raises an error that names the line, which Arrow's does not.
        raise
    # Arrow silently reads the rows below an unclosed quote into its cell.
    has_fewer_rows = skip_count + len(data) < newline_count
    layout = None
    if has_quotes and (is_unterminated or has_fewer_rows or _has_newline_in_last_cell(data)):
        layout = validate_rows()
    # In a file with real multiline cells, a few may resemble complete rows by chance.
    if layout and not options.quoting and 2 * len(layout.merged_ranges) > layout.multiline_count:
        first, last = layout.merged_ranges[0]
        problem = f"A quote on line {first} of {path} closes on line {last}, merging complete rows"
        if delimiter != "\t" or '"' in header:
            raise InputError(
                f"{problem}. Pass --set table.quoting=none if quotes are ordinary characters, or "
                "table.quoting=standard if those lines are one row."
            )
        table = read_table(path, replace(options, quoting="none"), known_columns)
        table.notes.append(
            f"{problem}, so quotes are read as ordinary characters. If those lines are one row, "
            "pass --set table.quoting=standard."
        )
        return table
    data = drop_blank_rows_and_columns(data.columns, names)
    line_count = newline_count + is_unterminated - skip_count
    blank_count = (
        layout.blank_count if layout and layout.multiline_count else line_count - len(data)
    )
    title_count = sum(bool(r.strip(BLANK_CHARACTERS + "\n")) for r in records[:header_index])
    return Table(
        str(path),
        data,
        options,
        str(path.parent),
        unterminated_column=data.column_names[-1] if is_unterminated and data.columns else None,
        get_line_number=lambda row: validate_rows().line_numbers[row],
        notes=describe_skipped_rows(path, title_count, blank_count),
    )


def _has_newline_in_last_cell(data: pa.Table) -> bool:
    return bool(len(data)) and (data.columns[-1][-1].as_py() or "").endswith(("\n", "\r"))


def _read_first_records(path: Path, encoding: str) -> list[str]:
    """Return the first records as text. A record with a quoted newline spans several lines."""
    lines: list[str] = []
    with path.open(encoding=encoding) as file:
        while len(lines) < 2 * HEADER_SEARCH_ROWS and (line := file.readline(MAX_ROW_LENGTH)):
            if len(line) == MAX_ROW_LENGTH:
                raise _make_length_error(path, len(lines) + 1)
            lines.append(line.lstrip("\ufeff"))
    to_commas = str.maketrans(dict.fromkeys(DELIMITERS, ","))
    comma_lines = [line.translate(to_commas) for line in lines]
    records: list[str] = []
    while lines and len(records) < HEADER_SEARCH_ROWS:
        reader = csv.reader(comma_lines, skipinitialspace=True, strict=True)
        try:
            next(reader)
            line_count = reader.line_num
        except csv.Error:  # An unmatched quote, as in a title.
            line_count = 1
        records.append("".join(lines[:line_count]))
        del lines[:line_count], comma_lines[:line_count]
    return records


def _scan_text(path: Path, encoding: str) -> tuple[int, bool, bool]:
    """Return the newline count, whether there is a quote, and whether a final newline is absent."""
    newline_count, has_quotes, chunk = 0, False, ""
    with path.open(encoding=encoding) as file:
        for chunk in iter(partial(file.read, 2**20), ""):
            if "\0" in chunk:
                line_number = newline_count + chunk.count("\n", 0, chunk.index("\0")) + 1
                if line_number == 1:  # UTF-16 without a byte order mark, or a binary file.
                    raise UnicodeError
                raise ValueError(f"line {line_number} has a NUL character")
            newline_count += chunk.count("\n")
            has_quotes = has_quotes or '"' in chunk
    return newline_count, has_quotes, not chunk.endswith("\n")


def _detect_delimiter(header: str, known_columns: Collection[str]) -> str:
    """Sniff only the header: in data rows, | separates candidates and commas may be decimal."""
    header = re.sub("[\"']", "", header).rstrip("\n").replace("\n", " ")
    match_counts = {
        delimiter: len(
            set(map(normalize_name, header.split(delimiter))).intersection(known_columns)
        )
        for delimiter in DELIMITERS
        if delimiter in header
    }
    best = "".join(d for d in match_counts if match_counts[d] == max(match_counts.values()))
    return csv.Sniffer().sniff(header, best).delimiter if best else "\t"


def _validate_rows(
    path: Path, encoding: str, delimiter: str, is_quoted: bool, skip_count: int, column_count: int
) -> RowLayout:
    """Parse the data rows with the slow, strict parser, and return the lines that they occupy."""
    layout = RowLayout()
    with path.open(encoding=encoding) as file:
        parsed_lines, raw_lines = tee(islice(file, skip_count, None))
        reader = csv.reader(
            parsed_lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line_number = skip_count + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return layout
            except csv.Error as error:
                if "field limit" in str(error):
                    raise _make_length_error(path, line_number) from None
                # Text after a closing quote is harmless within one line.
                if "end of data" in str(error) or skip_count + reader.line_num > line_number:
                    raise _make_quote_error(path, line_number) from None
                layout.line_numbers.append(line_number)
                next(raw_lines)
                continue
            if len(cells) != column_count and "".join(cells).strip(BLANK_CHARACTERS):
                raise InputError(
                    f"Line {line_number} of {path} has {count(len(cells), 'cell')}, and the header "
                    f"has {column_count}: {delimiter.join(cells)[:80]!r}. Fix or remove the line."
                )
            if len(cells) == column_count and "".join(cells).strip():
                layout.line_numbers.append(line_number)
            else:
                layout.blank_count += 1
            last_line_number = skip_count + reader.line_num
            if len(lines := list(islice(raw_lines, last_line_number - line_number + 1))) > 1:
                layout.multiline_count += 1
                if all(_count_cells(s, delimiter) == column_count for s in lines if s.strip()):
                    layout.merged_ranges.append((line_number, last_line_number))


def _count_cells(line: str, delimiter: str) -> int:
    """Count cells without regard to quotes. Punctuation before a space is text, not a delimiter."""
    punctuation_count = line.count(f"{delimiter} ") if delimiter in ",;" else 0
    return line.count(delimiter) - punctuation_count + 1


def _make_quote_error(path: Path, line_number: int) -> InputError:
    return InputError(
        f"Line {line_number} of {path} has an unclosed quote. Close or remove it, or pass --set "
        "table.quoting=none if quotes are ordinary characters."
    )


def _make_length_error(path: Path, line_number: int) -> InputError:
    return InputError(
        f"Line {line_number} of {path} exceeds the limit of {MAX_ROW_LENGTH:,} characters per row."
    )
