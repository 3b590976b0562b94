"""The figures of the HTML page, as data URIs."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from wsl_core.config.metrics import METRICS
from wsl_core.formatting import escape_control_characters
from wsl_core.report.layout import SELECTION_COLUMNS, get_metric_title
from wsl_core.results.cells import CellResult
from wsl_core.storage.schemas import EpochRecord

RC_PARAMS: Any = {
    "text.parse_math": False,  # A class named $x$ is not a formula.
    "svg.fonttype": "none",  # The browser renders the text, so every script is supported.
    "svg.hashsalt": "wsl",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MAX_CLASSES = 100
"""A larger confusion matrix shows only the classes with the most errors."""
MAX_ANNOTATED_CLASSES = 20
Curve = tuple[NDArray[Any], NDArray[Any]]
"""The x and y values, each of shape (points,)."""


@contextmanager
def use_plot_style() -> Iterator[None]:
    with mpl.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def plot_training_curves(
    cells: Mapping[str, CellResult], metric: str, color_order: Sequence[str]
) -> str | None:
    """Plot each row's metrics, averaged over seeds. Return None if no run has recorded any.

    A row's index in `color_order` sets its color, which is thus constant across a table's plots.
    """
    panel_specs = [
        (f"{get_metric_title(metric)} by epoch", "epoch", metric),
        (f"{get_metric_title(metric)} by training time", "seconds", metric),
        *((METRICS[key].title, "epoch", key) for key in SELECTION_COLUMNS),
    ]
    histories = {name: found for name, cell in cells.items() if (found := _read_histories(cell))}
    panels = []
    for title, x_key, y_key in panel_specs:
        curves = {name: _compute_mean_curve(runs, x_key, y_key) for name, runs in histories.items()}
        if curves := {name: curve for name, curve in curves.items() if len(curve[0])}:
            panels.append((title, x_key, y_key, curves))
    if not panels:
        return None
    row_count = (len(panels) + 1) // 2
    figure, handles = Figure(layout="constrained"), {}
    for position, (title, x_key, y_key, curves) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, 2, position, title=title, xlabel=x_key, ylabel="%")
        for name, curve in curves.items():
            index = color_order.index(name)
            style = ":" if cells[name].is_reference else ("-", "--", "-.")[index // 10 % 3]
            (line,) = axes.plot(*curve, c=f"C{index}", ls=style, marker="o", markevery=[-1], ms=4)
            handles[textwrap.fill(escape_control_characters(name), 100)] = line
        _scale_axes(
            axes, list(curves.values()), integer_ticks=x_key == "epoch", zoom=y_key == metric
        )
    legend_columns = max(1, min(8, 110 // (max(map(len, handles)) + 8)))
    legend_rows = math.ceil(sum(name.count("\n") + 1 for name in handles) / legend_columns)
    figure.set_size_inches(10, 3.1 * row_count + 0.28 + 0.22 * legend_rows)
    figure.legend(
        handles.values(), handles, loc="outside upper center", ncols=legend_columns, frameon=False
    )
    return _encode_svg(figure)


def plot_confusion_matrix(
    true_labels: NDArray[Any], predictions: NDArray[Any], classes: Sequence[str]
) -> str:
    """Plot the row-normalized confusion matrix of two arrays of class indices, of shape (rows,)."""
    class_count = len(classes)
    error_counts = np.bincount(true_labels[true_labels != predictions], minlength=class_count)
    shown = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])
    counts = np.stack(
        [np.bincount(predictions[true_labels == k], minlength=class_count)[shown] for k in shown]
    )
    fractions = counts / np.maximum(np.bincount(true_labels, minlength=class_count)[shown, None], 1)
    figure = Figure((5.2, 4.8), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    image = axes.imshow(100 * fractions, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    if len(shown) <= MAX_ANNOTATED_CLASSES:
        names = [
            _truncate_text(escape_control_characters(str(classes[k])), 20) for k in shown.tolist()
        ]
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(shown)), names)
        for row, column in np.argwhere(counts).tolist():
            color = "white" if fractions[row, column] > 0.5 else "black"
            text, size = str(counts[row, column]), min(10, 90 / len(shown))
            axes.text(column, row, text, ha="center", va="center", c=color, size=size)
    else:
        figure.colorbar(image, label="% of the true class", shrink=0.8)
    if len(shown) < class_count:
        axes.set(title=f"The {len(shown)} classes with the most errors", xticks=[], yticks=[])
    return _encode_svg(figure)


def encode_thumbnail(pixels: NDArray[Any]) -> str:
    """Encode uint8 `pixels` of shape (H, W, 1) or (H, W, 3) as a PNG data URI."""
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    image.save(buffer := io.BytesIO(), "PNG")
    return _encode_data_uri("image/png", buffer)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _read_histories(cell: CellResult) -> list[list[EpochRecord]]:
    """Read the finished runs' epoch records or, if there are none, the longest unfinished run's."""
    # The best trials of different seeds differ in batch size, so their epochs are not aligned.
    finished = cell.finished_seeds[:1] if cell.search else cell.finished_seeds
    histories = [seed.best_run.directory.read_metrics() for seed in finished]
    if not histories:
        started = (seed.best_run for seed in cell.seed_results if seed.best_run.started_at)
        histories = [max((run.directory.read_metrics() for run in started), key=len, default=[])]
    return [history for history in histories if history]


def _compute_mean_curve(histories: list[list[EpochRecord]], x_key: str, y_key: str) -> Curve:
    """Average `histories` over the epochs in which all have `y_key`, scaling it to percent."""
    epoch_count = min(map(len, histories))
    xs, ys = (  # (runs, epochs)
        np.array([[record[key] for record in run[:epoch_count]] for run in histories], float)
        for key in (x_key, y_key)
    )
    xs = xs.cumsum(1) if x_key == "seconds" else xs
    is_recorded = ~np.isnan(ys).any(0)
    return xs.mean(0)[is_recorded], 100 * ys.mean(0)[is_recorded]


def _scale_axes(axes: Axes, curves: list[Curve], integer_ticks: bool, zoom: bool) -> None:
    """Set the limits, ticks and grid of `axes`.

    `zoom` excludes the first quarter of each curve from the lower limit, because the initial rise
    would compress the final differences.
    """
    low = min(ys[len(ys) // 4 if zoom else 0 :].min() for _, ys in curves)
    high = max(ys.max() for _, ys in curves)
    margin = max(0.05 * (high - low), 0.1)
    axes.set(ylim=(low - margin, high + margin), xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=integer_ticks, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)


def _encode_svg(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return _encode_data_uri("image/svg+xml", buffer)


def _encode_data_uri(mime_type: str, buffer: io.BytesIO) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
