"""Learning-rate schedules."""

import math

from wsl_core.config.schema import TrainingConfig


def compute_lr_multiplier(training: TrainingConfig, epoch: int, epoch_fraction: float) -> float:
    """Return the multiplier of `lr`. Only `linear` depends on `epoch_fraction`, from 0 to 1."""
    run_fraction = epoch / training.epochs
    match training.schedule:
        case "step":
            return 0.1 ** ((run_fraction >= 0.5) + (run_fraction >= 0.75))
        case "linear":
            return 1 - (epoch + epoch_fraction) / training.epochs
        case "cosine":
            return 0.001 + 0.999 * (1 + math.cos(math.pi * run_fraction)) / 2
        case "exponential":
            return math.pow(0.5, 5 * run_fraction)
        case "constant":
            return 1.0
