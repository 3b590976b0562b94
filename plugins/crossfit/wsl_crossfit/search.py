"""Selects the kernel by held-out likelihood."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wsl_crossfit.dependence import measure_dependence
from wsl_crossfit.em import EmResult, is_improvement, run_em
from wsl_crossfit.evidence import Supervision
from wsl_crossfit.kernel import (
    ExactRidge,
    KernelConfig,
    compute_column_relevance,
    normalize_bandwidth,
)
from wsl_crossfit.progress import ProgressLogger
from wsl_crossfit.scaling import Scaler, fit_scalers

SEARCH_STEP_COUNT = 10
MIN_SEPARATED_CONFIDENCE = 0.9
MAX_METRIC_STEP_COUNT = 4
METRIC_COST_PER_COLUMN = 0.3
"""In nats of log-likelihood."""
MAX_RESIZE_COUNT = 3
RESIZE_FACTORS = ((2.0, 1.0), (0.5, 3.0))
"""Multipliers of the median distance and the penalty: a narrower kernel, then a smoother fit."""


@dataclass(frozen=True)
class Settings:
    scaling_name: str
    scaler: Scaler
    median_distance: float = 1.4
    """The median squared distance between rows, to which the scaler is normalized."""
    penalty: float = 0.15
    has_learned_metric: bool = False
    restart_index: int = 0

    def describe_kernel(self) -> str:
        metric = " with learned column weights" if self.has_learned_metric else ""
        return (
            f"Gaussian kernel on {self.scaling_name} features{metric} (bandwidth "
            f"{self.median_distance**-0.5:.2g} × the median distance, penalty {self.penalty:.2g})"
        )


@dataclass(frozen=True)
class Trial:
    settings: Settings
    config: KernelConfig
    smoother: ExactRidge
    result: EmResult

    @property
    def has_separated_classes(self) -> bool:
        """Whether label noise and a high temperature are likely to have the same likelihood."""
        confidence = self.result.held_out_logits.softmax(1).amax(1).mean()
        return bool(confidence > MIN_SEPARATED_CONFIDENCE)

    def is_better_than(self, other: "Trial", margin: float = 0.0) -> bool:
        row_gains = self.result.row_log_likelihoods - other.result.row_log_likelihoods
        return is_improvement(row_gains, self.result.supervision.groups, margin)


def compute_regression_weights(supervision: Supervision) -> Tensor:
    """Return (N,) row weights under which unlabeled rows together count at most as labeled ones.

    An unlabeled row's target is the model's own prediction, which would otherwise dominate.
    """
    is_labeled = supervision.labeled_mask
    unlabeled_weight = (is_labeled.sum() / (~is_labeled).sum()).clamp_max(0.5)
    return supervision.row_weights * torch.where(is_labeled, 1.0, unlabeled_weight)


def search_kernel(
    features: Tensor,
    supervision: Supervision,
    folds: Tensor,
    generator: torch.Generator,
    progress: ProgressLogger,
) -> Trial:
    """Search greedily: the scaling, the initial evidence, the column weights, the bandwidth."""
    row_weights = compute_regression_weights(supervision)

    def run_trial(settings: Settings, smoother: ExactRidge | None = None) -> Trial:
        progress.report_stage("selecting the kernel")
        scaler = normalize_bandwidth(settings.scaler, features, settings.median_distance)
        config = KernelConfig(scaler, settings.penalty)
        smoother = smoother or ExactRidge(features, config, row_weights, supervision.groups)
        start = supervision.get_restart(settings.restart_index)
        result = run_em([smoother], start, folds, SEARCH_STEP_COUNT)
        return Trial(settings, config, smoother, result)

    best = max(
        (run_trial(Settings(name, scaler)) for name, scaler in fit_scalers(features).items()),
        key=lambda trial: trial.result.log_likelihood,
    )
    # The anchor estimate replaces the initial miss probability in the first EM step.
    restart_count = 1 if supervision.uses_anchors else len(supervision.evidence.create_restarts())
    for index in range(1, restart_count):
        trial = run_trial(replace(best.settings, restart_index=index), best.smoother)
        wins_tie = trial.has_separated_classes and not best.is_better_than(trial)
        if wins_tie or trial.is_better_than(best):
            best = trial

    for _ in range(MAX_METRIC_STEP_COUNT):
        regressor = best.smoother.fit_regressor(best.result.targets)
        relevance = compute_column_relevance(regressor, generator)
        multipliers = (relevance / relevance.max()).nan_to_num(1).sqrt()
        scaler = best.config.scaler.multiply_columns(multipliers)
        trial = run_trial(replace(best.settings, scaler=scaler, has_learned_metric=True))
        # The weights were fitted to the held-out rows too, so each is charged as a parameter.
        if not trial.is_better_than(best, margin=METRIC_COST_PER_COLUMN * features.shape[1]):
            break
        best = trial

    if measure_dependence(best.result):  # The likelihood would select a fit to false candidates.
        return best
    for distance_factor, penalty_factor in RESIZE_FACTORS:
        previous = best
        for _ in range(MAX_RESIZE_COUNT):
            settings = replace(
                best.settings,
                median_distance=best.settings.median_distance * distance_factor,
                penalty=best.settings.penalty * penalty_factor,
            )
            if not (trial := run_trial(settings)).is_better_than(best):
                break
            best = trial
        if best is not previous:
            break
    return best
