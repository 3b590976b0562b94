"""A neural run's completed epochs, and the best one under its `select` criterion."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from wsl_core.learners.neural.engine import Engine
from wsl_core.storage.schemas import EpochRecord


@dataclass
class History:
    records: list[EpochRecord] = field(default_factory=list)
    best_state: dict[str, Any] | None = None
    """The best epoch's number and weights, or None if the last epoch is kept."""

    @property
    def best_epoch(self) -> int | None:
        return self.best_state["epoch"] if self.best_state else None

    @property
    def best_record(self) -> EpochRecord:
        return self.records[(self.best_epoch or len(self.records)) - 1]

    @property
    def train_seconds(self) -> float:
        return sum(record["seconds"] for record in self.records)

    def add_epoch(self, record: EpochRecord, engine: Engine, metric: str | None) -> None:
        """Append `record`, and copy the weights if its `metric` is the best so far or ties."""
        score = record[metric] if metric else None
        if (
            metric
            and score is not None
            and (not self.best_state or score >= self.best_record[metric])
        ):
            self.best_state = {
                "epoch": engine.epoch,
                "modules": deepcopy(engine.modules.state_dict()),
            }
        self.records.append(record)

    def restore_best_epoch(self, engine: Engine) -> None:
        """Load the best epoch's networks and selections into `engine`."""
        if self.best_state:
            engine.load_modules(self.best_state)
