"""Rendering of tables for a terminal of any width, without truncating text."""

import io
import textwrap
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group
from rich.table import Table as RichTable
from rich.text import Text

from wsl_core.formatting import escape_control_characters
from wsl_core.report.layout import PUBLISHED_HEADER, TableLayout, TextCell, lay_out_results
from wsl_core.report.tables import Table

COLUMN_GAP = 2
MAX_NOTES_WIDTH = 100
UNLIMITED_WIDTH = 1_000_000


def render_for_terminal(tables: Sequence[Table], width: int) -> Group:
    renderables: list[Text | RichTable] = []
    for layout in (lay_out_results(table, best_marker="*") for table in tables):
        renderables.append(Text(escape_control_characters(layout.title), "bold"))
        for rich_table in _split_to_width(layout, width):
            renderables += [rich_table, Text()]
        notes = escape_control_characters(" ".join(layout.notes))
        notes = textwrap.fill(notes, min(width, MAX_NOTES_WIDTH), break_on_hyphens=False)
        renderables += [Text(notes, "dim"), Text()]
    return Group(*renderables[:-1])


def render_plain_text(tables: Sequence[Table]) -> str:
    """Render `tables` for a file or a pipe, with one line per row."""
    console = Console(file=(output := io.StringIO()), width=UNLIMITED_WIDTH, color_system=None)
    console.print(render_for_terminal(tables, UNLIMITED_WIDTH))
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _split_to_width(layout: TableLayout, width: int) -> Iterator[RichTable]:
    """Distribute the columns over tables that fit in `width`, each with the row names."""
    rows = [[_style_cell(cell) for cell in row] for row in layout.rows]
    column_widths = [
        max(cell_len(title), *(row[index].cell_len for row in rows))
        for index, title in enumerate(layout.header)
    ]
    groups: list[list[int]] = []  # A published column stays beside its measured column.
    for index, title in enumerate(layout.header[1:], 1):
        groups.append([*groups.pop(), index] if title == PUBLISHED_HEADER else [index])

    def sum_widths(columns: Sequence[int]) -> int:
        return sum(COLUMN_GAP + column_widths[index] for index in columns)

    # A row name wraps only if it would leave no space for a score, or exceed half the line.
    max_name_width = max(width - sum_widths(range(1, len(column_widths))), width // 2)
    name_width = min(column_widths[0], max_name_width, width - max(map(sum_widths, groups)))
    name_width = max(name_width, min(column_widths[0], width // 4))
    chunks = [groups[0]]
    for group in groups[1:]:
        has_space = name_width + sum_widths(chunks[-1] + group) <= width
        chunks.append(chunks.pop() + group if has_space else group)
    for columns in chunks:
        table = RichTable(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        max_width = max(name_width, width - sum_widths(columns))
        table.add_column(layout.header[0], overflow="fold", max_width=max_width)
        for index in columns:
            table.add_column(layout.header[index], overflow="fold")
        for row in rows:
            table.add_row(row[0], *(row[index] for index in columns))
        yield table


def _style_cell(cell: TextCell) -> Text:
    text = escape_control_characters(cell.text)
    return Text(f"{text} *", "bold") if cell.is_best else Text(text)
