"""The `wsl` command. Command modules parse arguments and print; the Python API does the work."""

import gc
import logging
import sys
import traceback
from types import TracebackType
from typing import Any, override

import click

from wsl_core.cli.bench import bench_command
from wsl_core.cli.console import ConsoleLogHandler, TerminationSignal, print_error
from wsl_core.cli.labels import labels_command, predict_command
from wsl_core.cli.list_command import list_command
from wsl_core.cli.plugin import plugin_command
from wsl_core.cli.report import report_command
from wsl_core.cli.run import run_command
from wsl_core.cli.standard_output import install_checked_stdout
from wsl_core.errors import InputError, WslError
from wsl_core.plugins.file_loader import MODULE_PREFIX


class CommandGroup(click.Group):
    """A group that converts errors and interrupts to messages and exit codes."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names in registration order instead of alphabetical order."""
        return list(self.commands)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("wsl"), ConsoleLogHandler()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except WslError as error:
            print_error(str(error))
            ctx.exit(error.exit_code)
        except OSError as error:
            if isinstance(error, BrokenPipeError):  # Raised by `| head`; click exits silently.
                raise
            print_error(str(error))
            ctx.exit(InputError.exit_code)
        except MemoryError as error:
            print_error(
                f"Out of memory: {str(error) or 'an allocation failed'}. A dataset takes memory "
                "for rows × classes and for rows × features: reduce those, or use a larger machine."
            )
            ctx.exit(WslError.exit_code)
        except KeyboardInterrupt as interrupt:
            print_error("Interrupted. Repeating the command resumes from the last checkpoint.")
            ctx.exit(143 if isinstance(interrupt, TerminationSignal) else 130)
        except Exception as error:
            if not (frames := _skip_library_frames(error.__traceback__)):
                raise
            click.echo("".join(traceback.format_exception(None, error, frames)), err=True, nl=False)
            ctx.exit(1)
        finally:
            logger.removeHandler(handler)


def _skip_library_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return the traceback from the first frame in a `file.py:Class` module, or None."""
    while frames and not frames.tb_frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX):
        frames = frames.tb_next
    return frames


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="wsl-toolkit")
def main() -> None:
    """Partial-label learning: train on examples that each have a set of candidate labels.

    \b
    Example: wsl run --data digits --q 0.5
    """


def program(name: str | None = None) -> None:
    """Run `main` as a process, with fewer garbage collections over torch's many objects."""
    gc.set_threshold(100_000)
    install_checked_stdout()
    try:
        main(prog_name=name)
    except InputError as error:  # --help and --version write before `CommandGroup.invoke`.
        print_error(str(error))
        sys.exit(error.exit_code)
    finally:
        # Freezing skips the collections at interpreter shutdown. Triton needs them: its nanobind
        # extension reports every object that is still alive at exit as a leak.
        if "triton" not in sys.modules:
            gc.freeze()


main.add_command(run_command)
main.add_command(labels_command)
main.add_command(predict_command)
main.add_command(bench_command)
main.add_command(report_command)
main.add_command(list_command)
main.add_command(plugin_command)
