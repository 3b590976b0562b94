"""Rendering of tables and plots as one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from wsl_core.errors import InputError
from wsl_core.report import plots
from wsl_core.report.best_trials import lay_out_best_trials
from wsl_core.report.layout import lay_out_results
from wsl_core.report.tables import Table
from wsl_core.storage.report_assets import ReportAssets

MAX_CANDIDATES = 10
MAX_CURVES = 30
"""The number of distinct combinations of color and line style."""
MAX_PROBLEMS = 30
"""The number of table columns with plots, which dominate a page's rendering time and size."""


def render_page(tables: Sequence[Table], expand_best_trials: bool = False) -> str:
    loader = jinja2.PackageLoader("wsl_core.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    sections, remaining_count = [], MAX_PROBLEMS
    for table in tables:
        try:
            with plots.use_plot_style():
                problems = [_plot_problem(table, q) for q in table.q_values[:remaining_count]]
        except InputError as error:
            raise InputError(f"{error} The page can be rendered without that file.") from None
        sections.append((lay_out_results(table), lay_out_best_trials(table), problems))
        remaining_count -= len(problems)
    is_truncated = sum(len(table.q_values) for table in tables) > MAX_PROBLEMS
    return environment.get_template("page.html").render(
        sections=sections,
        expand_best_trials=expand_best_trials,
        problem_limit=MAX_PROBLEMS if is_truncated else None,
    )


def _plot_problem(table: Table, q: float | None) -> dict[str, Any]:
    """Return the template variables for column `q`.

    These are the training curves of all rows, and the confusion matrix and training examples of
    the best row's first seed.
    """
    cells = table.get_column(q)
    means = {name: s.mean for name, c in cells.items() if (s := c.summarize_metric(table.metric))}
    top_names = set(sorted(cells, key=lambda name: -means.get(name, 0))[:MAX_CURVES])
    plotted = {name: cell for name, cell in cells.items() if name in top_names}
    color_order = [*(table.rows if len(table.rows) <= MAX_CURVES else plotted)]
    variables: dict[str, Any] = {
        "q": q,
        "curves": plots.plot_training_curves(plotted, table.metric, color_order),
        "has_search": any(cell.search for cell in cells.values()),
        "curve_limit": len(plotted) if len(plotted) < len(cells) else None,
    }
    current_first = sorted(cells, key=lambda name: cells[name] in table.superseded_cells)
    names = (*table.find_best_rows(q), *current_first)
    best_name = next((name for name in names if cells[name].finished_seeds), None)
    if best_name is None:
        return variables
    seed_result = cells[best_name].finished_seeds[0]
    directory = seed_result.best_run.directory
    assets, classes = (
        ReportAssets.load(directory.path),
        directory.read_metadata()["data"]["classes"],
    )
    if assets.test_labels is not None and assets.test_predictions is not None:
        variables["confusion_matrix"] = plots.plot_confusion_matrix(
            assets.test_labels, assets.test_predictions, classes
        )
    return variables | {
        "run_name": f"{best_name}, seed {seed_result.seed}",
        "gallery": list(_build_gallery(assets, classes)),
    }


def _build_gallery(assets: Any, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the template variables of each training image in the ReportAssets `assets`."""
    for row, image in enumerate(() if assets.images is None else assets.images):
        inferred_label, true_label = assets.chosen[row], assets.labels[row]
        others = [classes[k] for k in assets.candidates[row].nonzero()[0] if k != inferred_label]
        yield {
            "image": plots.encode_thumbnail(image),
            "inferred_label": classes[inferred_label],
            "confidence": f"{assets.confidence[row]:.0%}",
            "other_candidates": others[:MAX_CANDIDATES],
            "omitted_count": len(others[MAX_CANDIDATES:]),
            "true_label": None if true_label in (-1, inferred_label) else classes[true_label],
        }
