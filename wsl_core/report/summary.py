"""`Report`: the result tables of a set of runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from wsl_core.report.formats import render_tables
from wsl_core.report.tables import Table, build_tables
from wsl_core.results.cells import CellResult, group_into_cells
from wsl_core.results.seed_results import SeedResult


@dataclass(frozen=True)
class Report:
    """The results of a set of runs, averaged over seeds.

    Attributes:
        tables: One table of methods × q per dataset and candidate generator.
    """

    tables: list[Table]

    @property
    def cells(self) -> list[CellResult]:
        """The distinct cells of all tables."""
        return list(dict.fromkeys(cell for table in self.tables for cell in table.cells))

    def render(self, format: str = "md", *, winners: bool = False) -> str:
        """Render the report as text.

        Args:
            format: `table`, `md`, `latex`, `csv` or `html`.
            winners: List the best trial of each search instead of the results. The HTML page
                has both, and expands that list.

        Returns:
            The contents of a file in that format.

        Raises:
            InputError: `format` is unknown, or `winners` is set and no search has finished.
        """
        return render_tables(self.tables, format, show_best_trials=winners)


def build_report(results: Sequence[SeedResult]) -> Report:
    return Report(build_tables(group_into_cells(results)))
