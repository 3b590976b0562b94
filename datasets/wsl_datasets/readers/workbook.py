"""Parser of spreadsheet workbooks. Run it only through `isolation.parse_in_subprocess`."""

import io
import posixpath
import re
import zipfile
from collections import defaultdict
from functools import reduce
from pathlib import Path
from typing import TypedDict, cast
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, CellError

ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
MergedRange = tuple[tuple[int, int], tuple[int, int]]
"""The (row, column) of the first cell and of the last cell."""


CellTexts = dict[tuple[int, int], str]
"""Text for some cells, by row number (from 1) and column index (from 0)."""
UNCALCULATED_PATTERN = re.compile(rb"(f>|<f [^>]*/>)\s*(<(\w+:)?v ?/>|<v></v>|</(\w+:)?c>)")
"""Matches a formula with no stored value. It only decides whether a sheet's XML is parsed."""


class Sheet(TypedDict):
    rows: dict[int, list[str]]
    """The non-empty rows, by row number. An error cell is empty."""
    errors: CellTexts
    uncalculated_formulas: CellTexts
    padded_numbers: CellTexts
    """The displayed text of integers with a format such as 0000."""


def format_cell(cell: object) -> str:
    """Convert a cell to text. Workbooks store 7 as 7.0, and pandas an empty cell as NaN."""
    if cell is None or cell != cell:
        return ""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def parse_file(path: Path, sheet_name: str) -> dict[str, Sheet]:
    """Return each sheet by name. A `sheet_name` leaves the others empty."""
    workbook, is_ods = CalamineWorkbook.from_path(path), path.suffix.lower() == ".ods"
    sheets = {
        name: Sheet(rows={}, errors={}, uncalculated_formulas={}, padded_numbers={})
        for name in workbook.sheet_names
    }
    selected = {name: sheets[name] for name in sheets if sheet_name in ("", name)}
    ods_ranges = _read_ods_merged_ranges(path) if is_ods else {}
    for name in selected:
        sheet, rows = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods), {}
        all_cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        for index, cells in enumerate(cast(list[list[object]], all_cells)):
            if cells.count("") == len(cells):
                continue
            rows[index] = list(map(format_cell, cells))
            for column, cell in enumerate(cells) if CellError in map(type, cells) else ():
                if isinstance(cell, CellError):
                    sheets[name]["errors"][index + 1, column], rows[index][column] = cell.value, ""
        for (top, left), (bottom, _) in ods_ranges[name] if is_ods else sheet.merged_cell_ranges:
            for index in range(top + 1, bottom + 1) if top in rows else ():
                if index in rows:  # A vertically merged cell applies to each of its rows.
                    rows[index][left : left + 1] = rows[top][left : left + 1]
        sheets[name]["rows"] = {index + 1: row for index, row in rows.items()}
    if path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _read_xlsx_details(archive, selected)
    return sheets


def _read_xlsx_details(archive: zipfile.ZipFile, sheets: dict[str, Sheet]) -> None:
    """Add the uncalculated formulas and zero-padded numbers, which calamine does not report."""

    def find_nodes(member: str, pattern: str) -> list[ElementTree.Element]:
        is_present = member in archive.namelist()
        return ElementTree.fromstring(archive.read(member)).findall(pattern) if is_present else []

    format_widths = {
        node.get("numFmtId"): len(code)
        for node in find_nodes("xl/styles.xml", "{*}numFmts/*")
        if re.fullmatch("00+", code := node.get("formatCode", ""))
    }
    style_widths = {
        str(index): width
        for index, node in enumerate(find_nodes("xl/styles.xml", "{*}cellXfs/*"))
        if (width := format_widths.get(node.get("numFmtId")))
    }
    members = {
        node.get("Id"): posixpath.join("/xl", node.get("Target", "")).lstrip("/")
        for node in find_nodes("xl/_rels/workbook.xml.rels", "*")
    }
    for node in find_nodes("xl/workbook.xml", "{*}sheets/*"):
        member = next((members.get(v) for key, v in node.items() if key.endswith("}id")), None)
        if (name := node.get("name")) in sheets and member in archive.namelist():
            content = archive.read(member)
            if style_widths or UNCALCULATED_PATTERN.search(content):  # XML parsing is slow.
                _read_xlsx_cells(content, style_widths, sheets[name])


def _read_xlsx_cells(content: bytes, style_widths: dict[str, int], sheet: Sheet) -> None:
    """Add the details in a sheet's XML. `style_widths` maps a style index to its digit count."""
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(content)):
        if not row.tag.endswith("}row"):
            continue
        row_number, column = int(row.get("r", row_number + 1)), -1
        for cell in row:
            column = _parse_column_index(cell.get("r", "")) if cell.get("r") else column + 1
            value, formula = cell.findtext("{*}v"), cell.findtext("{*}f")
            width = style_widths.get(cell.get("s", "0"))
            # The stored result of a formula of type str may be the empty string.
            if formula is not None and (value is None or (not value and cell.get("t") != "str")):
                sheet["uncalculated_formulas"][row_number, column] = f"={formula}"
            elif width and value and value.isdigit() and cell.get("t", "n") == "n":
                sheet["padded_numbers"][row_number, column] = value.zfill(width)
        row.clear()


def _parse_column_index(reference: str) -> int:
    """Return the column index of a cell reference: 0 for A1, and 27 for AB1."""
    letters = reference.rstrip("0123456789")
    return reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, letters, 0) - 1


def _read_ods_merged_ranges(path: Path) -> dict[str, list[MergedRange]]:
    """Return each sheet's vertically merged ranges, which calamine does not report for ODS."""
    ranges: dict[str, list[MergedRange]] = defaultdict(list)
    name, top = "", 0
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        if b"number-rows-spanned" not in archive.read("content.xml"):  # XML parsing is slow.
            return ranges
        for event, node in ElementTree.iterparse(content, ("start", "end")):
            if (event, node.tag) == ("start", f"{ODS_NAMESPACE}table"):
                name, top = node.get(f"{ODS_NAMESPACE}name", ""), 0
            elif (event, node.tag) == ("end", f"{ODS_NAMESPACE}table-row"):
                left = 0
                for cell in node:
                    if (row_span := int(cell.get(f"{ODS_NAMESPACE}number-rows-spanned", 1))) > 1:
                        ranges[name].append(((top, left), (top + row_span - 1, left)))
                    left += int(cell.get(f"{ODS_NAMESPACE}number-columns-repeated", 1))
                top += int(node.get(f"{ODS_NAMESPACE}number-rows-repeated", 1))
                node.clear()
    return ranges
