"""Rendering of tables in each output format, with user-supplied text escaped."""

import csv
import io
import json
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence

from pylatexenc.latexencode import UnicodeToLatexEncoder

from wsl_core.config.metrics import METRICS
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.formatting import escape_control_characters, escape_csv_formula, format_percent
from wsl_core.report.best_trials import lay_out_best_trials, list_best_trials
from wsl_core.report.layout import TableLayout, lay_out_results
from wsl_core.report.tables import Table
from wsl_core.report.terminal import render_plain_text
from wsl_core.results.cells import CellResult

FORMATS = ("table", "md", "latex", "csv", "html")
CSV_METRICS = tuple(dict.fromkeys(("test_accuracy", "train_seconds", *METRICS)))

CsvRow = dict[str, object]


def render_tables(tables: Sequence[Table], format: str, show_best_trials: bool = False) -> str:
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    if show_best_trials and not any(map(list_best_trials, tables)):
        raise InputError("No search has finished here. `wsl bench --trials N` runs one.")
    if format == "html":
        from wsl_core.report.html import render_page  # Importing matplotlib is slow.

        return render_page(tables, expand_best_trials=show_best_trials)
    if format == "csv":
        build_rows = _build_best_trial_rows if show_best_trials else _build_result_rows
        return _render_csv([row for table in tables for row in build_rows(table)])
    if format == "table":
        if show_best_trials:
            return "\n".join(line for table in tables for line in _format_best_trials(table))
        return render_plain_text(tables)
    layouts = [lay_out_best_trials(t) if show_best_trials else lay_out_results(t) for t in tables]
    layouts = [layout for layout in layouts if layout.rows]
    return _render_markdown(layouts) if format == "md" else _render_latex(layouts)


def _format_best_trials(table: Table) -> list[str]:
    """Format the best trials as lines. In a table, a narrow terminal would wrap their paths."""
    lines = []
    for row in list_best_trials(table):
        epoch = f"epoch {row.epoch}, " if row.epoch else ""
        lines += [
            f"  {row.name}, seed {row.seed}: trial {row.trial}, {epoch}{row.select} "
            f"{format_percent(row.validation_score)}, test {format_percent(row.test_accuracy)}",
            f"    {row.assignments}",
            f"    {row.folder}",
        ]
    return [escape_control_characters(line) for line in (table.title, *lines, "")] if lines else []


def _render_markdown(layouts: Sequence[TableLayout]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_control_characters(text))

    def format_lines(layout: TableLayout) -> Iterator[str]:
        yield f"**{escape_text(layout.title)}**\n"
        yield f"| {' | '.join(layout.header)} |"
        yield "|---" * len(layout.header) + "|"
        for row in layout.rows:
            cells = (f"**{cell.text}**" if cell.is_best else escape_text(cell.text) for cell in row)
            yield f"| {' | '.join(cells)} |"
        yield f"\n{escape_text(' '.join(layout.notes))}\n"

    return "\n".join(line for layout in layouts for line in format_lines(layout))


def _render_latex(layouts: Sequence[TableLayout]) -> str:
    encoder = UnicodeToLatexEncoder(unknown_char_policy="unihex", unknown_char_warning=False)

    def escape_text(text: str) -> str:
        text = unicodedata.normalize("NFKC", escape_control_characters(text))
        # LaTeX's default font encoding prints | as a dash.
        text = encoder.unicode_to_latex(text).replace("|", r"\textbar{}")
        # Braces prevent ligatures such as --, and keep \\ from taking a [ or * as its argument.
        return re.sub(r"^[\[*]|-(?=-)|`|'(?=')", r"{\g<0>}", text)

    def format_lines(layout: TableLayout) -> Iterator[str]:
        yield r"\begin{table}[ht]\centering\small\setlength{\tabcolsep}{4pt}"
        yield rf"\caption{{{escape_text('. '.join([layout.title, ' '.join(layout.notes)]))}}}"
        yield r"\smallskip\providecommand{\resizebox}[3]{#3}"
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{l{'r' * (len(layout.header) - 1)}}}"
        yield r"\toprule"
        yield " & ".join(map(escape_text, layout.header)) + r" \\"
        yield r"\midrule"
        for row in layout.rows:
            texts = ((escape_text(cell.text), cell.is_best) for cell in row)
            cells = (rf"\textbf{{{text}}}" if is_best else text for text, is_best in texts)
            yield " & ".join(cells) + r" \\"
        yield "\\bottomrule\n\\end{tabular}}\n\\end{table}\n"

    body = "\n".join(line for layout in layouts for line in format_lines(layout))
    return "% Needs \\usepackage{booktabs}. With graphicx, a wide table shrinks to fit.\n" + body


def _render_csv(rows: Sequence[CsvRow]) -> str:
    writer = csv.DictWriter(output := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {k: escape_csv_formula(v) if isinstance(v, str) else v for k, v in row.items()}
        for row in rows
    )
    return output.getvalue()


def _build_result_rows(table: Table) -> Iterator[CsvRow]:
    for q in table.q_values:
        best_rows = set(table.find_best_rows(q))
        for name, cell in table.get_column(q).items():
            yield {
                "data": cell.settings["data"],
                "candidates": cell.settings["candidates"],
                "q": q,
                "method": name,
                "best": name in best_rows,
                **_build_metric_columns(cell, table.metric),
            }


def _build_best_trial_rows(table: Table) -> Iterator[CsvRow]:
    for row in list_best_trials(table):
        serialized = {"values": json.dumps(row.values), "folder": str(row.folder)}
        yield {"table": table.title} | vars(row) | serialized


def _build_metric_columns(cell: CellResult, primary_metric: str) -> CsvRow:
    """Return the cell's statistics, search and settings. Scores are fractions, not percentages."""
    row: CsvRow = {"n": cell.count_seeds(primary_metric), "n_planned": len(cell.seed_results)}
    for metric in CSV_METRICS:
        summary = cell.summarize_metric(metric)
        row[metric] = summary and round(summary.mean, 6)
        row[f"{metric}_sample_std"] = summary and summary.std and round(summary.std, 6)
    published = cell.published
    search_seconds = [seed.train_seconds for seed in cell.finished_seeds if cell.search]
    diverged_count = sum(seed.diverged_trial_count for seed in cell.seed_results)
    return row | {
        "select": cell.criterion,
        "trials": cell.trial_count,
        "trials_diverged": diverged_count if cell.search else None,
        "search_seconds": round(statistics.fmean(search_seconds), 6) if search_seconds else None,
        "published_accuracy": published and round(published.accuracy / 100, 6),
        "published_source": published and published.source,
        "published_note": published and published.note,
        "settings": json.dumps({k: v for k, v in cell.settings.items() if k != "seed"}),
    }
