"""`wsl labels` and `wsl predict`."""

import shlex
from pathlib import Path
from typing import Any

import click

from wsl_core.cli.completion import complete_path
from wsl_core.cli.console import print_message
from wsl_core.cli.options import (
    DEVICE_OPTION,
    ENCODING_OPTION,
    merge_cli_options,
    reject_reserved_keys,
)
from wsl_core.cli.output import add_output_options, open_output, validate_output_path
from wsl_core.formatting import count

OUTPUT_HELP = "A .csv, .tsv, .jsonl or .parquet file.  [default: CSV on standard output]"
PROBABILITIES_OPTION = click.option(
    "--probabilities", is_flag=True, help="Add a column p_CLASS for each class."
)


@click.command("labels", short_help="Export a run's inferred labels.")
@click.argument("run", shell_complete=complete_path)
@PROBABILITIES_OPTION
@click.option(
    "--review",
    type=int,
    metavar="N",
    help="Export only the N rows most worth checking, with inputs and an empty verified column.",
)
@click.option(
    "--data",
    metavar="PATH",
    shell_complete=complete_path,
    help="With --review, the training data if it has moved.",
)
@add_output_options(OUTPUT_HELP)
def labels_command(
    run: str,
    probabilities: bool,
    review: int | None,
    data: str | None,
    out: Path | None,
    force: bool,
) -> None:
    """Export the label that a finished RUN inferred for each of its rows."""
    from wsl_core.inference.export import get_table_writer
    from wsl_core.inference.labels import LabelExporter

    validate_output_path(out, force)
    exporter = LabelExporter(run, probabilities)
    write_tables = get_table_writer(out.suffix if out else ".csv")
    tables = exporter.build_tables(review, data)
    with open_output(out) as file:
        write_tables(tables, file)
    if review:
        print_message(
            "Fill in the verified column, then repeat the `wsl run` command with --verified "
            f"{shlex.quote(str(out or 'FILE'))}, any earlier --verified files and a new --out.",
            "dim",
        )
    elif suspect_count := int(exporter.inferred.suspect.sum()):
        print_message(
            f"{count(suspect_count, 'suspect row')}: the model predicts a class outside the "
            "candidate set.",
            "yellow",
        )


@click.command("predict", short_help="Classify new data.")
@click.argument("run", shell_complete=complete_path)
@click.argument("data", metavar="INPUT", shell_complete=complete_path)
@PROBABILITIES_OPTION
@add_output_options(OUTPUT_HELP)
@ENCODING_OPTION
@click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Set a reader's option."
)
@DEVICE_OPTION
def predict_command(
    run: str, data: str, probabilities: bool, out: Path | None, force: bool, **flags: Any
) -> None:
    """Classify INPUT, a table, an image or a directory of images, with a finished RUN's model."""
    from wsl_core.inference.export import get_table_writer
    from wsl_core.inference.predict import iterate_prediction_tables, load_model_and_rows

    validate_output_path(out, force)
    overrides = merge_cli_options(None, **flags)
    reject_reserved_keys(overrides, "run", "data")
    write_tables = get_table_writer(out.suffix if out else ".csv")
    model, rows = load_model_and_rows(run, data, **overrides)
    with open_output(out) as file:
        write_tables(iterate_prediction_tables(model, rows, probabilities), file)
