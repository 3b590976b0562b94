"""The text of a table's header and cells, which all output formats share."""

import statistics
from dataclasses import dataclass

from wsl_core.config.metrics import METRICS
from wsl_core.formatting import format_duration
from wsl_core.report.notes import describe_conditions, describe_model_selection
from wsl_core.report.tables import Table
from wsl_core.results.cells import CellResult

SELECTION_COLUMNS = {
    "selection_ratio": ("Selected", "% of training rows given a label"),
    "selection_accuracy": ("Correct", "% of those labels"),
}
"""The short header and the footnote of each label selection metric."""
PUBLISHED_HEADER = "Published"


@dataclass(frozen=True)
class TextCell:
    text: str
    is_best: bool = False


@dataclass(frozen=True)
class TableLayout:
    title: str
    header: list[str]
    rows: list[list[TextCell]]
    notes: list[str]


def get_metric_title(metric: str) -> str:
    """Return the title of `metric`, with its split if that is not evident."""
    title = METRICS[metric].title
    return f"Validation {title.lower()}" if metric == "covering_rate" else title


def lay_out_results(table: Table, best_marker: str = "Bold") -> TableLayout:
    """Format `table`. `best_marker` is how the notes refer to the highlighting of the best mean."""
    cells, metric = table.cells, table.metric
    seed_counts = {c.count_seeds(metric) if c.is_complete else len(c.seed_results) for c in cells}
    has_published = any(cell.published for cell in cells)
    # Only a table with a single q is narrow enough for the label selection columns.
    selection_metrics = [
        key
        for key in SELECTION_COLUMNS
        if len(table.q_values) == 1 and any(cell.summarize_metric(key) for cell in cells)
    ]

    header = ["Method"]
    for q in table.q_values:
        header.append(get_metric_title(metric) if q is None else f"q = {q:g}")
        if has_published:
            header.append(PUBLISHED_HEADER)
    header += ["Time", *(SELECTION_COLUMNS[key][0] for key in selection_metrics)]

    best_rows, rows = {q: set(table.find_best_rows(q)) for q in table.q_values}, []
    for name, cells_by_q in table.rows.items():
        row = [TextCell(name)]
        for q in table.q_values:
            cell = cells_by_q.get(q)
            text = _format_score(cell, metric, show_count=len(seed_counts) > 1) if cell else ""
            row.append(TextCell(text, name in best_rows[q]))
            if has_published:
                row.append(TextCell(_format_published(cell)))
        seconds = [seed.train_seconds for c in cells_by_q.values() for seed in c.finished_seeds]
        row.append(TextCell(format_duration(statistics.fmean(seconds)) if seconds else ""))
        for key in selection_metrics:
            row += [TextCell(_format_selection_metric(cell, key)) for cell in cells_by_q.values()]
        rows.append(row)

    has_criterion = any(cell.criterion != "last" for cell in cells)
    has_epochs = any(cell.is_neural for cell in cells)
    epoch = f" at the {'chosen' if has_criterion else 'last'} epoch" if has_epochs else ""
    notes = [f"{get_metric_title(metric)} in %{epoch}{_describe_statistic(seed_counts)}."]
    if has_criterion:
        notes += describe_model_selection(cells, metric)
    runs = [seed.best_run for cell in cells for seed in cell.finished_seeds]
    has_accuracy = any(cell.summarize_metric("test_accuracy") for cell in cells)
    if has_accuracy and not all(run.has_test_rows for run in runs):
        notes.append("With no labeled test rows, accuracy is measured on the validation rows.")
    if has_accuracy and any(run.has_plain_labels for run in runs):
        notes.append("Accuracy is agreement with the data's labels, which may be wrong.")
    if any(best_rows.values()):
        notes.append(f"{best_marker}: the best mean.")
    notes += ["{}: {}.".format(*SELECTION_COLUMNS[key]) for key in selection_metrics]
    if not all(cell.is_complete for cell in cells):
        notes.append("†: incomplete, as some runs failed or have not finished.")
        if any(cell.search for cell in cells):
            notes.append("A seed counts once all its trials have ended.")
    return TableLayout(table.title, header, rows, [*notes, *describe_conditions(table)])


def _describe_statistic(seed_counts: set[int]) -> str:
    if seed_counts == {1}:
        return ", of one run (n = 1)"
    seed_count = f"n = {min(seed_counts)}" if len(seed_counts) == 1 else "n"
    return f": mean ± sample standard deviation over {seed_count} seeds"


def _format_score(cell: CellResult, metric: str, show_count: bool) -> str:
    """Format the mean ± standard deviation in percent, marking an incomplete cell with †."""
    text, seed_count = "", cell.count_seeds(metric)
    if summary := cell.summarize_metric(metric):
        std = "" if summary.std is None else f" ± {100 * summary.std:.1f}"
        text = f"{100 * summary.mean:.1f}{std}"
    if not cell.is_complete:
        return f"{text} † ({seed_count} of {len(cell.seed_results)})".strip()
    return f"{text} (n = {seed_count})" if text and show_count else text


def _format_published(cell: CellResult | None) -> str:
    if cell is None or (published := cell.published) is None:
        return ""
    std = "" if published.deviation is None else f" ± {published.deviation:.2f}"
    return f"{published.accuracy:.2f}{std}"


def _format_selection_metric(cell: CellResult, metric: str) -> str:
    summary, published = cell.summarize_metric(metric), getattr(cell.published, metric, None)
    text = f"{100 * summary.mean:.1f}" if summary else ""
    return text if published is None else f"{text} (published {published:.2f})".strip()
