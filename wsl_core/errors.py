"""Exceptions that the command line prints as a message rather than a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 50


class WslError(Exception):
    """The base class of wsl's errors. The message names the cause and the fix."""

    exit_code = 1


class InputError(WslError, ValueError):
    """Invalid options or data, detected before training."""

    exit_code = 2


class TrainingError(WslError, RuntimeError):
    """Training started and could not finish."""


class DivergenceError(TrainingError):
    """The loss or a parameter became non-finite or implausibly large."""

    MESSAGE_PREFIX = "Training diverged"
    """Stored in `result.json`, where it is the only indicator of divergence."""

    def __init__(self, epoch: int, symptom: str, lr: float) -> None:
        """`epoch` counts from 1, and `symptom` describes the offending value."""
        super().__init__(epoch, symptom, lr)

    def __str__(self) -> str:
        epoch, symptom, lr = self.args
        return (
            f"{self.MESSAGE_PREFIX} in epoch {epoch}: {symptom}. The likely cause is too high a "
            f"learning rate: try --lr below {lr:g}."
        )


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Build the error for a `name` outside `valid_names`, suggesting the closest matches."""
    choices = sorted(valid_names)
    matches = (
        [choice for choice in choices if choice.endswith(f".{name}")]
        or get_close_matches(name.lower(), choices)
        or get_close_matches(name, choices)
    )
    message = f"Unknown {category} {name!r}."
    if matches:
        message += f" Did you mean {' or '.join(matches)}?"
    elif 0 < len(choices) <= MAX_LISTED_CHOICES:
        message += f" Choose from: {', '.join(choices)}."
    return InputError(message)
