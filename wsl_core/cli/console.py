"""Console output. Results go to standard output; progress and warnings go to standard error."""

import logging
import signal
import textwrap
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import override

from rich.console import Console

from wsl_core.formatting import escape_control_characters

LABEL_WIDTH = 12

# Markup is disabled so that a class or file name such as [red] is printed literally.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_message(text: str, style: str | None = None) -> None:
    """Print `text` to standard error, with control characters escaped."""
    stderr.print(escape_control_characters(text), style=style, soft_wrap=True)


def print_labeled_message(label: str, text: str) -> None:
    """Print `label` and `text` in two columns. On a terminal, wrap `text` at spaces only."""
    lines = [escape_control_characters(text)]
    if stderr.is_terminal:
        width = max(20, stderr.width - LABEL_WIDTH)
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    for prefix, line in zip_longest([label], lines, fillvalue=""):
        print_message(prefix.ljust(LABEL_WIDTH) + line)


def print_error(text: str) -> None:
    print_message(f"Error: {text}", "red")


class TerminationSignal(KeyboardInterrupt):
    """Raised on SIGTERM. Like Ctrl-C, it bypasses the handlers that isolate plugin errors."""


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Raise TerminationSignal on SIGTERM, so that cleanup code runs.

    The default action would orphan a starting worker and leave the terminal's cursor hidden.
    """

    def raise_termination(*_: object) -> None:
        raise TerminationSignal

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Required by signal.signal.
            previous_handler = signal.signal(signal.SIGTERM, raise_termination)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


class ConsoleLogHandler(logging.Handler):
    """Prints log records to standard error: warnings in yellow, lower levels dimmed."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")
