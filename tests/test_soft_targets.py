"""CroSel's soft targets: class proportions, balancing, the probe and cross selection."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from utils import (
    StopAfter,
    as_float64,
    as_mask,
    has_same_weights,
    make_batch,
    make_blobs,
    make_image_blobs,
    make_plan,
    make_task,
    run_training,
)
from wsl_baselines.cc import CC
from wsl_core import InputError, normalize, restrict
from wsl_core.experiment import checkpoint
from wsl_core.experiment.pipeline import Pipeline
from wsl_crosel import patches
from wsl_crosel.algorithm import CroSel
from wsl_crosel.cross import CrossSelection
from wsl_crosel.options import CrossOptions
from wsl_crosel.probe import RIDGE_PENALTY, build_leave_one_out_ridge, calibrate_scores
from wsl_crosel.proportions import balance_posteriors, estimate_class_proportions

SOFT_TARGET_OPTIONS = {"targets": "soft", "keep_unselected": True}
SMALL_CONVNET = {"convnet": {"width": 8}, "precision": "float32"}


def sample_candidates(proportions, flip_probabilities, row_count, seed):
    """`flip_probabilities` is q, or a (K, K) matrix indexed by the true label."""
    rng, class_count = np.random.default_rng(seed), len(proportions)
    labels = rng.choice(class_count, row_count, p=proportions)
    probabilities = np.broadcast_to(flip_probabilities, (class_count, class_count))[labels]
    is_wrong_candidate = rng.random(probabilities.shape) < probabilities
    return torch.tensor(is_wrong_candidate | np.eye(class_count, dtype=bool)[labels])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("q", [0, 0.1, 0.5])
def test_long_tailed_proportions_are_recovered(q, seed):
    expected = normalize(0.7 ** torch.arange(10).double())
    candidates = sample_candidates(expected.numpy(), q, 20_000, seed)
    unlabeled = torch.ones(500, 10, dtype=torch.bool)
    actual = estimate_class_proportions(torch.cat([candidates, unlabeled]))
    torch.testing.assert_close(actual.double(), expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("q", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("proportions", [[0.8, 0.15, 0.05], [0.6, 0.25, 0.1, 0.05]])
def test_proportions_are_recovered_with_few_classes_and_an_unused_class(proportions, q, seed):
    candidates = sample_candidates(proportions, q, 20_000, seed)
    actual = estimate_class_proportions(torch.nn.functional.pad(candidates, (0, 1)))
    torch.testing.assert_close(actual, torch.tensor([*proportions, 0]), atol=0.04, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_shrinkage_removes_sampling_noise(seed):
    """Without shrinkage, the relative standard error is 0.35 here."""
    candidates = sample_candidates(np.full(100, 0.01), 0.1, 10_000, seed)
    assert (100 * estimate_class_proportions(candidates)).std() < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_a_frequent_wrong_candidate_is_not_estimated_as_a_frequent_class(seed):
    flip_probabilities = np.full((10, 10), 0.05)
    flip_probabilities[:5, 9] = 0.9
    candidates = sample_candidates(np.full(10, 0.1), flip_probabilities, 1000, seed)
    torch.testing.assert_close(estimate_class_proportions(candidates), torch.full((10,), 0.1))


@pytest.mark.parametrize(
    "rows", [[[1, 1, 1]], [[1, 0, 0]], [[1, 0], [1, 0]], [[1, 1, 0], [1, 1, 0], [1, 1, 1]]]
)
def test_proportions_are_positive_on_degenerate_sets(rows):
    proportions = estimate_class_proportions(as_mask(rows))
    assert (proportions > 0).all()
    assert proportions.sum().item() == pytest.approx(1)


def test_balancing_interpolates_between_the_posterior_and_the_proportions():
    torch.manual_seed(0)
    logits, proportions = torch.randn(2, 500, 3), torch.tensor([0.5, 0.3, 0.2])
    candidates = sample_candidates([1 / 3] * 3, 0.8, 500, 0)
    results = [
        balance_posteriors(logits, candidates, proportions, strength) for strength in (0, 0.5, 1)
    ]
    errors = [(result.mean(1) - proportions).abs().max() for result in results]
    torch.testing.assert_close(results[0], restrict(logits, candidates))
    assert errors[0] > errors[1] > 0.01 > errors[2]
    assert not any(result[:, ~candidates].any() for result in results)


def test_ridge_predictions_equal_refitting_without_the_row():
    torch.manual_seed(0)
    features, targets = torch.randn(12, 20).double(), torch.randn(12, 3).double()
    actual = build_leave_one_out_ridge(features)(targets)
    for row in range(12):
        others = torch.arange(12) != row
        ridge = Ridge(RIDGE_PENALTY, fit_intercept=False).fit(features[others], targets[others])
        np.testing.assert_allclose(actual[row], ridge.predict(features[row, None])[0], atol=1e-9)


def test_calibration_recovers_the_scale_from_candidate_sets():
    torch.manual_seed(0)
    scores = 0.1 * torch.randn(4000, 5)
    labels = torch.multinomial((20 * scores).softmax(1), 1)
    candidates = (torch.rand(4000, 5) < 0.3) | (labels == torch.arange(5))
    torch.testing.assert_close(calibrate_scores(scores, candidates), 20 * scores, rtol=0.2, atol=0)


def test_calibration_leaves_scores_unchanged_if_every_set_is_full():
    scores = torch.tensor([[0.1, -0.2], [0.3, 0.0]])
    assert torch.equal(calibrate_scores(scores, as_mask([[1, 1]] * 2)), scores)


def make_image_task(pixels, mirror=False):
    candidates = torch.ones(len(pixels), 2, dtype=torch.bool)
    return replace(make_task(candidates), iterate_inputs=pixels.split, mirror=mirror)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 9), (1, 8, 8), (3, 40, 100), (3, 100, 5)])
@pytest.mark.parametrize("create_pixels", [torch.rand, torch.zeros, torch.ones])
def test_patch_features_are_finite_for_any_image(shape, create_pixels):
    features = patches.extract_patch_features(make_image_task(create_pixels(2, *shape)))
    assert features.shape == (2, 64)
    assert build_leave_one_out_ridge(features)(torch.eye(2)).isfinite().all()


@pytest.mark.parametrize("mirror", [False, True])
def test_patch_features_ignore_flips_only_if_mirror_is_set(mirror):
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.cat([image, image.flip(3)])
    assert (
        torch.allclose(*patches.extract_patch_features(make_image_task(pixels, mirror))) == mirror
    )


def test_patch_features_stay_within_the_memory_limit(monkeypatch):
    monkeypatch.setattr(patches, "MAX_FEATURE_VALUES", 200 * 128)
    features = patches.extract_patch_features(make_image_task(torch.rand(200, 1, 4, 4)))
    assert features.shape == (200, 128)


def test_each_peer_trains_on_the_others_averaged_and_sharpened_predictions():
    options = CrossOptions(**SOFT_TARGET_OPTIONS, balance=0, target_rate=0.5, temperature=1 / 3)
    selector = CrossSelection(make_task(as_mask([[1, 1, 0]]), epochs=2), options)
    assert selector.select() is None
    selector.observe(torch.tensor([[[0.6, 0.2, 0.2]], [[0.1, 0.1, 0.8]]]))
    selector.observe(torch.tensor([[[0.2, 0.2, 0.6]], [[0.1, 0.5, 0.4]]]))
    first, second = selector.select()
    torch.testing.assert_close(first.targets, torch.tensor([[1, 27, 0]]) / 28)
    torch.testing.assert_close(second.targets, torch.tensor([[8, 1, 0]]) / 9)


def test_a_selected_row_gets_a_one_hot_target_unless_its_soft_target_disagrees():
    options = CrossOptions(**SOFT_TARGET_OPTIONS, peers=1, history=1, balance=0, target_rate=0.1)
    selector = CrossSelection(make_task(as_mask([[1, 1], [1, 1]]), epochs=2), options)
    selector.observe(torch.tensor([[[0.6, 0.4], [0.1, 0.9]]]))
    selector.observe(torch.tensor([[[0.95, 0.05], [0.95, 0.05]]]))
    (selection,) = selector.select()
    assert selection.selected.tolist() == [True, False]
    assert selection.targets[0].tolist() == [1, 0]
    assert 0.5 < selection.targets[1, 1] < 1


@pytest.mark.parametrize("algorithm_class", [CC, CroSel])
def test_loss_is_cross_entropy_on_soft_targets(algorithm_class):
    candidates = as_mask([[1, 1, 0]])
    logits, targets = as_float64([[1, 2, 3]]), as_float64([[0.25, 0.75, 0]])
    batch = replace(make_batch(candidates, logits), targets=targets)
    output = algorithm_class(make_task(candidates), None).loss(batch)
    torch.testing.assert_close(output["loss"], torch.nn.functional.cross_entropy(logits, targets))


def test_main_batches_contain_their_rows_targets():
    engine = Pipeline(
        make_plan(data=make_image_blobs(class_count=10), batch_size=16, **SMALL_CONVNET)
    ).engine
    engine.train_epoch()
    for main_batch, regularizer_batch in engine.iterate_batches(1):
        assert torch.equal(main_batch.targets, engine.selections[1].targets[main_batch.index])
        assert regularizer_batch.targets is None


@pytest.mark.parametrize(
    "candidates",
    [
        {"candidates": "semi", "semi": {"per_class": 3}},
        {"candidates": "instance", "q": 0.2},
        {"candidates": "longtail", "q": 0.3, "longtail": {"ratio": 20}},
    ],
)
def test_probe_infers_digit_labels_after_one_epoch(candidates):
    run_plan = make_plan(data="digits", **candidates, **SMALL_CONVNET)
    engine, problem = Pipeline(run_plan).engine, run_plan.problem
    engine.train_epoch()
    labels = engine.selections[0].targets.argmax(1).numpy()
    assert (labels == problem.dataset.train.labels[problem.train_indices]).mean() > 0.88


def test_a_run_with_soft_targets_resumes_exactly(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "INTERVAL_TO_SAVE_TIME_RATIO", 0)
    run_training(make_image_blobs(class_count=10), out="uninterrupted", **SMALL_CONVNET)
    with suppress(KeyboardInterrupt):
        run_training(
            make_image_blobs(class_count=10), out="resumed", monitor=StopAfter(2), **SMALL_CONVNET
        )
    run_training(make_image_blobs(class_count=10), out="resumed", **SMALL_CONVNET)
    assert has_same_weights("uninterrupted", "resumed")


def test_the_paper_recipe_has_no_soft_targets():
    config = make_plan(data=make_image_blobs(class_count=10), recipe="paper", backbone="mlp").config
    assert config.neural.selector.options == CrossOptions()
    assert CrossOptions().targets == "sets"


@pytest.mark.parametrize(
    ("side", "class_count", "row_count", "expected"),
    [
        (8, 10, 2500, "soft"),
        (8, 10, 2501, "sets"),
        (8, 9, 90, "sets"),
        (16, 29, 90, "sets"),
        (16, 30, 90, "soft"),
    ],
)
def test_default_targets_depend_on_the_data_size(side, class_count, row_count, expected):
    data = make_blobs(row_count, class_count, (side, side, 1))
    assert make_plan(data=data, algo="crosel").config.neural.selector.options.targets == expected


def test_the_probe_rejects_features():
    with pytest.raises(InputError, match=r"cross\.probe=true requires images"):
        run_training(make_blobs(), cross={"targets": "soft", "probe": True})
