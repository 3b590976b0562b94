"""`wsl report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from wsl_core.cli.completion import complete_path
from wsl_core.cli.console import stdout
from wsl_core.cli.output import add_output_options, validate_output_path, write_output
from wsl_core.errors import InputError

if TYPE_CHECKING:
    from wsl_core.report.summary import Report

FORMATS_BY_SUFFIX = {".txt": "table", ".md": "md", ".tex": "latex", ".csv": "csv", ".html": "html"}


@click.command("report", short_help="Tabulate and plot runs.")
@click.argument(
    "directories", metavar="DIR...", nargs=-1, required=True, shell_complete=complete_path
)
@click.option(
    "--format",
    type=click.Choice(list(FORMATS_BY_SUFFIX.values())),
    help="[default: from the suffix of --out, else table]",
)
@click.option("--winners", is_flag=True, help="List the best trial of each seed's search.")
@add_output_options("Write to a file.")
def report_command(
    directories: tuple[str, ...], format: str | None, winners: bool, out: Path | None, force: bool
) -> None:
    """Tabulate every run in or below the directories. The HTML page adds plots and examples."""
    from wsl_core.report.collect import load_report

    validate_output_path(out, force)
    format = format or (FORMATS_BY_SUFFIX.get(out.suffix.lower()) if out else "table")
    if not format:
        suffixes = ", ".join(FORMATS_BY_SUFFIX)
        raise InputError(f"Give --format, or end --out {out} in one of {suffixes}.")
    report = load_report(*directories)
    if format == "table" and not out and not winners:
        print_report(report)
    else:
        write_output(report.render(format, winners=winners).encode(errors="backslashreplace"), out)


def print_report(report: "Report") -> None:
    from wsl_core.report.terminal import render_for_terminal, render_plain_text

    if stdout.is_terminal:
        stdout.print(render_for_terminal(report.tables, stdout.width))
    else:
        click.echo(render_plain_text(report.tables), nl=False)
