"""Displays a run's progress: a live panel on a terminal, and plain lines otherwise."""

import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, override

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from wsl_core.cli.console import print_labeled_message, print_message, stderr
from wsl_core.cli.run_summary import describe_run, get_metric_titles
from wsl_core.formatting import escape_control_characters, format_duration, format_percent
from wsl_core.monitor import Monitor

EPOCH_FIELDS = ("epoch", "seconds", "loss", "phase")
"""An epoch record's keys other than these and the built-in metrics were logged by a plugin."""
ESTIMATE_DELAY_SECONDS = 5
"""The expected time is printed once the throughput has been measured for this long."""
LONG_RUN_SECONDS = 3600
"""For a `paper` run on a GPU that is expected to take longer, `--recipe fast` is suggested."""


class RunDisplay(Monitor):
    """The monitor of `wsl run`. Use it as a context manager, which stops the live panel."""

    def __init__(self) -> None:
        self.start_time: float | None = None
        """None until training begins, and so for a cached result."""
        self.first_estimate_time: float | None = None
        self.last_line_time = 0.0
        self.has_printed_estimate = self.has_faster_recipe = False
        self.epoch_count, self.epochs_done = 0, 0.0
        self.row_unit, self.throughput_text = "rows", ""
        self.metric_titles: dict[str, str] = {}
        self.recent_records: deque[Mapping[str, Any]] = deque(maxlen=8)
        self.live = Live(console=stderr, auto_refresh=False, redirect_stdout=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live.is_started:
            self.throughput_text = ""
            self._refresh_panel()
            self.live.stop()

    @override
    def planned(self, folder: Path, config: Mapping[str, Any]) -> None:
        settings = config["settings"]
        self.epoch_count = settings.get("epochs", 0)  # Only the neural learner has epochs.
        self.row_unit = "images" if len(config["data"]["shape"]) > 1 else "rows"
        self.metric_titles = get_metric_titles(config)
        is_on_gpu = config["hardware"]["device"].startswith("cuda")
        self.has_faster_recipe = is_on_gpu and settings.get("recipe") == "paper"
        for label, text in describe_run(config, folder):
            print_labeled_message(label, text)

    @override
    def begin(self, epochs_done: int) -> None:
        self.start_time, self.epochs_done = time.monotonic(), epochs_done
        if epochs_done:
            print_message(f"Resuming after epoch {epochs_done}.")
        if stderr.is_interactive and self.epoch_count:
            self.live.start()
            self._refresh_panel()

    @override
    def advance(self, epochs_done: float, rows_per_second: float, seconds_left: float) -> None:
        self.epochs_done = epochs_done
        self.throughput_text = (
            f"{rows_per_second:,.0f} {self.row_unit}/s  {format_duration(seconds_left)} left"
        )
        now = time.monotonic()
        self.first_estimate_time = self.first_estimate_time or now
        is_estimate_stable = now - self.first_estimate_time >= ESTIMATE_DELAY_SECONDS
        if is_estimate_stable and not self.has_printed_estimate:
            self.has_printed_estimate = True
            total_seconds = now - (self.start_time or now) + seconds_left
            print_message(f"Expected time: about {format_duration(total_seconds)}")
            if self.has_faster_recipe and seconds_left > LONG_RUN_SECONDS:
                hint = "For a result in minutes, press Ctrl-C and add --recipe fast."
                print_message(hint, "yellow")
        self._refresh_panel()

    @override
    def epoch_end(self, record: Mapping[str, Any]) -> None:
        self.recent_records.append(record)
        self.epochs_done = record["epoch"]
        is_evaluated = record["test_accuracy"] is not None or record["covering_rate"] is not None
        if self.live.is_started or not (
            is_evaluated or time.monotonic() >= self.last_line_time + 1
        ):
            return
        self.last_line_time = time.monotonic()
        columns = [f"epoch {self.epochs_done}/{self.epoch_count}"]
        metrics = self._format_metrics(record)
        columns += [f"{title} {value}" for title, value in metrics.items() if value]
        if self.throughput_text and self.epochs_done < self.epoch_count:
            columns.append(self.throughput_text)
        print_message("  ".join(columns))

    def _refresh_panel(self) -> None:
        if self.live.is_started:
            tables: list[Any] = [self._render_epoch_table(), ""] if self.recent_records else []
            self.live.update(Group("", *tables, self._render_progress_bar()), refresh=True)

    def _render_progress_bar(self) -> Table:
        current_epoch = min(int(self.epochs_done) + 1, self.epoch_count)
        cells: list[RenderableType] = [f"epoch {current_epoch}/{self.epoch_count}"]
        if (bar_width := min(30, stderr.width - 50)) >= 8:
            cells.append(ProgressBar(self.epoch_count, self.epochs_done, width=bar_width))
        grid = Table.grid(padding=(0, 2))
        grid.add_row(*cells, self.throughput_text)
        return grid

    def _render_epoch_table(self) -> Table:
        """Tabulate the recent epochs, with a column for each metric that any of them has."""
        rows = list(map(self._format_metrics, self.recent_records))
        all_titles = dict.fromkeys(title for row in rows for title in row)
        titles = [title for title in all_titles if any(row.get(title) for row in rows)]
        table = Table(box=None, pad_edge=False, padding=(0, int(stderr.width >= 60), 0, 1))
        for title in ("epoch", *titles, "time"):  # One word to a line keeps the columns narrow.
            table.add_column(title.replace(" ", "\n"), justify="right", overflow="fold")
        for record, row in zip(self.recent_records, rows, strict=True):
            values = (row.get(title) or "-" for title in titles)
            table.add_row(str(record["epoch"]), *values, format_duration(record["seconds"]))
        return table

    def _format_metrics(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Format an epoch's loss and its built-in and plugin metrics by title. None gives ""."""
        values = {"loss": f"{record['loss']:.4f}"}
        for key, title in self.metric_titles.items():
            values[title.lower()] = "" if record.get(key) is None else format_percent(record[key])
        for key, value in record.items():
            if key not in EPOCH_FIELDS and key not in self.metric_titles:
                values[escape_control_characters(key)] = "" if value is None else f"{value:.4g}"
        return values
