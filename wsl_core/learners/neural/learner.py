"""The neural learner, which trains any `Algorithm` epoch by epoch."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import torch
from numpy.typing import NDArray

from wsl_core.config.metrics import EPOCH_METRICS
from wsl_core.config.run_config import NeuralConfig
from wsl_core.data.input_store import InputStore
from wsl_core.data.supervision import Supervision
from wsl_core.learners.base import Learner
from wsl_core.learners.neural.engine import Engine
from wsl_core.learners.neural.predictor import NeuralPredictor
from wsl_core.learners.neural.progress import ProgressEstimator
from wsl_core.monitor import Monitor
from wsl_core.storage.schemas import EpochRecord

log = logging.getLogger("wsl")


class NeuralLearner(Learner):
    """Continues from the state of `engine`, so that loading a checkpoint into it resumes a run."""

    options: NeuralConfig
    engine: Engine

    def __init__(self, options: NeuralConfig, seed: int, device: str) -> None:
        super().__init__(options, seed, device)
        self.monitor = Monitor()
        self.epoch_callbacks: list[Callable[[EpochRecord], None]] = []
        """Called in order after each epoch. A callback may add metrics to the record."""
        self._ignored_metric_names: set[str] = set()

    @property
    def predictor(self) -> NeuralPredictor:
        """A predictor that shares the engine's current weights."""
        return NeuralPredictor(
            self.engine.prediction_networks, self.options.training.averages_flips
        )

    @property
    def step_count(self) -> int:
        """The number of optimizer steps that each peer takes in the complete run."""
        return self.options.training.epochs * self.engine.steps_per_epoch

    @override
    def prepare(self, inputs: NDArray[Any] | InputStore, supervision: Supervision) -> None:
        if not isinstance(inputs, InputStore):
            inputs = InputStore(inputs, torch.device(self.device))
        self.engine = Engine(self.options, inputs, torch.from_numpy(supervision.candidate_mask))

    @override
    def fit(self, inputs: NDArray[Any] | InputStore, supervision: Supervision) -> NeuralPredictor:
        progress = ProgressEstimator(self.engine, self.monitor)
        while self.engine.epoch < self.options.training.epochs:
            record = self._train_epoch(progress.start_epoch())
            for callback in self.epoch_callbacks:
                callback(record)
        return self.predictor

    def iterate_notes(self, records: Sequence[EpochRecord]) -> Iterator[str]:
        """Yield a warning for each component that had no effect in the epochs of `records`."""
        selector, regularizer = self.options.selector, self.options.regularizer
        phases = [record["phase"] for record in records]
        if set(phases) == {"warmup"} and (selector or regularizer):
            stage = "Selection" if selector else "Regularization"
            yield f"{stage} never began: the run ended during the warm-up. Raise --epochs."
        elif fallback_count := phases.count("starved"):
            yield (
                f"In {fallback_count} of {len(phases)} epochs fewer labels were selected than fill "
                "a batch, so the warm-up loss was used instead."
            )
        elif selector and not any(record["selection_ratio"] for record in records):
            yield "No label was ever selected, so every row kept its full candidate set."
        yield from self.engine.notes

    def _train_epoch(self, report_progress: Callable[[float], None]) -> EpochRecord:
        """Train one epoch, and return its record with the evaluation metrics still None."""
        engine = self.engine
        # The phase names are stored in metrics.jsonl.
        phase = (
            "starved" if engine.has_too_few_selected else "main" if engine.selections else "warmup"
        )
        started_at = time.perf_counter()
        loss = engine.train_epoch(report_progress)
        seconds = time.perf_counter() - started_at
        record: EpochRecord = {
            "epoch": engine.epoch,
            "seconds": seconds,
            "loss": loss,
            "phase": phase,
        }
        record |= dict.fromkeys(EPOCH_METRICS)
        for name, value in engine.metrics.items():
            if name not in record:
                record[name] = value if math.isfinite(value) else None  # JSON has no NaN.
            elif name not in self._ignored_metric_names:
                self._ignored_metric_names.add(name)
                log.warning("The logged metric %r is ignored: its name is reserved.", name)
        return record
