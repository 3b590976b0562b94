"""Formats numbers, settings and user-supplied text for display."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

MAX_NAME_LENGTH = 80


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters, which a terminal would interpret, by escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escape_csv_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-][\d.]*", cell) else cell


def as_path(given: str | os.PathLike[str]) -> Path:
    """Convert the user-supplied path `given` to a `Path`, expanding `~` to the home directory.

    Unlike `Path.expanduser`, this accepts a file name such as `~draft`.
    """
    return Path(os.path.expanduser(given))  # noqa: PTH111


def count(number: int, noun: str) -> str:
    """Format `number` with the singular or regular plural of `noun`, as in `1,200 rows`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listing(names: Sequence[str], most: int = 8) -> str:
    """Join the first `most` of `names` with commas, followed by the number that are omitted."""
    truncated = (name[:MAX_NAME_LENGTH] for name in names[:most])
    text = ", ".join(f'"{name}"' if "," in name else name for name in truncated)
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text


def format_assignment(key: str, value: object) -> str:
    """Format a setting as `key=value`, in the syntax of `--set`."""
    return f"{key}={str(value).lower() if value is None or isinstance(value, bool) else value}"


def format_percent(fraction: float | None, digits: int = 1) -> str:
    return "-" if fraction is None else f"{fraction:.{digits}%}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def format_component_options(name: str | None, settings: Mapping[str, object]) -> str:
    """Format the options of component `name` as ` (key=value, ...)`, or "" if it has none."""
    assignments = [
        format_assignment(key, value)
        for key, value in settings.items()
        if key.startswith(f"{name}.") and value is not None
    ]
    return f" ({', '.join(assignments)})" if assignments else ""
