"""`wsl plugin`."""

import click
from rich.text import Text

from wsl_core.authoring.scaffold import PLUGIN_KINDS, new_plugin
from wsl_core.cli import completion
from wsl_core.cli.console import stdout
from wsl_core.cli.options import parse_assignments, reject_reserved_keys
from wsl_core.formatting import escape_control_characters


@click.group("plugin", short_help="Create and check plugins.")
def plugin_command() -> None:
    """Create and check your own algorithm, selector or regularizer."""


@plugin_command.command("new", short_help="Create a plugin package.")
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(PLUGIN_KINDS),
    default="algorithm",
    show_default=True,
    help="The component that the package provides.",
)
def new_command(name: str, kind: str) -> None:
    """Create an installable package with a working component and a test, in the directory NAME."""
    package_directory = new_plugin(name, kind=kind)
    click.echo(f"Created {package_directory}/. Its README.md lists the next steps. To install it:")
    click.echo(f"  pip install -e ./{package_directory}")


@plugin_command.command("check", short_help="Check an algorithm, selector or regularizer.")
@click.argument(
    "name",
    shell_complete=completion.make_name_completer(
        "algorithms", "selectors", "regularizers", allow_paths=True
    ),
)
@click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    shell_complete=completion.complete_option_key,
    help="Set any option, as in `wsl run`.",
)
def check_command(name: str, assignments: tuple[str, ...]) -> None:
    """Check that a component learns, stays finite, resumes, compiles and is GPU-safe.

    NAME is an algorithm, selector or regularizer: a registered name, or file.py:Class.
    """
    from wsl_core.authoring.checks import diagnose

    overrides = parse_assignments(assignments)
    reject_reserved_keys(overrides, "algo", "checks")
    all_passed = True
    for finding in diagnose(name, None, **overrides):
        all_passed &= finding.passed
        status = ("pass", "green") if finding.passed else ("FAIL", "bold red")
        message = escape_control_characters(finding.message)
        stdout.print(Text.assemble(status, f"  {finding.check:<15}", message), soft_wrap=True)
    raise SystemExit(0 if all_passed else 1)
