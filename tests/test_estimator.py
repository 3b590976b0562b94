"""`PartialLabelClassifier` with scikit-learn's estimator checks and model selection tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from wsl_core import CandidateSetKFold, InputError, PartialLabelClassifier, Predictor, WslError
from wsl_core import covering_rate_scorer as scorer
from wsl_core.estimator import classifier
from wsl_crossfit.learner import CrossfitLearner

CLASSES = np.array(["ant", "bee", "fly"])
LABELS = np.repeat(np.arange(3), 15)  # Sorted, so that unstratified folds each lack a class.
INPUTS = 4 * np.eye(3)[LABELS] + np.random.default_rng(0).normal(0, 0.3, (45, 3))
MASK = np.eye(3, dtype=bool)[LABELS]
MASK[np.arange(0, 45, 5), (LABELS[::5] + 1) % 3] = True
NAME_LISTS = [CLASSES[row].tolist() for row in MASK]
TEXTS = ["|".join(names) for names in NAME_LISTS]
EXPECTED_FAILED_CHECKS = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")],
    "A repeated row is in its own leave-one-out training set, and a weighted row is not.",
)


class CentroidPredictor(Predictor):
    def __init__(self, centroids):
        self.centroids = centroids

    def predict_logits(self, inputs):
        return -np.square(inputs[:, None] - self.centroids).sum(2)


@pytest.fixture
def fast_learner(monkeypatch):
    """Replace crossfit by weighted nearest centroids, and return each fit's `Supervision`."""
    supervisions = []

    def fit_centroids(self, inputs, supervision):
        supervisions.append(supervision)
        targets = supervision.candidate_mask / supervision.candidate_mask.sum(1, keepdims=True)
        self.posterior = targets.copy()
        if supervision.sample_weight is not None:
            targets *= supervision.sample_weight[:, None]
        totals = targets.sum(0)[:, None]
        return CentroidPredictor(np.where(totals, targets.T @ inputs / (totals + 1e-9), 1e3))

    monkeypatch.setattr(CrossfitLearner, "fit", fit_centroids)
    return supervisions


@parametrize_with_checks(
    [PartialLabelClassifier()],
    expected_failed_checks=lambda estimator: EXPECTED_FAILED_CHECKS,
    xfail_strict=True,
)
def test_estimator_passes_scikit_learn_check(estimator, check, request):
    """The checks fit about 100 models, so only the expected failures use crossfit itself."""
    if check.func.__name__ not in EXPECTED_FAILED_CHECKS:
        request.getfixturevalue("fast_learner")
    check(estimator)


def test_default_is_crossfit_and_survives_cloning_and_pickling():
    model = PartialLabelClassifier().fit(X=INPUTS, y=NAME_LISTS)
    assert type(model.model_.predictor).__name__ == "CrossfitPredictor"
    assert np.array_equal(model.labels_, CLASSES[LABELS])
    expected = model.predict_proba(INPUTS)
    for copy in (pickle.loads(pickle.dumps(model)), clone(model).fit(INPUTS, TEXTS)):
        assert np.array_equal(copy.predict_proba(INPUTS), expected)


def test_sample_weight_decides_between_conflicting_labels():
    inputs, labels = np.tile(INPUTS[:30:2], (2, 1)), np.r_[LABELS[:30:2], 1 - LABELS[:30:2]]
    model = PartialLabelClassifier().fit(inputs, labels, np.repeat([0.01, 1], 15))
    assert np.array_equal(model.predict(inputs[15:]), labels[15:])
    assert model.score(inputs, labels, np.repeat([1, 3], 15)) == 0.75


def test_neural_algorithm_accepts_only_equal_weights():
    model = PartialLabelClassifier(epochs=1)
    assert len(model.fit(INPUTS, MASK, np.full(45, 2)).labels_) == 45
    with pytest.raises(InputError, match=r"crosel .* sample_weight"):
        model.fit(INPUTS, MASK, np.arange(45))


def test_random_state_overrides_seed():
    def fit_confidence(**parameters):
        model = PartialLabelClassifier("cc", epochs=1, options={"mlp.width": 8}, **parameters)
        return model.fit(INPUTS, MASK).predict_proba(INPUTS).tolist()

    assert fit_confidence(seed=1) == fit_confidence(seed=2, random_state=1) != fit_confidence()
    first, second = (fit_confidence(random_state=np.random.RandomState(0)) for _ in range(2))
    assert first == second != fit_confidence()


def test_verified_label_replaces_the_candidate_set():
    verified = pd.Series(["fly", "", "wasp"] + [None] * 42)
    model = PartialLabelClassifier().fit(INPUTS, TEXTS, verified=verified)
    assert model.classes_.tolist() == [*CLASSES, "wasp"]
    assert model.labels_[[0, 2]].tolist() == ["fly", "wasp"]
    assert model.confidence_[[0, 2]] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"verified": [0, 1]}, r"verified has shape \(2,\), expected \(45,\)"),
        ({"verified": [None] * 44 + [-1]}, r"verified\[44\] is -1, which is not a column"),
        ({"y": TEXTS, "verified": LABELS}, "mix strings and numbers"),
        ({"sample_weight": -np.ones(45)}, "sample_weight contains -1"),
        ({"y": ["ant"] * 45}, "more than 1 class"),
    ],
)
def test_invalid_fit_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        PartialLabelClassifier().fit(**{"X": INPUTS, "y": MASK} | arguments)


@pytest.mark.usefixtures("fast_learner")
def test_sparse_inputs_are_limited_in_fit_and_predicted_in_blocks(monkeypatch):
    inputs = sparse.coo_array(INPUTS)
    model = PartialLabelClassifier().fit(inputs, MASK)
    monkeypatch.setattr(classifier, "MAX_SPARSE_CELLS", 60)
    np.testing.assert_allclose(model.predict_proba(inputs), model.predict_proba(INPUTS), atol=1e-6)
    with pytest.raises(InputError, match=r"45 rows × 3 columns.* limit is 60"):
        model.fit(inputs, MASK)


@pytest.mark.usefixtures("fast_learner")
@pytest.mark.parametrize("y", [LABELS, CLASSES[LABELS], TEXTS], ids=["indices", "names", "texts"])
def test_default_folds_are_stratified(y):
    assert cross_val_score(PartialLabelClassifier(), INPUTS, y, cv=3).tolist() == [1] * 3


@pytest.mark.usefixtures("fast_learner")
@pytest.mark.parametrize(
    "y",
    [
        NAME_LISTS,
        pd.Series(map(set, NAME_LISTS)),
        pd.Series([None, *TEXTS[1:]]),
        [f"{text}|other{row}" for row, text in enumerate(TEXTS)],
        MASK,
    ],
    ids=["lists", "sets", "missing", "unique", "matrix"],
)
def test_integer_cv_accepts_targets_that_cannot_be_stratified(y):
    scores = cross_val_score(make_pipeline(PartialLabelClassifier()), INPUTS, y, cv=2)
    search = GridSearchCV(PartialLabelClassifier(), {"seed": [0]}, scoring=scorer, cv=2)
    assert search.fit(INPUTS, y).best_score_ == pytest.approx(scores.mean())
    assert is_classifier(search.best_estimator_)


def test_grid_search_splits_weights_and_verified_labels(fast_learner):
    search = GridSearchCV(
        PartialLabelClassifier(), {"seed": [0]}, scoring=scorer, cv=CandidateSetKFold(3)
    )
    search.fit(INPUTS, NAME_LISTS, sample_weight=1 + LABELS, verified=CLASSES[LABELS])
    assert search.best_score_ == 1
    assert [len(each.sample_weight) for each in fast_learner] == [30, 30, 30, 45]
    assert all((each.sample_weight == 1 + each.verified_labels).all() for each in fast_learner)


@pytest.mark.usefixtures("fast_learner")
@pytest.mark.parametrize("y", [CLASSES[LABELS], MASK, pd.Series(TEXTS).str.get_dummies()])
def test_cross_val_predict_has_a_column_per_class(y):
    probabilities = cross_val_predict(
        PartialLabelClassifier(), INPUTS, y, cv=CandidateSetKFold(3), method="predict_proba"
    )
    assert np.array_equal(probabilities.round(), np.eye(3)[LABELS])


@pytest.mark.parametrize(
    "y",
    [TEXTS, NAME_LISTS, [["ant", "bee"], ["bee", "fly"], ["ant", "fly"]] * 15, ["", "a", "b"] * 15],
)
def test_cross_val_predict_rejects_targets_that_it_would_encode_as_other_classes(y):
    pipeline = make_pipeline(StandardScaler(), PartialLabelClassifier())
    with pytest.raises(WslError, match="Give y as a 0/1 matrix"):
        cross_val_predict(pipeline, INPUTS, y, cv=CandidateSetKFold(3), method="predict_proba")


def test_cross_val_predict_rejects_a_class_that_is_always_a_candidate():
    mask = MASK | [True, False, False]
    with pytest.raises(WslError, match="class 0 is a candidate in every row"):
        cross_val_predict(PartialLabelClassifier(), INPUTS, mask, method="predict_proba")


def test_splitter_divides_each_set_evenly():
    def list_folds(y, **options):
        return [test.tolist() for _, test in CandidateSetKFold(3, **options).split(INPUTS, y)]

    folds = list_folds(NAME_LISTS)
    assert folds == list_folds(MASK) != list_folds(MASK, random_state=1)
    assert sorted(np.concatenate(folds)) == list(range(45))
    assert len({tuple(sorted(TEXTS[row] for row in fold)) for fold in folds}) == 1
    with pytest.raises(InputError, match="n_splits is 46, expected 2 to 45"):
        next(CandidateSetKFold(46).split(INPUTS, MASK))


@pytest.mark.usefixtures("fast_learner")
def test_tools_for_classifiers_accept_the_estimator():
    model, labels, inputs = PartialLabelClassifier(), LABELS == 2, INPUTS.copy()
    inputs[0, 0] = np.nan
    assert cross_val_score(model, inputs, labels, scoring="roc_auc", cv=2).tolist() == [1, 1]
    selector = SequentialFeatureSelector(model, n_features_to_select=1, cv=2).fit(inputs, labels)
    assert selector.get_support().tolist() == [False, False, True]
    (curve,) = partial_dependence(model.fit(INPUTS, labels), INPUTS, [2], grid_resolution=2).average
    assert curve[0] < 0.5 < curve[1]
