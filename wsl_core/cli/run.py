"""`wsl run`."""

__lazy_modules__ = ["wsl_core.cli.display", "wsl_core.cli.run_summary"]

import json
import os
import shlex
from dataclasses import asdict
from typing import Any

import click

from wsl_core.cli.console import print_labeled_message, print_message, raise_on_sigterm
from wsl_core.cli.display import RunDisplay
from wsl_core.cli.options import (
    VERIFIED_OPTION,
    add_training_options,
    make_field_option,
    merge_cli_options,
)
from wsl_core.cli.run_summary import format_result
from wsl_core.config.schema import OPTIMISTIC_SCORES_NOTE
from wsl_core.errors import InputError

EPILOG = """\b
wsl run --data digits --q 0.5
wsl run --data my-table.csv --out runs/mine

A table needs a column named candidates, with cells such as robin|wren, or a column named label,
whose values may be wrong. `wsl list datasets table` shows the options for reading it."""


@click.command(
    "run", short_help="Train one model.", epilog=EPILOG, context_settings={"allow_extra_args": True}
)
@make_field_option("algo")
@make_field_option("data")
@make_field_option("q")
@VERIFIED_OPTION
@add_training_options
@click.option("--json", "as_json", is_flag=True, help="Print result.json instead of a summary.")
def run_command(as_json: bool, **options: Any) -> None:
    """Train one model. Repeating the command resumes the run, or prints its cached result."""
    if extra_arguments := click.get_current_context().args:
        raise InputError(
            f"Unexpected argument {extra_arguments[0]!r}. "
            f"For a dataset, write --data {shlex.quote(extra_arguments[0])}."
        )
    overrides = merge_cli_options(**options)

    from wsl_core.experiment.launch import run

    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        run(**overrides)  # Under torchrun, only rank 0 prints.
        return
    with raise_on_sigterm(), RunDisplay() as display:
        result = run(monitor=display, **overrides)
    if display.start_time is None:
        print_message("This run has already finished. To retrain it, pass another --out.", "dim")
    for note in result.notes:
        # A learner, which has no epochs, describes its fit. The other notes are warnings.
        if result.epochs or note == OPTIMISTIC_SCORES_NOTE:
            print_message(note, "yellow")
        else:
            print_labeled_message("Fit", note)
    click.echo(json.dumps(asdict(result), indent=2) if as_json else format_result(result))
    if result.q is None and not as_json:
        command = f"wsl labels {shlex.quote(result.folder)} --out labels.csv"
        print_message(f"To export each row's inferred label: {command}", "dim")
