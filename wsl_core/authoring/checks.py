"""Runs the conformance checks on an algorithm, a selector or a regularizer."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wsl_core.authoring.check_context import CheckContext, CheckFailure
from wsl_core.authoring.compile_check import check_compilation
from wsl_core.authoring.device_check import check_device_placement
from wsl_core.authoring.device_tracking import DeviceMismatchError
from wsl_core.authoring.finite_check import check_finite_values
from wsl_core.authoring.reproducibility_checks import check_determinism, check_resume
from wsl_core.authoring.source_location import format_plugin_location
from wsl_core.authoring.training_checks import check_learning, check_training_steps
from wsl_core.config.overrides import flatten_overrides
from wsl_core.errors import WslError, make_unknown_name_error

Check = Callable[[CheckContext], str]
"""Returns the message of a passed check, or raises CheckFailure."""

CHECKS: dict[str, Check] = {
    "learns": check_learning,
    "finite": check_finite_values,
    "deterministic": check_determinism,
    "resumes": check_resume,
    "compiles": check_compilation,
    "device": check_device_placement,
}


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes:
        check: The check's name, such as "learns".
        passed: Whether the component passed.
        message: What was observed and, after a failure, how to fix it.
    """

    check: str
    passed: bool
    message: str


def diagnose(algo: str, checks: Sequence[str] | None = None, **settings: Any) -> Iterator[Finding]:
    """Run the checks of `wsl plugin check`, and yield each result as it becomes available.

    Args:
        algo: An algorithm, selector or regularizer: a registered name, or `file.py:Class`. A
            selector or regularizer is trained with the algorithm `cc`.
        checks: Names among "learns", "finite", "deterministic", "resumes", "compiles" and
            "device". The default is all of them.
        **settings: Settings as in `run`, which override the checks' defaults.

    Yields:
        One finding per check. If the component cannot train at all, a single failed finding
        named "steps".

    Raises:
        InputError: If a name or a setting is invalid.
    """
    for name in checks or ():
        if name not in CHECKS:
            raise make_unknown_name_error("check", name, CHECKS)
    context = CheckContext(algo, flatten_overrides(settings))
    context.create_small_plan()  # An invalid setting raises InputError instead of failing a check.
    finding = _run_check("steps", check_training_steps, context)
    if not finding.passed:
        yield finding  # Every other check would report the same error.
        return
    for name in checks or CHECKS:
        yield _run_check(name, CHECKS[name], context)


def check_algorithm(algo: str, checks: Sequence[str] | None = None, **settings: Any) -> None:
    """Assert that a component passes the checks of `wsl plugin check`, for use in a test.

    Args:
        algo: An algorithm, selector or regularizer: a registered name, or `file.py:Class`.
        checks: The names of the checks to run, as in `diagnose`. The default is all of them.
        **settings: Settings as in `run`, which override the checks' defaults.

    Raises:
        AssertionError: If a check fails. The message has one line per failure, with its fix.
        InputError: If a name or a setting is invalid.
    """
    failures = [finding for finding in diagnose(algo, checks, **settings) if not finding.passed]
    if failures:
        raise AssertionError("\n".join(f"{each.check}: {each.message}" for each in failures))


def _run_check(name: str, check: Check, context: CheckContext) -> Finding:
    """Run `check`, and convert its return value or exception to a finding."""
    try:
        return Finding(name, True, check(context))
    except (CheckFailure, WslError) as error:
        message = str(error)
    except Exception as error:
        location = format_plugin_location(reversed([*traceback.walk_tb(error.__traceback__)]))
        prefix = "" if isinstance(error, DeviceMismatchError) else f"{type(error).__name__}: "
        message = f"{prefix}{error}{location}"
    if context.is_hosted and context.class_name not in message:
        message = f"With {context.class_name}: {message}"
    return Finding(name, False, message)
