"""The numerical core of the crossfit learner, on small synthetic arrays."""

import itertools
import json

import numpy as np
import pytest
import torch

import wsl_core
import wsl_crossfit
from wsl_core import Dataset, InputError, Split, Supervision
from wsl_core.benchmarking.grid import expand_grid
from wsl_core.benchmarking.planning import Planner, plan_grid
from wsl_core.data.loading import load_dataset
from wsl_core.experiment import plan
from wsl_crossfit import fitting, limits, progress, search, trees
from wsl_crossfit.candidate_evidence import CandidateEvidence
from wsl_crossfit.fitting import fit_crossfit
from wsl_crossfit.kernel import ExactRidge, KernelConfig, NystromRidge, compute_kernel
from wsl_crossfit.learner import CrossfitLearner, CrossfitPredictor
from wsl_crossfit.model import CrossfitModel
from wsl_crossfit.scaling import fit_scalers


@pytest.fixture(autouse=True)
def reduce_iteration_counts(monkeypatch):
    monkeypatch.setattr(fitting, "STEP_COUNT", 10)
    monkeypatch.setattr(search, "SEARCH_STEP_COUNT", 2)
    monkeypatch.setattr(trees, "MAX_TREE_COUNT", 8)


def sample_candidates(labels, class_count, false_probability, rng):
    false_mask = rng.random((len(labels), class_count)) < false_probability
    return np.eye(class_count, dtype=bool)[labels] | false_mask


def make_clusters(row_count, false_probability=0.3, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 4
    features = (5 * np.eye(4)[labels] + rng.normal(size=(row_count, 4))).astype(np.float32)
    return features, sample_candidates(labels, 4, false_probability, rng), labels


def compute_accuracy(scores, labels):
    return np.mean(scores.argmax(1) == labels)


def assert_state_round_trips(model, features):
    arrays, metadata = model.export_state()
    restored = CrossfitModel.from_state(arrays, json.loads(json.dumps(metadata)))
    np.testing.assert_array_equal(
        restored.predict_log_probabilities(features), model.predict_log_probabilities(features)
    )


def test_fit_is_accurate_reproducible_and_serializable():
    features, mask, labels = make_clusters(120)
    result = fit_crossfit(features, mask, seed=1)
    test_features, _, test_labels = make_clusters(3000, seed=1)
    log_probabilities = result.model.predict_log_probabilities(test_features)
    assert compute_accuracy(log_probabilities, test_labels) > 0.97
    assert compute_accuracy(result.posterior, labels) > 0.97
    np.testing.assert_allclose(np.exp(log_probabilities).sum(1), 1, rtol=1e-5)
    np.testing.assert_array_equal(fit_crossfit(features, mask, seed=1).posterior, result.posterior)
    assert_state_round_trips(result.model, test_features)
    with pytest.raises(InputError, match="has 3 columns"):
        result.model.predict_log_probabilities(features[:, :3])
    with pytest.raises(InputError, match="corrupt"):
        CrossfitModel.from_state({}, result.model.export_state()[1])


def test_wrong_single_labels_are_detected(monkeypatch):
    monkeypatch.setattr(search, "SEARCH_STEP_COUNT", 10)
    features, mask, labels = make_clusters(120, false_probability=0)
    mask[:10] = np.roll(mask[:10], 1, axis=1)
    posterior = fit_crossfit(features, mask).posterior
    assert np.flatnonzero((posterior * ~mask).sum(1) > 0.5).tolist() == list(range(10))
    assert compute_accuracy(posterior, labels) == 1


def make_noisy_labels(row_count, class_count, separation, wrong_count, seed=0):
    """Return features, a mask of single labels, and the true labels. The first rows are wrong."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    features = separation * np.eye(class_count, 6)[labels] + rng.normal(size=(row_count, 6))
    offsets = rng.integers(1, class_count, row_count) * (np.arange(row_count) < wrong_count)
    mask = np.eye(class_count, dtype=bool)[(labels + offsets) % class_count]
    return features.astype(np.float32), mask, labels


def find_suspect_rows(result, candidate_mask):
    return np.flatnonzero((result.posterior * ~candidate_mask).sum(1) > 0.5).tolist()


def test_high_fraction_of_wrong_labels_is_estimated_and_corrected():
    features, mask, labels = make_noisy_labels(400, 4, separation=3.5, wrong_count=160)
    result = fit_crossfit(features, mask)
    assert result.posterior_model.evidence.miss_probability == pytest.approx(0.4, abs=0.05)
    assert compute_accuracy(result.posterior, labels) > 0.93


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_of_two_classes_are_detected_at_every_seed(seed):
    features, mask, _ = make_noisy_labels(100, 2, separation=6, wrong_count=6)
    assert find_suspect_rows(fit_crossfit(features, mask, seed=seed), mask) == list(range(6))


def test_correct_labels_of_overlapping_classes_are_rarely_suspect():
    features, mask, _ = make_noisy_labels(400, 4, separation=1, wrong_count=0)
    result = fit_crossfit(features, mask)
    assert len(find_suspect_rows(result, mask)) < 20
    assert "classes overlap too much" in result.notes[-1]


def test_random_labels_are_reported_as_uncheckable():
    features, mask, _ = make_noisy_labels(200, 4, separation=0, wrong_count=0)
    result = fit_crossfit(features, mask)
    assert "features do not predict the labels" in result.notes[-1]
    assert "estimated" not in " ".join(result.notes)
    assert find_suspect_rows(result, mask) == []


def test_verified_labels_train_and_are_returned_unchanged():
    features, _, labels = make_clusters(60)
    verified_labels = np.where(np.arange(60) < 32, labels, -1)
    verified_labels[0] = 1  # Contradicts the features.
    result = fit_crossfit(features, np.ones((60, 4), bool), verified_labels=verified_labels)
    np.testing.assert_array_equal(result.posterior[:32], np.eye(4)[verified_labels[:32]])
    assert compute_accuracy(result.posterior[32:], labels[32:]) > 0.9


def test_rows_with_zero_weight_do_not_train():
    features, mask, labels = make_clusters(160, false_probability=0)
    mask[40:] = np.roll(mask[40:], 1, axis=1)
    result = fit_crossfit(features, mask, sample_weight=(np.arange(160) < 40) * 7.0)
    assert compute_accuracy(result.model.predict_log_probabilities(features), labels) > 0.95


def test_landmarks_without_fold_chains_label_unlabeled_rows(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SEARCH_ROW_COUNT", 60)
    monkeypatch.setattr(fitting, "MAX_EXACT_ROW_COUNT", 100)
    monkeypatch.setattr(fitting, "MAX_LANDMARK_COUNT", 40)
    monkeypatch.setattr(fitting, "MAX_FOLD_CHAIN_COST", 0)
    features, mask, labels = make_clusters(300)
    mask[36:] = True
    result = fit_crossfit(features, mask)
    assert len(result.model.kernel.centers) == 40
    assert compute_accuracy(result.posterior, labels) > 0.95
    assert compute_accuracy(result.model.predict_log_probabilities(features), labels) > 0.95


def test_trees_are_blended_for_thresholds_among_irrelevant_columns():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 10)).astype(np.float32)
    labels = np.searchsorted([-0.8, -0.3, 0.3, 0.8], features[:, 0]) % 3
    model = fit_crossfit(features[:300], sample_candidates(labels[:300], 3, 0.2, rng)).model
    assert model.trees is not None
    assert compute_accuracy(model.predict_log_probabilities(features[300:]), labels[300:]) > 0.9
    assert_state_round_trips(model, features)


def test_false_candidates_shared_by_similar_rows_are_reported():
    features, mask, _ = make_clusters(60)
    noise = np.random.default_rng(0).normal(0, 0.01, (240, 4)).astype(np.float32)
    grouped = fit_crossfit(features.repeat(4, 0) + noise, mask.repeat(4, 0))
    assert "share their false candidates" in grouped.notes[-1]
    np.testing.assert_allclose(grouped.posterior.sum(1), 1, rtol=1e-5)
    assert "share" not in fit_crossfit(*make_clusters(240)[:2]).notes[-1]


def test_constant_features_predict_the_class_proportions():
    mask = np.eye(3, dtype=bool)[[0] * 27 + [1] * 9]
    result = fit_crossfit(np.full((36, 2), 7, np.float32), mask)
    probabilities = np.exp(result.model.predict_log_probabilities(np.zeros((1, 2), np.float32)))
    np.testing.assert_allclose(probabilities[0], [0.75, 0.25, 0], atol=0.06)


def test_fewer_rows_than_classes_keep_their_labels():
    features, mask = np.eye(3, dtype=np.float32), np.eye(3, 5, dtype=bool)
    result = fit_crossfit(features, mask)
    assert result.posterior.argmax(1).tolist() == [0, 1, 2]
    assert result.model.predict_log_probabilities(features).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidate_mask": np.ones((3, 3), bool)}, "nothing to learn from"),
        ({"candidate_mask": np.eye(3, k=1, dtype=bool)}, "Row 2 of candidate_mask"),
        ({"candidate_mask": np.ones((3, 1), bool)}, "at least 2 classes"),
        ({"features": np.ones((1, 3))}, "at least 2 samples"),
        ({"features": np.full((3, 3), np.nan)}, r"features\[0, 0\] is nan"),
        ({"verified_labels": np.array([0, 3, -1])}, "verified_labels contains 3"),
        ({"sample_weight": np.array([1.0, -1.0, 1.0])}, "sample_weight contains -1"),
        ({"sample_weight": np.zeros(3)}, "zero in every row"),
        ({"sample_weight": np.ones(2)}, "sample_weight has shape"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    valid = {"features": np.eye(3, dtype=np.float32), "candidate_mask": np.eye(3, dtype=bool)}
    with pytest.raises(InputError, match=message):
        fit_crossfit(**(valid | arguments))


@pytest.mark.parametrize("group_size", [1, 3])
def test_held_out_predictions_equal_a_refit_without_the_group(group_size):
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(2, 20, 3, generator=generator)
    weights = torch.rand(20, generator=generator) + 0.5
    config = KernelConfig(fit_scalers(features)["standardized"], penalty=0.3)
    inputs = config.scaler.transform(features)
    kernel = compute_kernel(inputs, inputs)
    groups, others = torch.arange(20) // group_size, slice(group_size, None)
    system = kernel + torch.diag(0.3 / weights)
    coefficients = torch.linalg.solve(system[others, others], targets[others])
    exact = ExactRidge(features, config, weights, groups)
    nystrom = NystromRidge(features, config, weights, groups, inputs, progress.ProgressLogger())
    for ridge in (exact, nystrom):
        actual = ridge.predict_leave_one_out(targets)[:group_size]
        np.testing.assert_allclose(actual, kernel[:group_size, others] @ coefficients, atol=0.01)
        fitted = ridge.fit_regressor(targets).predict(inputs)
        np.testing.assert_allclose(fitted, kernel @ torch.linalg.solve(system, targets), atol=0.01)


def test_candidate_set_probabilities_sum_to_one():
    masks = torch.tensor(list(itertools.product([False, True], repeat=3)))
    # A fourth class that is practically never a false candidate keeps every set from being full.
    masks = torch.cat([masks, torch.zeros(8, 1, dtype=torch.bool)], 1)
    evidence = CandidateEvidence(masks, torch.tensor([0.1, 0.3, 0.6, 1e-6]), 0.15, 0.1)
    totals = evidence.log_likelihood.exp().sum(0)[:3]
    # The remaining probability is that of a replacement by the fourth class.
    np.testing.assert_allclose(totals, 1 - 0.15 / 3, rtol=1e-5)


def make_dataset(features, **arrays):
    return Dataset("clusters", tuple("abcd"), Split(features, **arrays))


@pytest.mark.parametrize("has_ids", [False, True])
def test_repeated_records_with_random_labels_give_chance_confidence(has_ids):
    rng = np.random.default_rng(0)
    features = np.tile(rng.normal(size=(80, 8)), (3, 1)).astype(np.float32)
    arrays = {"candidates": np.eye(4, dtype=bool)[np.tile(rng.integers(4, size=80), 3)]}
    if has_ids:  # The rows of one id are similar, but not identical.
        features += rng.normal(0, 0.01, features.shape)
        arrays["ids"] = np.tile(np.arange(80), 3)
    model = wsl_core.load_model(wsl_core.run(data=make_dataset(features, **arrays)))
    assert model.probabilities(rng.normal(size=(200, 8))).max(1).mean() < 0.4


def test_posterior_of_new_rows_uses_the_fitted_evidence_model():
    features, candidate_mask, labels = make_clusters(200, false_probability=0)
    candidate_mask[labels < 2, 3] = True  # Only class 3 is ever a false candidate.
    learner = CrossfitLearner(None, 0, "cpu")
    learner.fit(features, Supervision(candidate_mask))
    new_mask = np.array([[1, 0, 0, 1], [0, 1, 0, 0]], bool)
    posterior = learner.compute_posterior(
        np.zeros((2, 4)), Supervision(new_mask, np.array([-1, 1]))
    )
    assert posterior[0, 0] > 0.9
    assert posterior[1].tolist() == [0, 1, 0, 0]


def test_class_that_is_never_a_candidate_is_never_predicted():
    features, candidate_mask, labels = make_clusters(120)
    result = fit_crossfit(features, np.pad(candidate_mask, [(0, 0), (0, 1)]))
    assert compute_accuracy(result.posterior, labels) > 0.95
    assert np.exp(result.model.predict_log_probabilities(features))[:, 4].max() < 0.2


def test_plain_labels_are_checked_without_q(wsl, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "SEARCH_STEP_COUNT", 10)
    features, _, true_labels = make_clusters(160)
    labels = np.where(np.arange(160) < 8, (true_labels + 1) % 4, true_labels)
    lines = [",".join([*map(str, row), "abcd"[y]]) for row, y in zip(features, labels, strict=True)]
    (tmp_path / "plain.csv").write_text("\n".join(["w,x,y,z,label", *lines]))
    output = wsl("run --data plain.csv --out run").output
    assert "possibly wrong" in output
    assert "Agreement with validation labels" in output
    assert np.flatnonzero(wsl_core.labels("run")["suspect"]).tolist() == list(range(8))


def test_size_limits_are_stated_and_auto_avoids_them(monkeypatch):
    images = np.zeros((8, 40, 40, 3), np.uint8)
    with pytest.raises(InputError, match=r"4,800 pixel values.*--freeze"):
        wsl_core.run(algo="crossfit", data=make_dataset(images, labels=np.arange(8) % 4))
    monkeypatch.setattr(limits, "MAX_ROW_COUNT", 10)
    dataset = make_dataset(make_clusters(40)[0], labels=np.arange(40) % 4)
    with pytest.raises(InputError, match="rows exceed crossfit's limit of 10"):
        wsl_core.run(algo="crossfit", data=dataset)
    assert wsl_crossfit.choose_method(dataset.stats, None)[0] == "crosel"


def test_auto_chooses_crosel_under_torchrun(monkeypatch):
    monkeypatch.setattr(plan, "get_world_size", lambda: 2)
    dataset = make_dataset(make_clusters(40)[0], labels=np.arange(40) % 4)
    run_plan = plan.RunPlan.create({}, *load_dataset({"data": dataset}), torch.device("cpu"))
    assert run_plan.config.algorithm.name == "crosel"


def test_auto_is_labeled_with_its_choice_in_a_grid(tmp_path):
    features, candidate_mask, labels = make_clusters(60)
    np.savez(tmp_path / "data.npz", x=features, candidates=candidate_mask, y=labels)
    planner, settings = Planner(None, torch.device("cpu")), {"data": "data.npz", "algo": "auto"}
    jobs = expand_grid(None, settings | {"algo": ["auto", "cc"], "epochs": 1}, trials=2)
    assert [entry.label for entry in plan_grid(jobs, planner).entries] == ["auto: crossfit", None]
    with pytest.raises(InputError, match="nothing to search"):
        plan_grid(expand_grid(None, settings, trials=2), planner)


def test_long_fit_logs_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level("INFO", "wsl"):
        fit_crossfit(*make_clusters(20)[:2])
    assert "EM step 10 of 10" in caplog.text


def test_predictor_computes_on_the_device_that_it_is_moved_to(monkeypatch):
    features, candidate_mask, _ = make_clusters(20)
    predictor = CrossfitPredictor(fit_crossfit(features, candidate_mask).model).to("meta")
    monkeypatch.setattr(
        CrossfitModel, "predict_log_probabilities", lambda model, _: model.kernel.centers
    )
    assert predictor.predict_logits(features).is_meta
