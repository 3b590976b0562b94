"""Compares the baselines with their authors' reference vectors, and trains every algorithm."""

from dataclasses import replace

import pytest
import torch

from utils import (
    SMALL_RUN_SETTINGS,
    as_float64,
    as_mask,
    assert_matches,
    load_reference_cases,
    make_batch,
    make_blobs,
    make_plan,
    make_task,
)
from wsl_baselines.cc import CC
from wsl_baselines.contrastive import EmbeddingQueue
from wsl_baselines.crdpll import CRDPLL
from wsl_baselines.losses import LogitLoss
from wsl_baselines.lws import LWC, LWS
from wsl_baselines.pico import PiCO
from wsl_baselines.pop import POP
from wsl_baselines.proden import Proden
from wsl_baselines.specs.instance_dependent import PopOptions
from wsl_baselines.specs.partial_labels import CrdpllOptions, LwsOptions, PicoOptions
from wsl_core import LogUniform
from wsl_core.config.resolve import resolve_config
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural.peer import Peer
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

ALGORITHMS = [spec.name for spec in get_registry().list_specs(AlgorithmSpec)]
REPRESENTATIVE_ALGORITHMS = [
    spec.name
    for spec in get_registry().list_specs(AlgorithmSpec)
    if spec.name == "nn" or not issubclass(spec.load(), LogitLoss)
]
"""The algorithms for slow engine tests. `nn` represents all `LogitLoss` subclasses."""


def parametrize_cases(name, prefix=""):
    cases = {
        key: case for key, case in load_reference_cases(name).items() if key.startswith(prefix)
    }
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def assert_step_matches(algorithm, case, logits_key="logits", after_step_key=None):
    """Run one step on the case's logits, and compare the loss, gradient and new weights."""
    inputs, expected = case["inputs"], case["expected"]
    candidates = as_mask(inputs["candidates"])
    logits = as_float64(inputs[logits_key]).requires_grad_()
    if "confidence" in inputs:
        algorithm.double().weights.copy_(as_float64(inputs["confidence"]))
    # Permute the rows, to detect state that is indexed by batch position instead of `batch.index`.
    order = [3, 0, 5, 1, 4, 2]
    views = logits.view(-1, *candidates.shape)[:, order]
    batch = make_batch(candidates[order], *views, index=order)
    loss, out = Peer(algorithm, None).compute_gradients(batch, None)
    assert_matches(loss, expected["loss"])
    assert_matches(logits.grad, expected[f"grad_{logits_key}"])
    if "confidence" in inputs:
        if after_step_key:
            batch = make_batch(
                batch.candidates, as_float64(inputs[after_step_key])[order], index=order
            )
        algorithm.update(batch, out)
        assert_matches(algorithm.weights, expected["confidence_after"])


def make_case_task(case, key="candidates", **options):
    return make_task(as_mask(case["inputs"][key]), **options)


@parametrize_cases("cc")
def test_cc_matches_reference(case):
    assert_step_matches(CC(make_case_task(case), None), case)


@parametrize_cases("proden")
def test_proden_matches_reference(case):
    assert_step_matches(Proden(make_case_task(case), None), case)


@parametrize_cases("lws")
def test_lws_matches_reference(case):
    options = LwsOptions(**case["hyperparameters"])
    assert_step_matches(
        LWS(make_case_task(case), options), case, after_step_key="logits_after_step"
    )


@parametrize_cases("lwc")
def test_lwc_matches_reference(case):
    options = LwsOptions(**case["hyperparameters"])
    assert_step_matches(
        LWC(make_case_task(case), options), case, after_step_key="logits_after_step"
    )


@parametrize_cases("crdpll")
def test_crdpll_matches_reference(case):
    algorithm = CRDPLL(make_case_task(case), CrdpllOptions()).double()
    algorithm.begin_epoch(case["hyperparameters"]["epoch"])
    assert_step_matches(algorithm, case, "logits_views")


@parametrize_cases("pop", "step")
def test_pop_step_matches_reference(case):
    algorithm = POP(make_case_task(case), PopOptions())
    algorithm.purified_mask.copy_(as_mask(case["inputs"]["working_set"]))
    assert_step_matches(algorithm, case, "logits_views")


@parametrize_cases("pop", ("purify", "skip"))
def test_pop_purification_matches_reference(case):
    inputs, expected = case["inputs"], case["expected"]
    task = make_case_task(case, "working_set", warmup=case["hyperparameters"]["warm_up"])
    algorithm = POP(task, PopOptions()).double()
    state = {"confidence": "weights", "history": "history", "theta": "threshold"}
    for key, name in state.items():
        getattr(algorithm, name).copy_(as_float64(inputs[key]))
    algorithm.end_epoch(case["hyperparameters"]["epoch"])
    for key, name in (state | {"working_set": "purified_mask"}).items():
        torch.testing.assert_close(
            getattr(algorithm, name).double(),
            as_float64(expected[f"{key}_after"]),
            rtol=1e-5,
            atol=5e-7,
        )


@pytest.mark.parametrize(("name", "algorithm"), [("proden", Proden), ("lws", LWS)])
def test_initial_weights_match_reference(name, algorithm):
    case = load_reference_cases(name)["first_step"]
    assert_matches(algorithm(make_case_task(case), None).weights, case["inputs"]["confidence"])


class MockNetwork(torch.nn.Module):
    """A network whose inputs are its logits concatenated with its embeddings."""

    def __init__(self, parameters):
        super().__init__()
        self.weight = torch.nn.Parameter(as_float64(parameters))
        self.head = lambda features: features[:, :5]
        self.head.in_features = 4

    def features(self, inputs):
        return inputs


@parametrize_cases("pico")
def test_pico_matches_reference(case):
    inputs, expected = case["inputs"], case["expected"]
    task = make_case_task(
        case, network=lambda: MockNetwork(inputs["query_params"]), epochs=10, warmup=1
    )
    pico = PiCO(task, PicoOptions(embedding=4))
    pico.queue = EmbeddingQueue(12, 4)
    pico.double()
    pico.projection.forward = pico.key_projection.forward = lambda features: features[:, -4:]
    state = {
        "confidence": pico.weights,
        "prototypes": pico.prototypes.centroids,
        "queue": pico.queue.embeddings,
        "queue_labels": pico.queue.labels,
        "queue_ptr": pico.queue.position,
        "key_params": pico.key_net.weight.data,
    }
    for key, buffer in state.items():
        buffer.copy_(as_float64(inputs[key]))
    logits, queries = (as_float64(inputs[key]).requires_grad_() for key in ("logits", "q"))
    batch = make_batch(task.candidates, torch.cat([logits, queries], 1), as_float64(inputs["k"]))

    pico.begin_epoch(case["hyperparameters"]["epoch"])
    loss, out = Peer(pico, None).compute_gradients(batch, None)
    pico.update(batch, out)
    assert_matches(loss, expected["loss"])
    assert_matches(logits.grad, expected["grad_logits"])
    assert_matches(queries.grad, expected["grad_q"])
    for key, buffer in state.items():
        assert_matches(buffer, expected[f"{key}_after"])


def test_queue_wraps_around_and_keeps_newest_entries():
    queue = EmbeddingQueue(4, 1)
    for labels in (torch.arange(3), torch.arange(3, 9)):
        queue.push(labels[:, None].float(), labels)
    assert queue.labels.tolist() == queue.embeddings[:, 0].tolist() == [8, 5, 6, 7]


MIN_TRUE_LABEL_PROBABILITY = 0.85
"""Training on uniform targets over the candidates classifies the blobs too, but stays below 0.7."""
LOW_CONFIDENCE_MIN_ACCURACIES = {"dirk": 0.9, "idgp": 0.9, "nn": 0.8, "ga": 0.6}
"""These losses give low confidences in a short run. Random guessing has an accuracy of 0.33."""
COMPONENT_SETTINGS = [{}, {"selector": "cross", "regularizer": "comix"}]


def train_and_evaluate(algo, components):
    """Return the test accuracy on blobs with q=0.5, and the true labels' mean probability."""
    data = make_blobs(64, q=0.5)
    settings = SMALL_RUN_SETTINGS | {"epochs": 11, "optimizer": "adam", "lr": 0.03, "mlp.width": 64}
    engine = Pipeline(make_plan(data=data, algo=algo, **settings, **components)).engine
    for _ in range(settings["epochs"]):
        engine.train_epoch()
    inputs, labels = torch.tensor(data.test.inputs).float(), torch.tensor(data.test.labels)
    logits = torch.stack([net.eval()(inputs) for net in engine.prediction_networks]).mean(0)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return accuracy.item(), logits.softmax(1).gather(1, labels[:, None]).mean().item()


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("components", COMPONENT_SETTINGS, ids=["alone", "cross-comix"])
def test_algorithm_disambiguates_candidate_sets(algo, components):
    accuracy, true_label_probability = train_and_evaluate(algo, components)
    assert accuracy > LOW_CONFIDENCE_MIN_ACCURACIES.get(algo, 0.9)
    if algo not in LOW_CONFIDENCE_MIN_ACCURACIES:
        assert true_label_probability > MIN_TRUE_LABEL_PROBABILITY


@pytest.mark.parametrize("components", COMPONENT_SETTINGS, ids=["alone", "cross-comix"])
def test_uniform_targets_fail_the_disambiguation_threshold(monkeypatch, components):
    monkeypatch.delattr(Proden, "update")  # The weights stay uniform over the candidates.
    _, true_label_probability = train_and_evaluate("proden", components)
    assert true_label_probability < MIN_TRUE_LABEL_PROBABILITY


def test_supervised_trains_on_true_labels_and_ignores_q():
    plan = make_plan(algo="supervised", data="digits", q=0.5)
    assert plan.config.q is None
    assert (plan.problem.candidate_mask.nonzero()[1] == plan.problem.dataset.train.labels).all()


@pytest.mark.parametrize("recipe", ["paper", "quick"])
@pytest.mark.parametrize("shape", [(6,), (8, 8, 1), (32, 32, 3)])
def test_recipe_gives_all_algorithms_the_same_backbone_epochs_and_weak_view(recipe, shape):
    data = make_blobs(row_count=6, shape=shape)

    def get_protocol(algo):
        config = make_plan(data=data, algo=algo, recipe=recipe).config
        training = config.neural.training
        return config.neural.backbone, training.epochs, training.mirror, training.shift

    expected = get_protocol("cc")
    assert all(get_protocol(algo) == expected for algo in ALGORITHMS)


@pytest.mark.parametrize("spec", get_registry().list_specs(AlgorithmSpec), ids=ALGORITHMS)
def test_presets_and_search_spaces_contain_only_valid_settings(spec):
    valid_settings = make_plan(
        data=make_blobs(), algo=spec.name, recipe="plench"
    ).config.to_flat_dict()
    assert {key for preset in spec.presets for key in preset.values} <= valid_settings.keys()
    for get_extreme in (min, max):
        values = {
            key: get_extreme(
                (search_range.low, search_range.high)
                if isinstance(search_range, LogUniform)
                else search_range
            )
            for key, search_range in spec.space.items()
        }
        assert (
            values.items()
            <= make_plan(data=make_blobs(), algo=spec.name, **values).config.to_flat_dict().items()
        )


def test_same_seed_gives_all_algorithms_the_same_initial_weights_and_weak_views():
    def run_first_step(algo):
        """Return the initial weights of the head, and the first batch's inputs."""
        data = make_blobs(row_count=16, shape=(16, 16, 3))
        engine = Pipeline(make_plan(data=data, algo=algo, convnet={"width": 8})).engine
        initial_weight, batch_inputs = engine.prediction_networks[0].head.weight.clone(), []
        engine.peers[0].algorithm.update = lambda batch, out: batch_inputs.append(batch.x)
        engine.train_epoch()
        return initial_weight, batch_inputs[0]

    expected = run_first_step("cc")
    for algo in REPRESENTATIVE_ALGORITHMS:
        assert all(map(torch.equal, run_first_step(algo), expected))


def test_pico_plus_has_a_short_warmup_on_small_frozen_features_except_with_release_defaults():
    plan = make_plan(data=make_blobs(), algo="pico_plus")
    stats = replace(plan.problem.dataset.stats, inputs="images", photos=True)

    def resolve_warmup(defaults):
        overrides = {"algo": "pico_plus", "defaults": defaults}
        config = resolve_config(overrides, plan.config.dataset, stats, gpu=False)
        return config.neural.training.warmup

    assert (resolve_warmup("current"), resolve_warmup("0.2")) == (1, 8)
