"""The optional hooks: optimizers, metrics, features, row selection and the prediction network."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from utils import make_blobs, make_plan
from wsl_core import (
    Algorithm,
    InputError,
    Regularizer,
    Selection,
    Selector,
    TrainingError,
    compute_candidate_loss,
)
from wsl_core.data.input_store import InputStore
from wsl_core.experiment.checkpoint import deserialize_state, serialize_state
from wsl_core.learners.neural import acceleration
from wsl_core.learners.neural.engine import Engine
from wsl_core.learners.neural.prediction import predict_logits

ROW_COUNT, CLASS_COUNT, BATCH_SIZE, STEP_COUNT = 24, 3, 8, 3


def build_engine(algorithm, selector=None, regularizer=None, device="cpu", **training):
    """Build an engine from component classes, on a tiny dataset."""
    data = make_blobs(row_count=ROW_COUNT)
    config = make_plan(data=data, algo="cc", mlp={"width": 8}, precision="float32").config.neural
    defaults = {"epochs": 4, "warmup": 0, "batch_size": BATCH_SIZE, "schedule": "step"}

    def wrap_class(cls):
        spec = SimpleNamespace(load=lambda: cls, replayable=True)
        return cls and SimpleNamespace(name=cls.__name__, spec=spec, options=None)

    config = replace(
        config,
        algorithm=wrap_class(algorithm),
        selector=wrap_class(selector),
        regularizer=wrap_class(regularizer),
        training=replace(config.training, **defaults | training),
    )
    inputs = InputStore(data.train.inputs, torch.device(device))
    return Engine(config, inputs, torch.from_numpy(data.train.candidates))


def train_epochs(engine, epoch_count):
    for _ in range(epoch_count):
        engine.train_epoch()
    return engine


def create_subclass(base, **attributes):
    return type("Custom", (base,), attributes)


class Baseline(Algorithm):
    def loss(self, batch):
        return compute_candidate_loss(self.net(batch.x), batch.candidates)


class SelectNothing(Selector):
    def observe(self, predictions):
        self.predictions = predictions

    def select(self):
        return [Selection.nothing(self.task.candidates)] * self.peers


class LogitPenalty(Regularizer):
    def loss(self, net, batch):
        return net(batch.x).square().mean()


class WithOffsets(Baseline):
    """Adds two parameters whose gradient is always 1."""

    def __init__(self, task, options):
        super().__init__(task, options)
        self.first, self.second = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return super().loss(batch) + self.first + self.second


class ConfiguredAdam(Baseline):
    def configure_optimizers(self):
        self.optimizer = torch.optim.AdamW(self.net.head.parameters(), lr=0.01)
        return self.optimizer


class ManualAdam(Baseline):
    def __init__(self, task, options):
        super().__init__(task, options)
        self.optimizers = {"head": torch.optim.AdamW(self.net.head.parameters(), lr=0.01)}

    def update(self, batch, out):
        self.optimizers["head"].step()


def test_configured_optimizers_follow_the_schedule_relative_to_each_group():
    class Configured(WithOffsets):
        def configure_optimizers(self):
            groups = [{"params": [self.first]}, {"params": [self.second], "lr": 0.5}]
            self.optimizer = torch.optim.SGD(groups, lr=2)  # Also an attribute, but stepped once.
            return [self.optimizer]

    engine = build_engine(Configured)
    algorithm = engine.peers[0].algorithm
    initial_head = algorithm.net.head.weight.clone()
    train_epochs(engine, 4)
    multiplier_sum = STEP_COUNT * (1 + 1 + 0.1 + 0.01)
    assert algorithm.first.item() == pytest.approx(-2 * multiplier_sum)
    assert algorithm.second.item() == pytest.approx(-0.5 * multiplier_sum)
    assert not torch.equal(algorithm.net.head.weight, initial_head)


def test_manual_optimizer_receives_each_gradient_and_is_not_scheduled():
    class Manual(WithOffsets):
        def __init__(self, task, options):
            super().__init__(task, options)
            self.optimizer = torch.optim.SGD([self.first], lr=2)

        def update(self, batch, out):
            self.optimizer.step()

    algorithm = train_epochs(build_engine(Manual), 4).peers[0].algorithm
    assert algorithm.first.item() == -2 * 4 * STEP_COUNT
    assert algorithm.second.item() < 0


@pytest.mark.parametrize("algorithm", [ConfiguredAdam, ManualAdam])
def test_plugin_optimizers_resume_exactly(algorithm):
    uninterrupted = train_epochs(build_engine(algorithm), 3)
    checkpoint = serialize_state(uninterrupted.state_dict())
    resumed = build_engine(algorithm)
    resumed.load_state_dict(deserialize_state(checkpoint))
    states = [train_epochs(engine, 1).modules.state_dict() for engine in (resumed, uninterrupted)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", [ConfiguredAdam, ManualAdam])
def test_replay_rejects_plugin_optimizers(algorithm, monkeypatch):
    monkeypatch.setattr(acceleration, "check_replay", lambda config, device: None)
    with pytest.raises(InputError, match=r"its own AdamW\. Set replay=false"):
        build_engine(algorithm, replay=True)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda self: {"optimizer": torch.optim.SGD(self.parameters())}, "object of type dict"),
        (lambda self: torch.optim.SGD([nn.Parameter(torch.ones(1))]), "not in self.parameters"),
    ],
)
def test_invalid_result_of_configure_optimizers_is_rejected(hook, message):
    with pytest.raises(InputError, match=rf"Custom\.configure_optimizers returned .*{message}"):
        build_engine(create_subclass(Baseline, configure_optimizers=hook))


def test_optimizer_created_during_training_logs_one_warning(caplog):
    class Late(Baseline):
        def begin_epoch(self, epoch):
            self.optimizer = torch.optim.SGD(self.parameters())

    train_epochs(build_engine(Late), 2)
    assert caplog.text.count("created an optimizer (SGD) during training") == 1


class LoggingAlgorithm(Baseline):
    def __init__(self, task, options):
        super().__init__(task, options)
        self.step_count = nn.Buffer(torch.zeros(()))
        self.log_metric("constructor", 1)

    def begin_epoch(self, epoch):
        if epoch == 0:
            self.log_metric("first_epoch", True)

    def loss(self, batch):
        loss = super().loss(batch)
        self.log_metric("candidate_loss", loss)
        return {"loss": loss, "row_index": batch.index.float().mean(), "vector": batch.index}

    def update(self, batch, out):
        self.log_metric("step", self.step_count)
        self.step_count.add_(1)

    def end_epoch(self, epoch):
        return {"next_epoch": epoch + 1}


def test_metrics_are_averaged_over_calls_and_peers():
    class LoggingSelector(SelectNothing):
        def observe(self, predictions):
            self.log_metric("probability", predictions.mean())

    class LoggingRegularizer(Regularizer):
        def loss(self, net, batch):
            self.log_metric("rows", len(batch.index))
            return 0.0

    engine = build_engine(LoggingAlgorithm, LoggingSelector, LoggingRegularizer)
    engine.peers[1].algorithm.step_count.fill_(100)
    engine.train_epoch()
    assert engine.metrics["first_epoch"] == 1
    assert "constructor" not in engine.metrics
    mean_loss = engine.train_epoch()
    assert engine.metrics == pytest.approx(
        {
            "candidate_loss": mean_loss,
            "row_index": (ROW_COUNT - 1) / 2,
            "step": (4 + 104) / 2,
            "next_epoch": 2,
            "probability": 1 / CLASS_COUNT,
            "rows": BATCH_SIZE,
        }
    )


def test_log_metric_compiles_once():
    engine, expected = build_engine(LoggingAlgorithm), build_engine(LoggingAlgorithm)
    algorithm = engine.peers[0].algorithm
    for hook in ("loss", "update"):
        compiled = torch.compile(getattr(algorithm, hook), backend="eager", fullgraph=True)
        setattr(algorithm, hook, compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train_epochs(engine, 2)
    assert engine.metrics == pytest.approx(train_epochs(expected, 2).metrics)


def test_extract_features_returns_the_inputs_of_the_head():
    algorithm = build_engine(Baseline).peers[0].algorithm
    task, net = algorithm.task, algorithm.net
    features = task.extract_features(net)
    assert features.shape == (ROW_COUNT, net.head.in_features)
    assert net.training
    assert not features.requires_grad
    torch.testing.assert_close(net.head(features), task.predict(net))
    assert torch.equal(task.predict(net.features), features)
    for invalid in (net.backbone, copy.deepcopy(net).backbone, lambda x: net.features(x)):
        with pytest.raises(InputError, match=r"task\.extract_features\(net\)"):
            task.predict(invalid)
    with pytest.raises(InputError, match="expected a Network"):
        task.extract_features(net.backbone)


@pytest.mark.parametrize(
    ("selector_start", "expected_rows"), [(0, range(10)), (7, range(7, 10)), (12, range(10))]
)
def test_select_rows_restricts_the_batches(selector_start, expected_rows):
    class FirstRows(Baseline):
        def begin_epoch(self, epoch):
            self.row_mask, self.indices = torch.arange(ROW_COUNT) < 10, []

        def select_rows(self):
            return self.row_mask

        def update(self, batch, out):
            self.indices += batch.index.tolist()

    class LastRows(SelectNothing):
        def select(self):
            row_mask = torch.arange(ROW_COUNT) >= selector_start
            return [replace(selection, rows=row_mask) for selection in super().select()]

    indices = train_epochs(build_engine(FirstRows, LastRows), 1).peers[0].algorithm.indices
    assert len(indices) == ROW_COUNT
    assert set(indices) == set(expected_rows)


def update_teacher(teacher, student):
    for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
        average.lerp_(parameter, 0.2)


class MeanTeacher(Baseline):
    def __init__(self, task, options):
        super().__init__(task, options)
        self.prediction_net = copy.deepcopy(self.net).requires_grad_(False)

    def update(self, batch, out):
        update_teacher(self.prediction_net, self.net)


class FrozenNetTeacher(Algorithm):
    """The same method, written without `prediction_net`."""

    def __init__(self, task, options):
        super().__init__(task, options)
        self.student = copy.deepcopy(self.net)
        self.net.requires_grad_(False)

    def loss(self, batch):
        return compute_candidate_loss(self.student(batch.x), batch.candidates)

    def update(self, batch, out):
        update_teacher(self.net, self.student)


def test_prediction_net_is_evaluated_and_the_selector_observes_net():
    engine = train_epochs(build_engine(MeanTeacher, SelectNothing), 1)
    algorithm = engine.peers[0].algorithm
    student_logits = algorithm.task.predict(algorithm.net)
    teacher_logits = algorithm.task.predict(algorithm.prediction_net)
    assert not torch.allclose(student_logits, teacher_logits)
    assert engine.prediction_networks[0] is algorithm.prediction_net
    torch.testing.assert_close(
        predict_logits(engine.prediction_networks[0], engine.inputs), teacher_logits
    )
    torch.testing.assert_close(engine.selector.predictions[0], student_logits.softmax(1))


def test_regularizer_trains_the_student():
    def train_teacher(algorithm, regularizer):
        engine = train_epochs(build_engine(algorithm, regularizer=regularizer), 1)
        return engine.prediction_networks[0].head.weight

    regularized = train_teacher(MeanTeacher, LogitPenalty)
    assert torch.equal(regularized, train_teacher(FrozenNetTeacher, LogitPenalty))
    assert not torch.allclose(regularized, train_teacher(MeanTeacher, None))


def test_regularizer_rejects_an_ambiguous_student():
    class TwoStudents(FrozenNetTeacher):
        def __init__(self, task, options):
            super().__init__(task, options)
            self.other = task.network()

    build_engine(TwoStudents)
    with pytest.raises(InputError, match=r"2 trainable Networks \(student, other\)"):
        build_engine(TwoStudents, regularizer=LogitPenalty)


def test_prediction_net_must_be_a_network():
    class Wrapped(Baseline):
        def __init__(self, task, options):
            super().__init__(task, options)
            self.prediction_net = nn.Sequential(self.net)

    with pytest.raises(InputError, match=r"Wrapped\.prediction_net is .* Sequential"):
        build_engine(Wrapped)


def create_selector(**fields):
    """Return a selector class whose selections have `fields` replaced."""
    return create_subclass(
        SelectNothing,
        select=lambda self: [replace(Selection.nothing(self.task.candidates), **fields)] * 2,
    )


def create_returning(base, hook, result):
    """Return a subclass of `base` whose method `hook` returns `result`."""
    return create_subclass(base, **{hook: lambda self, *arguments: result})


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (
            create_returning(SelectNothing, "select", [None]),
            "length 1; expected a list of length 2",
        ),
        (create_returning(SelectNothing, "select", [None] * 2), "None at index 0"),
        (create_selector(candidates=torch.ones(24, 3)), "candidates is .*float32; .*torch.bool"),
        (create_selector(rows=torch.ones(5).bool()), r"rows is .*\(5,\).*; expected .*\(24,\)"),
        (create_selector(selected=None), "selected is None"),
        (create_selector(targets=torch.ones(24, 3).long()), "targets is .*int64; .*floating"),
        (create_selector(ratio=torch.ones(2)), r"ratio is .*\(2,\).*; expected a number"),
        (create_returning(LogitPenalty, "rows", torch.arange(24)), "rows .*int64; .*torch.bool"),
        (create_returning(LogitPenalty, "loss", torch.ones(8)), r"loss .*\(8,\).*shape \(\)"),
        (create_returning(LogitPenalty, "loss", None), "loss returned None"),
        (create_returning(Baseline, "select_rows", [0, 1]), "select_rows .*list of length 2"),
        (create_returning(Baseline, "select_rows", torch.zeros(24).bool()), "no True value"),
        (create_returning(Baseline, "end_epoch", 0.5), "end_epoch .*float; expected a dict"),
        (create_returning(Baseline, "end_epoch", {"a": torch.ones(2)}), r"'a' as .*\(2,\)"),
        (create_returning(Baseline, "loss", {"loss": torch.ones(()), "a": 1}), "int under 'a'"),
    ],
)
def test_invalid_hook_result_names_the_component_and_the_field(cls, message):
    components = {"algorithm": Baseline, cls.__mro__[2].__name__.lower(): cls}
    with pytest.raises(TrainingError, match=f"^Custom.*{message}"):
        build_engine(**components).train_epoch()


def test_tensor_ratio_is_converted_to_float():
    ratio = build_engine(Baseline, create_selector(ratio=torch.tensor(0.25))).selections[0].ratio
    assert (type(ratio), ratio) == (float, 0.25)


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (create_subclass(Selector, select=lambda self: None), "needs a method observe"),
        (create_subclass(Selector, observe=lambda self, _: None), "needs a method select"),
        (create_subclass(Selector, peers=0, select=print, observe=print), "peers is 0"),
        (create_subclass(Regularizer), r"needs a method loss\(self, net, batch\)"),
    ],
)
def test_incomplete_selector_or_regularizer_is_rejected(cls, message):
    with pytest.raises(InputError, match=message):
        build_engine(Baseline, **{cls.__base__.__name__.lower(): cls})


def test_unused_hooks_of_selectors_and_regularizers_log_warnings(caplog):
    selector = create_returning(SelectNothing, "end_epoch", None)
    build_engine(Baseline, selector, create_returning(LogitPenalty, "begin_epochs", None))
    assert "never calls Custom.end_epoch: a Selector has no such hook" in caplog.text
    assert "never calls Custom.begin_epochs. Did you mean begin_epoch?" in caplog.text
