"""The TensorBoard tracker plugin, which is active if the `tensorboard` extra is installed."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wsl_core.plugins.hooks import hookimpl

_writers: dict[Path, Any] = {}
"""The open `SummaryWriter` of each run directory."""


@hookimpl
def wsl_run_start(run_directory: Path, epochs_done: int) -> None:
    if os.environ.get("WSL_TENSORBOARD") != "0" and find_spec("tensorboard"):
        from torch.utils.tensorboard.writer import SummaryWriter

        # purge_step hides the epochs that a killed run logged after its last checkpoint.
        log_directory = str(run_directory / "tensorboard")
        _writers[run_directory] = SummaryWriter(log_directory, purge_step=epochs_done + 1)


@hookimpl
def wsl_epoch_end(folder: Path, record: Mapping[str, Any]) -> None:
    if writer := _writers.get(folder):
        for name, value in record.items():
            if isinstance(value, float):
                writer.add_scalar(name, value, record["epoch"])
        writer.flush()


@hookimpl
def wsl_run_end(run_directory: Path) -> None:
    if writer := _writers.pop(run_directory, None):
        writer.close()
