"""Writes a command's result to `--out`, or to standard output."""

__lazy_modules__ = ["wsl_core.storage.files"]

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import click

from wsl_core.cli.completion import complete_path
from wsl_core.cli.console import print_message
from wsl_core.errors import InputError
from wsl_core.formatting import as_path, escape_control_characters
from wsl_core.storage.files import open_atomically


def add_output_options[F: Callable[..., Any]](help_text: str) -> Callable[[F], F]:
    """Return a decorator that adds `--out`, described by `help_text`, and `--force`."""
    out = click.option(
        "--out", type=as_path, shell_complete=complete_path, metavar="FILE", help=help_text
    )
    force = click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
    return lambda command: out(force(command))


def validate_output_path(output_path: Path | None, force: bool) -> None:
    """Raise InputError if `output_path` exists, unless it is a regular file and `force` is set."""
    if output_path is None or not output_path.exists():
        return
    if not output_path.is_file():  # An atomic write would replace a device or a pipe.
        raise InputError(f"--out must name a file, but {output_path} is not a regular file.")
    if not force:
        raise InputError(
            f"{output_path} exists. Pass another --out, or add --force to overwrite it."
        )


@contextmanager
def open_output(output_path: Path | None) -> Iterator[BinaryIO]:
    """Open `output_path` for an atomic write, or standard output if that is None."""
    if output_path is not None:
        try:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomically(output_path.resolve()) as file:
                yield file
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write {output_path}: {error}") from None
        print_message(f"Wrote {output_path}")
    elif sys.stdout.isatty():
        yield cast(BinaryIO, _TerminalOutput())
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()


def write_output(content: bytes, output_path: Path | None) -> None:
    """Write `content` atomically to `output_path`, or to standard output if that is None."""
    with open_output(output_path) as file:
        file.write(content)


class _TerminalOutput:
    """Prints complete lines of UTF-8, with control characters escaped."""

    def write(self, content: bytes) -> int:
        click.echo("\n".join(map(escape_control_characters, content.decode().splitlines())))
        return len(content)
