"""`wsl bench`."""

import shlex
from typing import Any

import click

from wsl_core.benchmarking.grid import parse_axis
from wsl_core.cli import completion
from wsl_core.cli.console import print_error, print_message, raise_on_sigterm
from wsl_core.cli.options import add_training_options, merge_cli_options, split_assignment
from wsl_core.cli.report import print_report
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.errors import InputError
from wsl_core.formatting import count, escape_control_characters


@click.command("bench", short_help="Compare algorithms on a grid.")
@click.argument(
    "benchmark", required=False, shell_complete=completion.make_name_completer("benchmarks")
)
@click.option(
    "--algo", metavar="A,B", shell_complete=completion.complete_algorithm, help="Algorithms."
)
@click.option(
    "--data",
    metavar="A,B",
    shell_complete=completion.complete_dataset,
    help="Datasets.  [default: digits]",
)
@click.option("--q", metavar="X,Y", help="Probabilities that each wrong label is a candidate.")
@click.option(
    "--vary",
    metavar="KEY=A,B",
    multiple=True,
    shell_complete=completion.complete_option_key,
    help="Add any option as an axis of the grid.",
)
@click.option("--seeds", metavar="N", help="Runs per cell, with seeds counting up from --seed.")
@click.option("--trials", metavar="N", help="Configurations to try per cell and seed.")
@click.option("--workers", metavar="N", help="Concurrent runs.  [default: one per GPU or core]")
@click.option(
    "--slurm",
    metavar="KEY=VALUE",
    multiple=True,
    help="Submit a job array, with options such as partition, timeout_min and gpus_per_node.",
)
@click.option("--dry-run", is_flag=True, help="List the runs without training.")
@add_training_options
def bench_command(
    benchmark: str | None,
    vary: tuple[str, ...],
    slurm: tuple[str, ...],
    dry_run: bool,
    **flags: Any,
) -> None:
    """Run a named BENCHMARK, or a grid of algorithms × datasets × q × seeds.

    With a BENCHMARK, --algo, --data and --q filter its cells, and --algo can add algorithms.
    Repeating the command trains only the unfinished runs.
    """
    arguments = _parse_arguments(vary, slurm, flags)
    if dry_run:
        _print_planned_runs(benchmark, arguments)
    else:
        _run_benchmark(benchmark, arguments)


def _parse_arguments(
    vary: tuple[str, ...], slurm: tuple[str, ...], flags: dict[str, Any]
) -> ConfigOverrides:
    """Convert the command's options into the keyword arguments of `bench`."""
    axes = [(key, text) for key in ("algo", "data", "q") if (text := flags.pop(key)) is not None]
    arguments = merge_cli_options(**flags)
    slurm_keys = [key for key in arguments if key.startswith("slurm.")]  # From --set.
    slurm_options = {key.removeprefix("slurm."): arguments.pop(key) for key in slurm_keys}
    slurm_options |= dict(split_assignment("--slurm", text) for text in slurm)
    if slurm_options:
        arguments["slurm"] = slurm_options
    for key, text in [*axes, *(split_assignment("--vary", text) for text in vary)]:
        if flags.get(key) is not None:
            raise InputError(f"{key} is given twice: remove --{key.replace('_', '-')} or --vary.")
        arguments[key] = parse_axis(key, text)
    return arguments


def _print_planned_runs(benchmark: str | None, arguments: ConfigOverrides) -> None:
    from wsl_core.benchmarking.dry_run import list_planned_runs

    run_counts = list_planned_runs(benchmark, arguments)
    click.echo("\n".join(map(escape_control_characters, run_counts)))
    total = count(sum(run_counts.values()), "run")
    print_message(f"{total}. A real launch also validates each against its dataset.", "dim")


def _run_benchmark(benchmark: str | None, arguments: ConfigOverrides) -> None:
    """Run the grid and print its report. Exit with status 1 if any run failed."""
    from wsl_core.benchmarking.launch import bench, describe_failures
    from wsl_core.cli.grid_display import GridDisplay

    with raise_on_sigterm(), GridDisplay() as display:
        result = bench(benchmark, monitor=display, **arguments)
    print_report(result.report)
    print_message("")
    report_command = f"wsl report {shlex.quote(str(result.folder))}"
    if any(cell.search and cell.finished_seeds for cell in result.report.cells):
        print_message(f"For the best trials: {report_command} --winners", "dim")
    print_message(f"For plots: {report_command} --out report.html", "dim")
    for message in describe_failures(result):
        print_error(message)
    if result.failures:
        raise SystemExit(1)
