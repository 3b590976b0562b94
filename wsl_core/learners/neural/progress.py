"""Estimates a run's throughput and remaining time."""

import time
from collections.abc import Callable

import torch

from wsl_core.learners.neural.batches import get_regularizer_batch_size
from wsl_core.learners.neural.engine import Engine
from wsl_core.monitor import Monitor

REPORT_INTERVAL_SECONDS = 0.25


def estimate_epoch_cost(engine: Engine, epoch: int) -> float:
    """Return the cost of `epoch` in forward passes per row. A backward pass counts as two."""
    algorithm, regularizer = engine.peers[0].algorithm, engine.peers[0].regularizer
    cost = 3.0 * len(algorithm.views)
    if engine.selector is not None and not engine.selector.reuses_logits:
        cost += 1
    if regularizer is not None and epoch >= engine.training.warmup:
        batch_size = get_regularizer_batch_size(regularizer, engine.batch_size)
        cost += regularizer.passes * len(regularizer.views) * batch_size / engine.batch_size
    return cost


class ProgressEstimator:
    """Reports progress, weighting epochs by cost: one can cost three times a warm-up epoch."""

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self.engine, self.monitor = engine, monitor
        self.remaining_cost = sum(
            estimate_epoch_cost(engine, epoch)
            for epoch in range(engine.epoch, engine.training.epochs)
        )
        self.measured_at = time.perf_counter()
        self.first_measurement: tuple[float, float, float] | None = None
        """Time, epochs done and remaining cost at the first measurement.

        Estimates start there, to exclude compilation and cuDNN's kernel search in the first step.
        """

    def start_epoch(self) -> Callable[[float], None]:
        """Return the `progress` callback for the epoch that begins now."""
        epoch, remaining_cost = self.engine.epoch, self.remaining_cost
        epoch_cost = estimate_epoch_cost(self.engine, epoch)
        self.remaining_cost -= epoch_cost

        def report_progress(fraction: float) -> None:
            if time.perf_counter() - self.measured_at >= REPORT_INTERVAL_SECONDS:
                self._report_estimate(epoch + fraction, remaining_cost - fraction * epoch_cost)

        return report_progress

    def _report_estimate(self, epochs_done: float, remaining_cost: float) -> None:
        """Send the throughput and the remaining time to the monitor, from the second call on."""
        if self.engine.device.type == "cuda":  # The steps may still be queued.
            torch.cuda.synchronize(self.engine.device)
        self.measured_at = time.perf_counter()
        if self.first_measurement is None:
            self.first_measurement = (self.measured_at, epochs_done, remaining_cost)
            return
        start_time, start_epochs, start_cost = self.first_measurement
        elapsed = self.measured_at - start_time
        rows_per_second = (epochs_done - start_epochs) * len(self.engine.inputs) / elapsed
        seconds_left = elapsed * remaining_cost / (start_cost - remaining_cost)
        self.monitor.advance(epochs_done, rows_per_second, seconds_left)
