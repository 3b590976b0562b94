"""The entry points of the crossfit learner."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsl_core import InputError
from wsl_crossfit.blending import blend_trees
from wsl_crossfit.candidate_evidence import CandidateEvidence
from wsl_crossfit.dependence import (
    compute_temperatures,
    measure_dependence,
    needs_restricted_link,
    temper_candidates,
)
from wsl_crossfit.em import WARMUP_STEP_COUNT, EmResult, Smoother, assign_folds, run_em
from wsl_crossfit.evidence import Supervision
from wsl_crossfit.graph import GraphDiffusion
from wsl_crossfit.kernel import ExactRidge, NystromRidge, find_landmarks
from wsl_crossfit.model import CrossfitModel, Link
from wsl_crossfit.posterior import PosteriorModel
from wsl_crossfit.progress import ProgressLogger
from wsl_crossfit.search import Trial, compute_regression_weights, search_kernel
from wsl_crossfit.validation import build_supervision, convert_candidate_mask, convert_features

STEP_COUNT = 22
MIN_RESTART_MISS_PROBABILITY = 0.02
OVERLAP_ANCHOR_FACTOR = 0.5
"""The midpoint between no noise and the anchor estimate."""
MAX_METRIC_OPTIMISM = 0.25
MAX_SEARCH_ROW_COUNT = 1600
MAX_EXACT_ROW_COUNT = 5000
MIN_LANDMARK_COUNT, MAX_LANDMARK_COUNT = 512, 2048
ROWS_PER_LANDMARK = 32
LANDMARK_COST = 6e10
"""Target of rows × landmarks², to which the time of the Nyström factorization is proportional."""
MAX_FOLD_CHAIN_COST = 5e8
"""Bound on rows × centers × classes, above which only leave-one-out predictions are used."""


@dataclass(frozen=True)
class CrossfitResult:
    model: CrossfitModel
    posterior: NDArray[np.float32]
    """(N, K) out-of-sample P(y | x, e) of each training row, over all classes."""
    posterior_model: PosteriorModel
    log_likelihood: float
    """Weighted mean of the out-of-sample log P(e | x) over the labeled rows."""
    notes: tuple[str, ...]


def fit_crossfit(
    features: NDArray[np.float32],
    candidate_mask: NDArray[np.bool_],
    *,
    verified_labels: NDArray[np.int64] | None = None,
    sample_weight: NDArray[np.floating] | None = None,
    groups: NDArray[np.int64] | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> CrossfitResult:
    """Fit a classifier to candidate sets, which may miss the true class.

    Args:
        features: (N, d) finite, unscaled features.
        candidate_mask: (N, K) candidate sets. A row with every class is unlabeled.
        verified_labels: (N,) class indices that are certainly correct, or -1.
        sample_weight: (N,) nonnegative row weights. Only their ratios matter.
        groups: (N,) integers. Rows with the same value are held out together.
        seed: Seed of the folds and of all sampling.
        device: Device for the computation and for the returned model.

    Raises:
        InputError: If an array is invalid, there are fewer than 2 rows, or no row is labeled.
    """
    inputs = convert_features(features).to(device)
    if len(inputs) < 2:
        raise InputError(f"features has {len(inputs)} row(s), expected at least 2 samples.")
    mask = convert_candidate_mask(candidate_mask, len(inputs)).to(device)
    evidence = CandidateEvidence.from_mask(mask)
    return fit_supervision(
        inputs, build_supervision(evidence, verified_labels, sample_weight, groups), seed
    )


def fit_supervision(features: Tensor, supervision: Supervision, seed: int) -> CrossfitResult:
    """Fit a classifier to (N, d) features and any evidence model on the same device."""
    generator, progress = torch.Generator().manual_seed(seed), ProgressLogger()
    folds = assign_folds(supervision, generator)
    rows = _sample_search_rows(supervision, generator)
    trial = search_kernel(
        features[rows], supervision.select_rows(rows), folds[rows], generator, progress
    )
    notes = [f"Selected a {trial.settings.describe_kernel()} by held-out likelihood."]

    ridge = _build_ridge(features, supervision, trial, generator, progress)
    graph = None
    if isinstance(ridge, ExactRidge):
        graph = GraphDiffusion(ridge.centers, supervision.row_weights, supervision.groups)
    else:
        notes.append(f"Approximated the kernel with {len(ridge.centers):,} landmarks.")
    chain_cost = len(features) * len(ridge.centers) * len(trial.result.prior)
    smoothers: list[Smoother] = [ridge] if graph is None else [ridge, graph]
    chain_folds = folds if chain_cost <= MAX_FOLD_CHAIN_COST else None
    result, dependence = _run_final_em(smoothers, supervision, chain_folds, trial, progress)
    # Where the evidence is dependent, trees raise the likelihood by predicting false candidates.
    # Where wrong labels explain the kernel's disagreements, trees could only fit those labels.
    fitted = result.supervision
    is_noise_limited = (
        fitted.uses_anchors and fitted.estimate_noise(result.held_out_logits).explains_disagreements
    )
    blend = (
        None
        if dependence or is_noise_limited
        else blend_trees(features, result, folds, generator, progress)
    )
    final, kernel_weight = (result, 1.0) if blend is None else (blend, blend.kernel_weight)
    if blend is not None:
        notes.append(
            f"Blended boosted trees (weight {blend.tree_weight:.2f}) with the kernel model "
            f"(weight {kernel_weight:.2f}), which raised the held-out likelihood."
        )
    supervision = final.supervision
    notes.append(_describe_evidence(supervision, final.logits))
    logits = final.logits
    if trial.settings.has_learned_metric and blend is None:
        # Each column weight was also fitted to the held-out rows, which inflates the link weights.
        optimism = min(features.shape[1] / int(supervision.labeled_mask.sum()), MAX_METRIC_OPTIMISM)
        logits, kernel_weight = logits / (1 + optimism), kernel_weight / (1 + optimism)
    posterior = supervision.compute_posterior(logits)
    prediction_temperature = temperature = 1.0
    if dependence:
        prediction_temperature, temperature = compute_temperatures(supervision, dependence)
        kernel_weight /= prediction_temperature
        posterior = temper_candidates(posterior, supervision.evidence.candidate_mask, temperature)
        notes.append(
            f"Similar rows share their false candidates (correlation {dependence:.2f}), so "
            "confidence is reduced."
        )
    model = CrossfitModel(
        trial.config.scaler,
        Link(result.prior, result.scales, result.term_weights * kernel_weight),
        ridge.fit_regressor(result.targets),
        None if graph is None else graph.fit_regressor(result.targets),
        None if blend is None else blend.trees,
    )
    labeled_weight = supervision.row_weights[supervision.labeled_mask].sum()
    log_likelihood = float(final.row_log_likelihoods.sum() / labeled_weight)
    posterior_model = PosteriorModel(supervision.evidence, prediction_temperature, temperature)
    return CrossfitResult(
        model, posterior.cpu().numpy(), posterior_model, log_likelihood, tuple(notes)
    )


def _describe_evidence(supervision: Supervision, logits: Tensor) -> str:
    """Summarize the fitted evidence model, as far as (N, K) held-out `logits` identify it."""
    if supervision.has_single_labels and not supervision.is_predicted_by(logits):
        return (
            "The features do not predict the labels, so the labels cannot be checked and the "
            "fraction of wrong labels is unknown. Label confidence assumes that they are correct."
        )
    if supervision.anchor_factor == 1:
        return supervision.evidence.describe_parameters()
    miss = supervision.evidence.miss_probability
    return (
        f"An estimated 0 to {miss / supervision.anchor_factor:.1%} of the labels are wrong: the "
        "classes overlap too much to distinguish wrong labels from prediction errors. Label "
        f"confidence assumes {miss:.1%}."
    )


def _run_final_em(
    smoothers: list[Smoother],
    supervision: Supervision,
    folds: Tensor | None,
    trial: Trial,
    progress: ProgressLogger,
) -> tuple[EmResult, float]:
    """Run EM on all the rows, and return its result with `measure_dependence`'s correlation."""
    run_from = partial(
        run_em,
        smoothers,
        folds=folds,
        step_count=STEP_COUNT,
        restrict_link=needs_restricted_link(trial.result),
        progress=progress,
    )
    start, long_warmup = supervision.get_restart(trial.settings.restart_index), STEP_COUNT - 4
    # On separated classes, early updates replace a low miss probability by a high temperature.
    needs_long_warmup = (
        trial.settings.restart_index > 0
        and trial.has_separated_classes
        and trial.result.supervision.evidence.miss_probability < start.evidence.miss_probability / 2
    )
    result = run_from(
        start, warmup_step_count=long_warmup if needs_long_warmup else WARMUP_STEP_COUNT
    )
    if start.uses_anchors and not start.estimate_noise(result.held_out_logits).is_reliable:
        # The estimate is only an upper bound, which would flag many correct labels as suspects.
        supervision = replace(supervision, anchor_factor=OVERLAP_ANCHOR_FACTOR)
        result = run_from(supervision)
    dependence = measure_dependence(result)
    if dependence and result.supervision.evidence.miss_probability > MIN_RESTART_MISS_PROBABILITY:
        # A set that misses its class makes a false candidate of similar rows look certain, and the
        # likelihood rewards that. A high initial miss probability, updated late, limits the effect.
        result = run_from(supervision.get_restart(-1), warmup_step_count=long_warmup)
    return result, dependence


def _sample_search_rows(supervision: Supervision, generator: torch.Generator) -> Tensor:
    """Return sorted indices of a random subset of the rows, in which labeled rows have priority."""
    is_labeled = supervision.labeled_mask
    order = torch.randperm(len(is_labeled), generator=generator).to(is_labeled.device)
    return order[(~is_labeled[order]).argsort(stable=True)][:MAX_SEARCH_ROW_COUNT].sort().values


def _build_ridge(
    features: Tensor,
    supervision: Supervision,
    trial: Trial,
    generator: torch.Generator,
    progress: ProgressLogger,
) -> ExactRidge | NystromRidge:
    """Build the regression with the kernel of `trial` on all the rows."""
    row_count = len(features)
    if row_count <= MAX_SEARCH_ROW_COUNT:
        return trial.smoother
    row_weights = compute_regression_weights(supervision)
    if row_count <= MAX_EXACT_ROW_COUNT:
        return ExactRidge(features, trial.config, row_weights, supervision.groups)
    landmark_count = int((LANDMARK_COST / row_count) ** 0.5)
    landmark_count = min(max(landmark_count, MIN_LANDMARK_COUNT), MAX_LANDMARK_COUNT)
    rows = torch.randperm(row_count, generator=generator)[: ROWS_PER_LANDMARK * landmark_count]
    inputs = trial.config.scaler.transform(features[rows.to(features.device)])
    landmarks = find_landmarks(inputs, landmark_count)
    return NystromRidge(
        features, trial.config, row_weights, supervision.groups, landmarks, progress
    )
