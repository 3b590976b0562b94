"""Compares CroSel with its authors' reference vectors, and each ablation with its definition."""

import pytest
import torch

from utils import (
    as_float64,
    as_mask,
    assert_matches,
    load_reference_cases,
    make_batch,
    make_blobs,
    make_plan,
    make_task,
)
from wsl_core import Selection, cross_entropy, restrict
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural.peer import Peer
from wsl_crosel.algorithm import CroSel
from wsl_crosel.comix import CoMix
from wsl_crosel.cross import CrossSelection
from wsl_crosel.options import CoMixOptions, CrossOptions

REFERENCE_CASES = load_reference_cases("crosel")
STEP_CASE = REFERENCE_CASES["training_step"]


def make_selector(banks, candidates, **options):
    """Return a selector that has observed `banks`, which is (epochs, peers, N, K)."""
    selector = CrossSelection(make_task(candidates), CrossOptions(peers=banks.shape[1], **options))
    for predictions in banks:
        selector.observe(predictions)
    return selector


@pytest.mark.parametrize("name", ["select_history_3", "select_history_2"])
def test_selection_matches_reference_and_is_assigned_to_the_peer(name):
    case = REFERENCE_CASES[name]
    bank, candidates = as_float64(case["inputs"]["bank"]), as_mask(case["inputs"]["candidates"])
    uniform = torch.full_like(bank, 0.2)
    banks = torch.stack([bank, uniform], 1)
    evicted = banks.roll(1, -1)
    selector = make_selector(torch.cat([evicted, banks]), candidates, **case["hyperparameters"])
    first, second = selector.select()

    expected = case["expected"]
    assert second.rows.nonzero()[:, 0].tolist() == expected["selected"]
    assert second.candidates[second.selected].nonzero()[:, 1].tolist() == expected["labels"]
    assert not first.selected.any()
    assert first.ratio == second.ratio == pytest.approx(expected["ratio"] / 2)


def test_nothing_is_selected_before_the_bank_is_full():
    confident = torch.eye(2).expand(2, 2, 2, 2)
    assert make_selector(confident, torch.eye(2, dtype=torch.bool), history=3).select() is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0]),
        ({"candidate": False}, [0, 1]),
        ({"stable": False}, [0, 2]),
        ({"confident": False}, [0, 3]),
        ({"threshold": 0.5}, [0, 3]),
        ({"confidence": "candidates"}, [0, 3]),
        ({"candidate": False, "stable": False, "confident": False}, [0, 1, 2, 3]),
    ],
)
def test_each_criterion_rejects_one_row(options, expected):
    old = [[1, 0, 0], [0, 0, 1], [0, 1, 0], [0.6, 0.01, 0.39]]
    new = [[1, 0, 0], [0, 0, 1], [1, 0, 0], [0.6, 0.01, 0.39]]
    banks = as_float64([[old], [new]])
    (selection,) = make_selector(banks, as_mask([[1, 1, 0]] * 4), history=2, **options).select()
    assert selection.selected.nonzero()[:, 0].tolist() == expected


def test_keep_unselected_retains_rows_with_their_candidate_sets():
    banks = as_float64([[[[1, 0, 0], [0.5, 0.5, 0]]]])
    selector = make_selector(banks, as_mask([[1, 1, 0]] * 2), history=1, keep_unselected=True)
    (selection,) = selector.select()
    assert selection.rows.all()
    assert selection.candidates.int().tolist() == [[1, 0, 0], [1, 1, 0]]


def make_reference_peer(**options):
    """Return the reference step's peer, network and regularizer batch."""
    inputs = STEP_CASE["inputs"]
    net = torch.nn.Linear(4, 5, bias=False, dtype=torch.float64)
    net.weight.data = as_float64(inputs["weight"])
    candidates = as_mask(inputs["candidates"])
    task = make_task(candidates, lambda: net)
    comix = CoMix(task, CoMixOptions(**{"weight": 4, "temperature": 1} | options)).double()
    sample = as_float64(inputs["beta_draw"]), torch.tensor(inputs["permutation"])
    comix.mixup.draw = lambda row_count: sample
    comix.begin_epoch(0, Selection(None, candidates, None, ratio=0.7))
    regularizer_batch = make_batch(
        candidates, as_float64(inputs["weak"]), as_float64(inputs["strong"])
    )
    return Peer(CroSel(task, None), comix), net, regularizer_batch


def test_training_step_matches_reference():
    peer, net, regularizer_batch = make_reference_peer()
    labels = torch.eye(5, dtype=torch.bool)[STEP_CASE["inputs"]["selected_labels"]]
    loss, _ = peer.compute_gradients(
        make_batch(labels, as_float64(STEP_CASE["inputs"]["selected_inputs"])), regularizer_batch
    )
    assert_matches(loss, STEP_CASE["expected"]["loss"])
    assert_matches(net.weight.grad, STEP_CASE["expected"]["grad_weight"])


def test_without_mixup_the_target_is_the_other_views_sharpened_prediction():
    peer, net, regularizer_batch = make_reference_peer(mixup=False, dynamic=False, temperature=0.5)
    weak, strong = map(net, regularizer_batch.views)
    losses = [
        cross_entropy(student, restrict(2 * teacher, regularizer_batch.candidates))
        for student, teacher in ((weak, strong), (strong, weak))
    ]
    assert_matches(peer.regularizer.loss(net, regularizer_batch), 4 * (sum(losses) / 2).item())


@pytest.mark.parametrize(("scope", "expected"), [("all", [1, 1]), ("unselected", [0, 1])])
def test_comix_scope_determines_row_mask(scope, expected):
    comix = CoMix(make_task(as_mask([[1, 1]] * 2)), CoMixOptions(scope=scope))
    assert comix.rows(Selection(None, None, as_mask([1, 0]), 0.5)).int().tolist() == expected


def test_mixup_samples_from_the_beta_distribution():
    torch.manual_seed(0)
    comix = CoMix(make_task(as_mask([[1, 1]])), CoMixOptions())
    comix.begin_epoch(0, Selection.nothing(as_mask([[1, 1]])))
    samples = torch.stack([comix.mixup.draw(4)[0] for _ in range(3000)])
    assert samples.var().item() == pytest.approx(1 / (4 * (2 * 0.75 + 1)), rel=0.05)


def test_peers_are_initialized_differently_and_their_logits_averaged():
    plan = make_plan(data=make_blobs(), algo="crosel")
    pipeline = Pipeline(plan)
    engine = pipeline.engine
    inputs = torch.tensor(plan.problem.dataset.test.inputs).float()
    first, second = (net.eval()(inputs) for net in engine.prediction_networks)
    assert not torch.allclose(first, second)
    logits = torch.tensor(pipeline.learner.predictor.predict_logits(inputs.numpy()))
    torch.testing.assert_close(logits, (first + second) / 2)
