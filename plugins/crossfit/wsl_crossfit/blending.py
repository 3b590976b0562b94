"""Blends K-fold boosted trees with the kernel model, where that raises the held-out likelihood."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsl_crossfit.em import FOLD_COUNT, EmResult, is_improvement
from wsl_crossfit.evidence import Supervision
from wsl_crossfit.kernel import CHUNK_ROW_COUNT
from wsl_crossfit.link import fit_term_weights
from wsl_crossfit.progress import ProgressLogger
from wsl_crossfit.trees import TreeEnsemble, concatenate_ensembles, fit_trees

MAX_TREE_ROW_COUNT = 16_000
MAX_TREE_CELL_COUNT = 200_000
"""Bound on the rows times the classes or columns from which trees are fitted."""
MIN_TREE_WEIGHT = 0.25
"""Minimum weight of the first fold's trees in a blend for the other folds to be fitted."""


@dataclass(frozen=True)
class Blend:
    kernel_weight: float
    tree_weight: float
    trees: TreeEnsemble
    """The mean of the folds' ensembles, multiplied by `tree_weight`."""
    supervision: Supervision
    logits: Tensor
    """(N, K) blend of the leave-one-out kernel logits and the out-of-fold tree logits."""
    row_log_likelihoods: Tensor


def blend_trees(
    features: Tensor,
    result: EmResult,
    folds: Tensor,
    generator: torch.Generator,
    progress: ProgressLogger,
) -> Blend | None:
    """Return the blend of `result` with boosted trees, or None if it is not an improvement."""
    supervision = result.supervision
    rows = supervision.labeled_mask.nonzero()[:, 0]
    max_row_count = MAX_TREE_CELL_COUNT // max(len(result.prior), features.shape[1] // 8)
    order = torch.randperm(len(rows), generator=generator).to(rows.device)
    rows = rows[order[: min(MAX_TREE_ROW_COUNT, max_row_count)]]
    if len(rows) < 10 * FOLD_COUNT:
        return None
    subset_features, subset = features[rows], supervision.select_rows(rows)
    terms = torch.stack([result.held_out_logits, torch.zeros_like(result.logits)])
    ensembles = []
    for fold in range(FOLD_COUNT):
        progress.report_stage(f"boosting trees, fold {fold + 1} of {FOLD_COUNT}")
        trees = fit_trees(subset_features, subset, folds[rows] == fold, result.prior, generator)
        ensembles.append(trees)
        fold_rows = (folds == fold).nonzero()[:, 0]
        for chunk in fold_rows.split(CHUNK_ROW_COUNT):
            terms[1, chunk] = trees.predict(features[chunk])
        if fold == 0:
            weights = _fit_weights(terms[:, fold_rows], supervision.select_rows(fold_rows))
            if weights[1] < MIN_TREE_WEIGHT:
                return None
    for _ in range(4):
        weights = _fit_weights(terms, supervision)
        held_out_logits = torch.tensordot(weights, terms, 1)
        supervision = supervision.update_evidence(held_out_logits)
    row_log_likelihoods = supervision.compute_marginal_log_likelihood(held_out_logits)
    if not is_improvement(row_log_likelihoods - result.row_log_likelihoods, supervision.groups):
        return None
    kernel_weight, tree_weight = weights.tolist()
    return Blend(
        kernel_weight,
        tree_weight,
        concatenate_ensembles(ensembles, tree_weight / FOLD_COUNT),
        supervision,
        kernel_weight * result.logits + tree_weight * terms[1],
        row_log_likelihoods,
    )


def _fit_weights(terms: Tensor, supervision: Supervision) -> Tensor:
    bounds = terms.new_tensor([[0.0, 0.0], [2.0, 2.0]])
    return fit_term_weights(terms, supervision, terms.new_tensor([0.5, 0.5]), bounds, step_count=5)
