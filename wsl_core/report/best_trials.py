"""The list of the best trial of each search, for `--winners`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsl_core.formatting import format_assignment, format_percent
from wsl_core.report.layout import TableLayout, TextCell
from wsl_core.report.tables import Table


@dataclass(frozen=True)
class BestTrialRow:
    """One seed's best trial. The field names are the columns of the CSV format."""

    method: str
    q: float | None
    seed: int
    trial: int
    epoch: int | None
    select: str
    validation_score: float | None
    test_accuracy: float | None
    values: dict[str, Any]
    folder: Path

    @property
    def name(self) -> str:
        return self.method + ("" if self.q is None else f", q = {self.q:g}")

    @property
    def assignments(self) -> str:
        """The searched settings as shell-quoted `KEY=VALUE` pairs."""
        return shlex.join(format_assignment(*pair) for pair in self.values.items())


def list_best_trials(table: Table) -> list[BestTrialRow]:
    return [
        BestTrialRow(
            method=method,
            q=cell.settings["q"],
            seed=seed_result.seed,
            trial=index,
            epoch=result.chosen_epoch,
            select=cell.criterion,
            validation_score=seed_result.get_validation_score(index),
            test_accuracy=result.test_accuracy,
            values=search.trials[index].values,
            folder=seed_result.best_run.directory.path,
        )
        for method, cells_by_q in table.rows.items()
        for cell in dict.fromkeys(cells_by_q.values())
        for seed_result in cell.seed_results
        if (search := seed_result.entry.search)
        and (index := seed_result.best_trial_index) is not None
        and (result := seed_result.best_run.result)
    ]


def lay_out_best_trials(table: Table) -> TableLayout:
    header = ["Method", "Seed", "Trial", "Epoch", "Validation", "Test", "Configuration", "Run"]
    rows = []
    for row in list_best_trials(table):
        scores = map(format_percent, (row.validation_score, row.test_accuracy))
        values = (row.name, row.seed, row.trial, row.epoch or "-", *scores, row.assignments)
        rows.append([TextCell(str(value)) for value in (*values, row.folder.name)])
    notes = ["Trial 0 is the default configuration. Validation: the score that chose the trial."]
    return TableLayout(f"{table.title}: the best trials", header, rows, notes)
