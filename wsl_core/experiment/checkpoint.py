"""Saves and loads `checkpoint.pt`."""

import io
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wsl_core.device import is_out_of_memory
from wsl_core.errors import InputError
from wsl_core.experiment.history import History
from wsl_core.learners.neural.engine import Engine
from wsl_core.storage.files import read_bytes, write_atomically

MIN_INTERVAL_SECONDS = 2.0
MAX_INTERVAL_SECONDS = 600
INTERVAL_TO_SAVE_TIME_RATIO = 50
"""Limits checkpointing to about 2% of the run's time."""


def serialize_state(state: dict[str, Any]) -> bytes:
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def deserialize_state(content: bytes) -> dict[str, Any]:
    """Load tensors and plain containers onto the CPU, without executing any code."""
    state: dict[str, Any] = torch.load(io.BytesIO(content), "cpu", weights_only=True)
    return state


@dataclass
class Checkpointer:
    """Stores the weights and the metrics in one file, so that they cannot disagree."""

    path: Path
    engine: Engine
    history: History
    next_save_time: float = 0.0

    def save_if_due(self) -> None:
        if (started_at := time.perf_counter()) < self.next_save_time:
            return
        history = {"records": self.history.records, "best": self.history.best_state}
        write_atomically(
            self.path, serialize_state({"engine": self.engine.state_dict(), **history})
        )
        interval = (time.perf_counter() - started_at) * INTERVAL_TO_SAVE_TIME_RATIO
        self.next_save_time = started_at + max(
            MIN_INTERVAL_SECONDS, min(interval, MAX_INTERVAL_SECONDS)
        )

    def load_if_present(self) -> None:
        """Restore the engine and the history from the checkpoint, if there is one."""
        if not self.path.exists():
            return
        content = read_bytes(self.path)
        try:
            # torch writes a CRC for each tensor, but does not verify it.
            if corrupt_member := zipfile.ZipFile(io.BytesIO(content)).testzip():
                raise zipfile.BadZipFile(corrupt_member)
            state = deserialize_state(content)
            self.engine.load_state_dict(state["engine"])
            self.history.records, self.history.best_state = (
                list(state["records"]),
                state.get("best"),
            )
        except Exception as error:  # A corrupt zip file or pickle can raise nearly any exception.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.path} is corrupt, or is from another version of the algorithm. "
                "Delete it to train from the start."
            ) from error
