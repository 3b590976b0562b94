"""The messages exchanged with workers and Slurm jobs. Does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from wsl_core.config.overrides import ConfigOverrides


@dataclass(frozen=True)
class RunTask:
    """A run to train or resume."""

    overrides: ConfigOverrides
    directory: Path
    code: dict[str, str]
    """The code hash of each component when the run was planned."""


@dataclass(frozen=True)
class RunEvent:
    """A progress update of a run, or its end."""

    directory: Path
    completed_fraction: float = 1.0
    has_ended: bool = False
    error: str | None = None
