"""Compares each algorithm's loss, gradient and state with reference vectors, via its spec."""

import pytest
import torch

from test_baselines import assert_step_matches, make_case_task, parametrize_cases
from utils import as_float64, as_mask, assert_matches, load_reference_cases, make_batch, make_task
from wsl_baselines.contrastive import EmbeddingQueue
from wsl_baselines.solar import run_sinkhorn
from wsl_core import MixUp, Task
from wsl_core.learners.neural.peer import Peer
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

SET_LOSSES = ["abs_mae", "abs_gce", "exp", "mcl_log", "mcl_gce", "mcl_mse"]
COMPLEMENTARY_LOSSES = ["pc", "forward", "scl_nl", "scl_exp", "l_w", "op_w"]


def build_algorithm(name, task, **options):
    spec = get_registry().find_spec(AlgorithmSpec, name)
    return spec.load()(task, spec.options(**options)).double()


def parametrize_algorithm_cases(*names):
    cases = {
        f"{name}-{key}": (name, case)
        for name in names
        for key, case in load_reference_cases(name).items()
    }
    return pytest.mark.parametrize(("name", "case"), cases.values(), ids=cases)


class MockNetwork(torch.nn.Module):
    """A network whose features are 5 logits concatenated with a 4-dimensional embedding.

    Each forward pass returns the next entry of `outputs`, or the inputs once that list is empty.
    """

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = list(outputs)
        self.head = lambda features: features[:, :5]
        self.head.in_features = 4

    def features(self, inputs):
        return self.outputs.pop(0) if self.outputs else inputs

    def forward(self, inputs):
        return self.head(self.features(inputs))


class ReferenceCase:
    """One reference vector, and the algorithm that is tested against it."""

    def __init__(self, case):
        self.inputs, self.expected = case["inputs"], case["expected"]
        self.hyperparameters = case["hyperparameters"]
        self.candidate_mask = as_mask(case["inputs"]["candidates"])
        self.leaves = {}

    def __getitem__(self, key):
        return as_float64(self.inputs[key])

    def get_leaf(self, key):
        """Return the input `key` as a leaf tensor, whose gradient `assert_results_match` checks."""
        return self.leaves.setdefault(key, self[key].requires_grad_())

    def build_algorithm(self, name, epochs=10, warmup=1, **options):
        self.algorithm = build_algorithm(
            name, make_task(self.candidate_mask, MockNetwork, epochs, warmup), **options
        )
        for attribute in ("projection", "key_projection"):
            if hasattr(self.algorithm, attribute):
                getattr(self.algorithm, attribute).forward = lambda features: features[:, -4:]
        if "queue" in self.inputs:
            self.algorithm.queue = EmbeddingQueue(12, 4).double()
            self.algorithm.queue.embeddings.copy_(self["queue"])
        if "mix_lambda" in self.inputs:
            sample = self["mix_lambda"][None], torch.tensor(self.inputs["mix_permutation"])
            self.algorithm.mixup.draw = lambda row_count: sample
        return self.algorithm

    def load_state(self, **state):
        """Copy the input named by each keyword into that buffer."""
        self.state = state
        for key, buffer in state.items():
            buffer.copy_(self[key])

    def run_step(self, *views):
        batch = make_batch(self.candidate_mask, *views)
        loss, out = Peer(self.algorithm, None).compute_gradients(batch, None)
        with torch.no_grad():
            self.algorithm.update(batch, out)
        assert_matches(out["logits"], self.inputs.get("logits", out["logits"].tolist()))
        return loss, out

    def assert_results_match(self, loss=None):
        """Compare the loss, and each gradient and buffer for which the case has a value."""
        if loss is not None:
            assert_matches(loss, self.expected["loss"] + self.expected.get("loss_g", 0))
        for key, expected in self.expected.items():
            if key.startswith("grad_"):
                assert_matches(self.leaves[key.removeprefix("grad_")].grad, expected)
            if key.endswith("_after"):
                assert_matches(self.state[key.removesuffix("_after")], expected)


@parametrize_algorithm_cases(*SET_LOSSES, *COMPLEMENTARY_LOSSES)
def test_stateless_loss_matches_reference(name, case):
    assert_step_matches(build_algorithm(name, make_case_task(case)), case)


@parametrize_algorithm_cases("rc", "cavl")
def test_second_forward_pass_matches_reference(name, case):
    assert_step_matches(
        build_algorithm(name, make_case_task(case)), case, after_step_key="logits_after_step"
    )


@parametrize_algorithm_cases("nn", "ga")
def test_class_risks_match_reference(name, case):
    algorithm, expected = build_algorithm(name, make_case_task(case)), case["expected"]
    algorithm.prior.copy_(as_float64(case["inputs"]["complementary_prior"]))
    if name == "ga":
        expected = {"loss": expected["objective"], "grad_logits": expected["grad_objective"]}
    assert_step_matches(algorithm, case | {"expected": expected})


def test_complementary_prior_is_the_non_candidate_frequency():
    assert_matches(
        build_algorithm("nn", make_task(as_mask([[1, 0, 0], [1, 1, 0]]))).prior, [0, 1 / 3, 2 / 3]
    )


def test_cavl_never_selects_a_non_candidate():
    candidate_mask = as_mask([[0, 1, 1]])
    cavl = build_algorithm("cavl", make_task(candidate_mask))
    cavl.update(make_batch(candidate_mask, as_float64([[5, -2, -1]])), {})
    assert cavl.weights.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("name", [*SET_LOSSES[2:], *COMPLEMENTARY_LOSSES, "nn", "ga"])
def test_complementary_loss_is_zero_on_full_sets(name):
    candidate_mask, logits = (
        as_mask([[1, 1, 1]] * 2),
        as_float64([[1, 2, 3], [0, 4, -1]]).requires_grad_(),
    )
    loss, _ = Peer(build_algorithm(name, make_task(candidate_mask)), None).compute_gradients(
        make_batch(candidate_mask, logits), None
    )
    assert loss == 0
    assert not logits.grad.any()


@parametrize_cases("idgp")
def test_idgp_matches_reference(case):
    reference = ReferenceCase(case)
    idgp = reference.build_algorithm(
        "idgp", reference.hyperparameters["total_steps"], reference.hyperparameters["warmup_steps"]
    )
    reference.load_state(confidence=idgp.weights, b=idgp.candidate_probabilities)
    idgp.auxiliary.outputs = [reference.get_leaf("logits_g")]
    idgp.begin_epoch(reference.hyperparameters["step"])
    reference.assert_results_match(reference.run_step(reference.get_leaf("logits"))[0])


@parametrize_cases("able")
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [3, 0, 5, 1, 4, 2]], ids=str)
def test_able_matches_reference_in_any_row_order(case, order):
    reference = ReferenceCase(case)
    able = reference.build_algorithm("able")
    reference.load_state(confidence=able.weights)
    views = [
        torch.hstack([reference.get_leaf("logits"), half])
        for half in reference.get_leaf("embeddings").split(6)
    ]
    batch = make_batch(
        reference.candidate_mask[order], *(view[order] for view in views), index=order
    )
    loss, out = Peer(able, None).compute_gradients(batch, None)
    able.update(batch, out)
    reference.assert_results_match(loss)


@parametrize_cases("dirk")
def test_dirk_matches_reference(case):
    reference = ReferenceCase(case)
    dirk = reference.build_algorithm("dirk")
    dirk.queue_targets, dirk.queue_candidates = (
        reference["queue_targets"],
        reference["queue_candidates"].bool(),
    )
    dirk.queue.labels.copy_(dirk.queue_targets.argmax(1))
    dirk.teacher.outputs = [torch.hstack([reference["teacher_logits"], reference["k"]])]
    dirk.begin_epoch(1)
    reference.assert_results_match(
        reference.run_step(reference.get_leaf("logits"), reference.get_leaf("q"))[0]
    )
    assert_matches(dirk.queue_targets[:6], reference.expected["target"])
    assert torch.equal(dirk.queue_candidates[:6], reference.candidate_mask)


@parametrize_cases("papi")
def test_papi_matches_reference(case):
    reference = ReferenceCase(case)
    papi = reference.build_algorithm("papi", embedding=4)
    reference.load_state(confidence=papi.weights, prototypes=papi.prototypes.centroids)
    papi.begin_epoch(4)
    papi.target_momentum.fill_(reference.hyperparameters["phi"])
    papi.prototype_momentum.fill_(reference.hyperparameters["prototype_momentum"])
    weak = torch.hstack([reference.get_leaf("logits"), reference["q"]])
    strong = torch.hstack([reference["logits_strong"], reference["q_strong"]])
    papi.net.outputs = [weak, strong, *reference.get_leaf("q_mix")]
    reference.assert_results_match(reference.run_step(weak, strong)[0])


@parametrize_cases("pico_plus")
def test_pico_plus_matches_reference(case):
    reference = ReferenceCase(case)
    options = {key: reference.hyperparameters[key] for key in ("knn_start", "neighbours")}
    pico_plus = reference.build_algorithm("pico_plus", embedding=4, **options)
    pico_plus.begin_epoch(reference.hyperparameters["epoch"])
    pico_plus.target_momentum.fill_(reference.hyperparameters["phi"])
    pico_plus.queue_is_reliable = reference["queue_reliable"].bool()
    state = {"reliable": pico_plus.is_reliable, "queue_labels": pico_plus.queue.labels}
    reference.load_state(
        confidence=pico_plus.weights, prototypes=pico_plus.prototypes.centroids, **state
    )
    query = torch.hstack([reference.get_leaf("logits"), reference.get_leaf("q")])
    pico_plus.net.outputs = [query, reference.get_leaf("logits_mix")]
    reference.assert_results_match(reference.run_step(query, reference["k"])[0])
    assert_matches(pico_plus.distances, reference.expected["distance"])
    pico_plus.begin_epoch(8)
    assert torch.equal(pico_plus.is_reliable, pico_plus.distances <= pico_plus.distances.median())


@parametrize_cases("alim")
def test_alim_matches_reference(case):
    reference = ReferenceCase(case)
    options = {
        "mode": reference.hyperparameters["mode"],
        "noise": reference.hyperparameters["noise_rate"],
    }
    alim = reference.build_algorithm("alim", embedding=4, start=1, **options)
    reference.load_state(confidence=alim.weights)
    alim.begin_epoch(1)
    alim.target_momentum.fill_(reference.hyperparameters["phi"])
    alim.non_candidate_weight.fill_(reference.hyperparameters["alim_lambda"])
    alim.prototypes.compute_similarity = lambda queries: 0.07 * reference["prototype_scores"].log()
    reference.run_step(*torch.ones(2, 6, 9, dtype=torch.float64, requires_grad=True))
    alim.end_epoch(1)
    reference.assert_results_match()
    assert_matches(alim.non_candidate_weight, reference.expected["lambda_next"])


@parametrize_cases("solar")
def test_solar_matches_reference(case):
    reference = ReferenceCase(case)
    solar = reference.build_algorithm("solar")
    solar.queue = reference["cost_queue"]
    reference.load_state(confidence=solar.weights, prior=solar.prior, cost_queue=solar.queue)
    solar.begin_epoch(30)
    # The reference mixes only the selected rows, and indexes them from 0.
    row_indices = torch.tensor(reference.expected["selected"])
    permutation = torch.arange(6).index_put(
        (row_indices,), row_indices[reference.inputs["mix_permutation"]]
    )

    def sample_mixup(row_count, among):
        assert torch.equal(among.nonzero()[:, 0], row_indices)
        return reference["mix_lambda"][None], permutation

    solar.mixup.draw = sample_mixup
    mixed = torch.zeros(6, 5, dtype=torch.float64).index_put(
        (row_indices,), reference.get_leaf("logits_mix")
    )
    solar.net.outputs = [reference.get_leaf("logits"), reference.get_leaf("logits_strong"), mixed]
    reference.assert_results_match(reference.run_step(mixed, mixed)[0])


def test_solar_moves_prior_toward_top_candidates():
    logits = as_float64([[9, 1, 0], [0, 1, 2]])
    task = Task(as_mask([[0, 1, 1], [1, 1, 0]]), MockNetwork, 10, 0, predict=lambda net: logits)
    solar = build_algorithm("solar", task)
    solar.end_epoch(0)
    assert_matches(solar.prior, [0.3, 0.4, 0.3])


def test_sinkhorn_rows_sum_to_one_with_infeasible_prior():
    plan = torch.tensor([[1e-24, 0, 0]] + [[1.0, 0, 0]] * 500 + [[1, 1e-24, 0]])
    assert_matches(run_sinkhorn(plan, torch.tensor([0, 0.5, 0.5])).sum(1), [1] * 502)


@parametrize_cases("fredis")
def test_fredis_matches_reference(case):
    reference = ReferenceCase(case)
    step_sizes = {
        "theta_step": reference.hyperparameters["inc"],
        "delta_step": reference.hyperparameters["dec"],
    }
    fredis = reference.build_algorithm(
        "fredis", times=reference.hyperparameters["times"], **step_sizes
    )
    state = {"theta": fredis.add_threshold, "delta": fredis.remove_threshold}
    reference.load_state(confidence=fredis.weights, working_set=fredis.corrected_mask, **state)
    fredis.net.outputs = [reference.get_leaf("logits"), reference["logits_after_step"]]
    loss, _ = reference.run_step(None)
    fredis.end_epoch(19)
    reference.assert_results_match(loss)


def test_fredis_limits_corrections_and_leaves_no_empty_set():
    candidate_mask = as_mask([[1, 0, 0]] * 4)
    fredis = build_algorithm("fredis", make_task(candidate_mask), interval=1, changes=1, times=5)
    logits = as_float64([[0, 5, 0]] * 3)
    batch = make_batch(candidate_mask[:3], logits)
    fredis.update(batch, {})
    fredis.end_epoch(0)
    assert sorted(fredis.corrected_mask.int().tolist()) == [[0, 1, 0], *[[1, 0, 0]] * 3]
    fredis.update(batch, {})
    assert torch.equal(fredis.weights[:3], fredis.corrected_mask[:3].double())


def test_mixup_permutation_stays_within_mask():
    torch.manual_seed(0)
    mask = torch.rand(50) < 0.5
    _, permutation = MixUp(1).draw(50, mask)
    assert torch.equal(mask[permutation], mask)
    assert sorted(permutation.tolist()) == list(range(50)) != permutation.tolist()
