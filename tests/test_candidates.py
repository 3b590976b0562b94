"""Each generator samples from its defined distribution, and runs use its output correctly."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import wsl_core
from utils import make_blobs, make_plan, run_training
from wsl_core import Column, Dataset, Division, Generated, InputError, Split
from wsl_core.benchmarking.grid import expand_grid
from wsl_core.data.fingerprint import compute_fingerprint
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import CandidatesSpec
from wsl_datasets import generators, instance

GENERATOR_SETTINGS = {
    "flip": {"q": 0.3},
    "hierarchical": {"q": 0.3},
    "instance": {"q": 0.3},
    "noisy": {"q": 0.3},
    "longtail": {"q": 0.3},
    "uniform": {},
    "complementary": {},
    "semi": {},
    "coarse": {},
}


def make_labeled_dataset(row_count=4000, class_count=4, **options):
    data = make_blobs(row_count, class_count, **options)
    groups = tuple(k // 2 for k in range(class_count))
    return replace(data, train=replace(data.train, candidates=None), groups=groups)


def generate_candidates(name, data=None, **settings):
    """Return the problem, its candidate mask and its one-hot true labels for generator `name`."""
    data = data or make_labeled_dataset()
    settings = GENERATOR_SETTINGS[name] | settings
    problem = make_plan(data=data, algo="cc", candidates=name, **settings).problem
    return problem, problem.candidate_mask, np.eye(len(data.classes), dtype=bool)[data.train.labels]


@pytest.mark.parametrize("name", GENERATOR_SETTINGS)
def test_candidate_sets_are_determined_by_the_seed(name):
    data = make_labeled_dataset(600, 7)
    first, repeated, other = (
        generate_candidates(name, data, seed=seed)[0].fingerprints for seed in (1, 1, 9)
    )
    assert first == repeated
    assert (first == other) == (name == "coarse")


@pytest.mark.parametrize("name", [*GENERATOR_SETTINGS, "singleton"])
def test_random_datasets_get_valid_sets_independent_of_the_chunk_size(name, monkeypatch):
    """Sizes, imbalance and options are random. Most of the datasets have empty classes."""
    spec, rng = get_registry().find_spec(CandidatesSpec, name), np.random.default_rng(0)
    for seed in range(4 if name == "instance" else 40):
        row_count, class_count = int(2 ** rng.uniform(1, 8)), int(2 ** rng.uniform(1, 6))
        class_prior = rng.dirichlet(np.full(class_count, rng.uniform(0.05, 2)))
        labels = rng.choice(class_count, row_count, p=class_prior)
        groups = tuple(rng.integers(3, size=class_count).tolist())
        split = Split(rng.normal(size=(row_count, 3)), labels)
        data = Dataset("random", tuple(map(str, range(class_count))), split, groups=groups)
        split_ids = np.r_[0, 0, rng.choice(3, row_count - 2, p=rng.dirichlet([2, 0.3, 0.3]))]
        division = [Division(*(np.flatnonzero(split_ids == n) for n in range(3)))] * spec.takes_rows
        q = rng.choice([0, rng.random(), 1]) if spec.takes_q else None
        options = {
            "complementary": {"count": rng.integers(1, class_count)},
            "noisy": {"rate": rng.choice([0, rng.random(), 1])},
            "semi": {"per_class": int(10 ** rng.uniform(0, 3))},
            "longtail": {"ratio": 10 ** rng.uniform(0, 9)},
        }.get(name, {})
        results = []
        for chunk_elements in (2**22, 200):
            monkeypatch.setattr(generators, "CHUNK_ELEMENTS", chunk_elements)
            arguments = np.random.default_rng(seed), spec.options(**options), *division
            generated = spec.load()(data, q, *arguments)
            results.append(generated if isinstance(generated, Generated) else Generated(generated))
        candidate_mask, dropped = results[0].candidates, results[0].dropped
        assert (candidate_mask.shape, candidate_mask.dtype) == ((row_count, class_count), bool)
        assert np.array_equal(candidate_mask, results[1].candidates)
        assert candidate_mask.any(1).all()
        has_true_label = candidate_mask[np.arange(row_count), labels]
        if (noise_rate := options.get("rate", 0)) in (0, 1):
            assert (has_true_label == (noise_rate == 0)).all()
        if dropped is not None:
            assert not dropped[split_ids > 0].any()
            assert set(labels[(split_ids == 0) & ~dropped]) == set(labels[split_ids == 0])


def test_uniform_samples_all_sets_equally_except_the_full_set():
    _, candidate_mask, true_mask = generate_candidates("uniform", make_labeled_dataset(14000))
    set_ids = candidate_mask[~true_mask].reshape(-1, 3) @ [1, 2, 4]
    frequencies = np.bincount(set_ids, minlength=8) / len(set_ids)
    assert frequencies[:7] == pytest.approx(1 / 7, abs=0.01)
    assert frequencies[7] == 0
    _, candidate_mask, true_mask = generate_candidates("uniform", make_labeled_dataset(50, 2))
    assert (candidate_mask == true_mask).all()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_complementary_excludes_wrong_labels_uniformly(count):
    _, candidate_mask, true_mask = generate_candidates(
        "complementary", complementary={"count": count}
    )
    assert (candidate_mask.sum(1) == 4 - count).all()
    exclusion_frequencies = 1 - candidate_mask[~true_mask].reshape(-1, 3).mean(0)
    assert exclusion_frequencies == pytest.approx(count / 3, abs=0.03)


@pytest.mark.parametrize(("q", "rate"), [(0, 0.4), (0.3, 0), (0.6, 0.2), (1, 1)])
def test_noisy_removes_the_true_label_at_the_requested_rate(q, rate):
    problem, candidate_mask, true_mask = generate_candidates("noisy", q=q, noisy={"rate": rate})
    assert 1 - candidate_mask[true_mask].mean() == pytest.approx(rate, abs=0.025)
    expected_frequency = q + rate * (1 - q) ** 3 / 3  # An empty set gets one wrong label.
    assert candidate_mask[~true_mask].mean() == pytest.approx(expected_frequency, abs=0.015)
    assert f"{np.mean(~candidate_mask[true_mask]):.1%}" in problem.notes[0]


def test_semi_labels_the_same_fraction_of_training_and_validation_rows():
    problem, candidate_mask, true_mask = generate_candidates(
        "semi", semi={"per_class": 25}, validation=0.2
    )
    is_singleton = candidate_mask.sum(1) == 1
    assert (is_singleton | candidate_mask.all(1)).all()
    labeled_indices = problem.train_indices[is_singleton[problem.train_indices]]
    assert true_mask[labeled_indices].sum(0).tolist() == [25] * 4
    assert is_singleton[problem.validation_indices].sum() in range(25, 30)
    problem, candidate_mask, true_mask = generate_candidates("semi", make_labeled_dataset(20))
    assert (candidate_mask == true_mask).all()
    assert "fewer than 10 rows to label" in problem.notes[1]


def test_coarse_uses_superclasses_from_the_dataset_or_the_option():
    assert generate_candidates("coarse")[1][:4].tolist() == [[1, 1, 0, 0]] * 2 + [[0, 0, 1, 1]] * 2
    candidate_mask = generate_candidates("coarse", coarse={"groups": "Class 0 | class 3;"})[1]
    assert candidate_mask[:4].tolist() == [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]]


def test_longtail_has_the_class_sizes_of_long_tailed_cifar10():
    problem, _, true_mask = generate_candidates(
        "longtail", make_labeled_dataset(50_000, 10, shape=(1,))
    )
    sizes = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    assert true_mask[problem.train_indices].sum(0).tolist() == sizes


def test_longtail_keeps_its_ratio_on_imbalanced_classes_and_drops_no_held_out_rows():
    labels = np.repeat([0, 1, 3], [50, 900, 400])
    data = Dataset("uneven", tuple("abcd"), Split(np.arange(1350.0)[:, None], labels))
    long_tailed, _, true_mask = generate_candidates(
        "longtail", data, longtail={"ratio": 4}, test=0.2
    )
    baseline = generate_candidates("flip", data, test=0.2)[0]
    size = true_mask[baseline.train_indices, 0].sum()
    assert true_mask[long_tailed.train_indices].sum(0).tolist() == [size, 4 * size, 0, 2 * size]
    assert np.array_equal(
        np.union1d(long_tailed.train_indices, long_tailed.dropped_indices), baseline.train_indices
    )
    assert np.array_equal(long_tailed.validation_indices, baseline.validation_indices)
    assert np.array_equal(long_tailed.test_indices, baseline.test_indices)
    assert long_tailed.fingerprints != baseline.fingerprints
    expected = compute_fingerprint(
        baseline.candidate_mask, baseline.validation_indices, baseline.test_indices
    )
    assert baseline.fingerprints["candidate sets"] == expected


def test_dropped_rows_are_labeled_and_never_trained_on():
    data = make_labeled_dataset(200)
    settings = {"candidates": "longtail", "q": 0.3, "validation": 0.1}
    dropped = generate_candidates("longtail", data, validation=0.1)[0].dropped_indices
    table = wsl_core.labels(run_training(data, **settings).folder).to_pydict()
    assert table["id"] == list(map(str, range(200)))
    pairs = zip(table["label"], table["candidates"], strict=True)
    assert all(label in names for label, names in pairs if names)  # Empty means every class.
    assert not np.array(table["selected"])[dropped].any()

    inputs = data.train.inputs.copy()
    inputs[dropped] = 1000
    other = run_training(replace(data, train=replace(data.train, inputs=inputs)), **settings)
    confidence = wsl_core.labels(other.folder)["confidence"].to_numpy()
    assert np.array_equal(np.delete(confidence, dropped), np.delete(table["confidence"], dropped))


@pytest.mark.parametrize(
    ("logit_scale", "q", "expected"),
    [(1, 0.25, [0, 0.6, 0.3, 0.1]), (1, 0.5, [0, 1, 0.6, 0.2]), (1e4, 0.1, [0, 0.4, 0, 0])],
)
def test_instance_flip_probabilities_are_the_scaled_wrong_label_softmax(logit_scale, q, expected):
    logits, true_mask = np.log([[0.5, 0.3, 0.15, 0.05]]), np.array([[True, False, False, False]])
    actual = instance.compute_flip_probabilities(logit_scale * logits, true_mask, q)
    assert actual[0] == pytest.approx(expected)


def test_instance_adds_the_nearest_wrong_class():
    labels = np.arange(900) % 3
    position = labels + np.random.default_rng(0).uniform(-0.45, 0.45, 900)
    data = Dataset("line", tuple("abc"), Split(position[:, None], labels))
    problem, candidate_mask, _ = generate_candidates("instance", data, q=1 / 3)
    assert "closest pair: b is a candidate" in problem.notes[1]
    for row_mask, expected in ((position < 0.8, [1, 1, 0]), (position > 1.2, [0, 1, 1])):
        assert candidate_mask[row_mask & (labels == 1)].mean(0) == pytest.approx(expected, abs=0.25)


def test_instance_handles_categorical_missing_and_constant_columns_and_images():
    labels = np.arange(300) % 3
    inputs = np.stack([labels, np.full(300, 0.1), np.full(300, np.nan)], 1)
    columns = (Column("text", ("x", "y", "z")), Column("constant"), Column("empty"))
    table = Dataset("table", tuple("abcd"), Split(inputs, labels), columns=columns)
    for data in (table, make_labeled_dataset(60, shape=(13, 5, 3))):
        logits = instance.fit_and_predict_logits(data, np.ones(len(data.train), bool))
        assert np.isfinite(logits).all()
        assert (logits.argmax(1) == data.train.labels).all()


def test_instance_is_fitted_without_the_held_out_test_rows():
    data = replace(make_labeled_dataset(200), test=None)
    problem, candidate_mask, _ = generate_candidates("instance", data, test=0.3)
    labels, inputs = data.train.labels.copy(), data.train.inputs.copy()
    labels[problem.test_indices], inputs[problem.test_indices] = 0, 9
    other = replace(data, train=replace(data.train, labels=labels, inputs=inputs))
    assert np.array_equal(
        generate_candidates("instance", other, test=0.3)[1][problem.train_indices],
        candidate_mask[problem.train_indices],
    )


def test_instance_does_not_depend_on_the_threads_or_the_cache(monkeypatch):
    data, fingerprints = make_labeled_dataset(1000), []
    for thread_count in (1, 2, 2):
        monkeypatch.setenv("WSL_CACHE_DIR", f"cache{thread_count}")
        with threadpool_limits(thread_count):
            fingerprints.append(generate_candidates("instance", data)[0].fingerprints)
    assert fingerprints[0] == fingerprints[1] == fingerprints[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"candidates": "instance"}, "needs a q. Give --q, the mean"),
        ({"candidates": "semi", "q": 0.1}, "takes no --q.*semi.per_class"),
        ({"candidates": "complementary", "complementary.count": 4}, "at most 3"),
        ({"candidates": "coarse"}, "coarse.groups=a"),
        ({"candidates": "coarse", "coarse.groups": "class 0,class 1"}, "not among the classes"),
        ({"candidates": "coarse", "coarse.groups": "class 0;class 0"}, "in two groups"),
        ({"candidates": "annotators"}, "table.annotators="),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(data=replace(make_labeled_dataset(40), groups=None), **settings)


@pytest.mark.parametrize(
    ("dropped", "message"), [(np.arange(3), "as 40 bools"), (np.ones(40, bool), "fewer than 2")]
)
def test_invalid_dropped_mask_is_rejected(monkeypatch, dropped, message):
    generated = Generated(np.eye(4, dtype=bool)[np.arange(40) % 4], dropped)
    target = get_registry().find_spec(CandidatesSpec, "uniform").target
    monkeypatch.setattr(target.replace(":", "."), lambda *arguments: generated)
    with pytest.raises(InputError, match=message):
        generate_candidates("uniform", make_labeled_dataset(40))


def test_grid_passes_q_only_to_generators_that_take_it():
    jobs = expand_grid(None, {"algo": "cc", "q": 0.3, "candidates": ["flip", "uniform"]})
    assert [job.overrides.get("q") for job in jobs] == [0.3, None]
    jobs = expand_grid(None, {"algo": "cc", "q": 0.3, "candidates": "uniform"})
    assert jobs[0].overrides["q"] == 0.3


def test_run_summary_and_report_show_the_generator_options(wsl):
    for rate in (0.1, 0.2):
        command = "run --algo cc --backbone mlp --epochs 1 --candidates noisy --q 0.3 --set"
        output = " ".join(wsl(command, f"noisy.rate={rate}").output.split())
        assert f"noisy at q = 0.3 (noisy.rate={rate})" in output
    titles = sorted(table.title for table in wsl_core.load_report("runs").tables)
    assert titles == [f"digits, noisy candidates (noisy.rate={rate})" for rate in (0.1, 0.2)]
