"""The options shared by `wsl run` and `wsl bench`, and their conversion to config overrides."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import click

from wsl_core.cli import completion
from wsl_core.config.overrides import (
    ConfigOverrides,
    flatten_overrides,
    merge_overrides,
    read_config_file,
)
from wsl_core.config.schema import SETTINGS_CLASSES, ComponentConfig
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.formatting import as_path
from wsl_core.plugins.file_loader import is_file_reference
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import CandidatesSpec

FILE_REFERENCE_KEYS = ("algo", "selector", "regularizer")
"""The settings that accept `file.py:Class`."""
FIELD_COMPLETERS = {
    "algo": completion.complete_algorithm,
    "data": completion.complete_dataset,
    "candidates": completion.make_name_completer("candidates"),
    "backbone": completion.make_name_completer("backbones"),
    "selector": completion.make_name_completer(
        "selectors", extra_choices=["none"], allow_paths=True
    ),
    "regularizer": completion.make_name_completer(
        "regularizers", extra_choices=["none"], allow_paths=True
    ),
    "recipe": completion.make_name_completer("recipes"),
}
CONFIG_FIELDS = {field.name: field for cls in SETTINGS_CLASSES for field in fields(cls)}
CONFIG_TYPES = {key: hint for cls in SETTINGS_CLASSES for key, hint in get_type_hints(cls).items()}


def make_field_option[F: Callable[..., Any]](
    name: str, default_text: str | None = None
) -> Callable[[F], F]:
    """Return the click option for the field `name` of one of `SETTINGS_CLASSES`.

    The value remains a string: `parse_options` validates it in the same way for every interface.
    The help shows `default_text`, or else a ComponentConfig default. It omits the other
    defaults, which recipes override.
    """
    value_type, help_text = CONFIG_TYPES[name], CONFIG_FIELDS[name].metadata["help"]
    flag, completer = f"--{name.replace('_', '-')}", FIELD_COMPLETERS.get(name)
    if type(None) in get_args(value_type):
        value_type = get_args(value_type)[0]
    if value_type is bool:
        return click.option(flag, is_flag=True, default=None, help=help_text)
    if get_origin(value_type) is Literal:
        completer = completion.make_completer(lambda _: get_args(value_type))
        help_text += f" One of {', '.join(get_args(value_type))}."
    if (default := default_text or getattr(ComponentConfig, name, None)) is not None:
        help_text += f"  [default: {default}]"
    metavar = {int: "N", float: "X"}.get(value_type, "NAME")
    return click.option(flag, metavar=metavar, shell_complete=completer, help=help_text)


ENCODING_OPTION = click.option(
    "--encoding", metavar="NAME", help="Text encoding of a CSV file.  [default: detected]"
)
DEVICE_OPTION = click.option(
    "--device", metavar="DEV", help="cpu, cuda or cuda:N.  [default: cuda if available]"
)
VERIFIED_OPTION = click.option(
    "--verified",
    metavar="FILE",
    multiple=True,
    callback=lambda context, parameter, paths: paths or None,
    shell_complete=completion.complete_path,
    help="Labels to train on: a table of id and verified, or a directory of such. Repeatable.",
)
TRAINING_OPTIONS: list[Callable[[Any], Any]] = [
    *map(make_field_option, ("candidates", "backbone", "pretrained", "freeze")),
    *map(make_field_option, ("selector", "regularizer")),
    make_field_option("recipe", "paper for a benchmark image dataset on a GPU, else quick"),
    *map(make_field_option, ("epochs", "batch_size", "lr")),
    make_field_option("select", "last; with --trials, covering-rate"),
    make_field_option("seed"),
    click.option(
        "--set",
        "assignments",
        metavar="KEY=VALUE",
        shell_complete=completion.complete_option_key,
        multiple=True,
        help="Set any option: see `wsl list settings` and `wsl list NAME`.",
    ),
    click.option(
        "--data-dir",
        metavar="DIR",
        shell_complete=completion.complete_path,
        help="Directory to search for datasets before the Hub.  [env: WSL_DATA_DIR]",
    ),
    ENCODING_OPTION,
    DEVICE_OPTION,
    click.option(
        "--config",
        type=as_path,
        shell_complete=completion.complete_path,
        metavar="FILE.toml",
        help="Settings file. Command-line options override it.",
    ),
    click.option(
        "--out",
        metavar="DIR",
        shell_complete=completion.complete_path,
        help="Output directory.  [default: under runs/]",
    ),
]


def add_training_options[F: Callable[..., Any]](command: F) -> F:
    """Add `TRAINING_OPTIONS` to `command`."""
    for option in reversed(TRAINING_OPTIONS):
        command = option(command)
    return command


def merge_cli_options(
    config: Path | None, assignments: tuple[str, ...], **flags: Any
) -> ConfigOverrides:
    """Merge the `--config` file with `--set` and the other `flags`, which take precedence."""
    flags["table.encoding"] = flags.pop("encoding")
    cli_overrides = merge_overrides(flatten_overrides(flags), parse_assignments(assignments))
    overrides = (_read_untrusted_config(config) if config else {}) | cli_overrides
    if generator_name := flags.get("candidates"):
        try:
            get_registry().find_spec(CandidatesSpec, generator_name)
        except InputError as error:
            assignment = shlex.quote(f"table.candidates={generator_name}")
            raise InputError(f"{error} For a table column, pass --set {assignment}.") from None
    reject_reserved_keys(overrides, "monitor", "benchmark")
    return overrides


def parse_assignments(assignments: Iterable[str]) -> ConfigOverrides:
    """Parse the `KEY=VALUE` arguments of `--set`, and reject conflicting values."""
    overrides: ConfigOverrides = {}
    for text in assignments:
        key, value = split_assignment("--set", text)
        overrides = merge_overrides(overrides, {key: value})
    return overrides


def split_assignment(flag: str, text: str) -> tuple[str, str]:
    """Split `text`, an argument of `flag`, into its normalized key and its value."""
    key, separator, value = (token.strip() for token in text.partition("="))
    if not (key and separator):
        raise InputError(f"{flag} expects KEY=VALUE, as in {flag} warmup=5; got {text!r}.")
    return flatten_overrides({key: value}).popitem()


def reject_reserved_keys(overrides: ConfigOverrides, *parameter_names: str) -> None:
    """Reject keys that would bind to `parameter_names` in the call that receives `overrides`."""
    for name in parameter_names:
        if name in overrides:
            raise make_unknown_name_error("option", name, ())


def _read_untrusted_config(path: Path) -> ConfigOverrides:
    """Read a `--config` file, and reject the settings that could execute code."""
    overrides = read_config_file(path)
    for key in overrides.keys() & {"out", "data_dir", "device"}:
        if not isinstance(overrides[key], str) or not overrides[key].isprintable():
            raise InputError(f"In {path}, {key} must be a line of text; got {overrides[key]!r}.")
    if any(key.partition(".")[0] == "slurm" for key in overrides):
        raise InputError(
            f"{path} contains Slurm options, which can run commands. Remove them, and pass them "
            "on the command line: --slurm KEY=VALUE."
        )
    for key in FILE_REFERENCE_KEYS:
        if is_file_reference(str(overrides.get(key))):
            raise InputError(
                f"{path} names a Python file as {key}, which would be executed. Remove {key}, and "
                f"pass it on the command line: --{key} FILE.py:CLASS."
            )
    return overrides
