"""Third-party plugins: loading from a file, installation, load errors and conformance checks."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import pytest

import wsl_core
from utils import run_training
from wsl_core import InputError, check_algorithm, diagnose
from wsl_core.authoring import check_context
from wsl_core.plugins.registry import SPEC_CATEGORIES, get_registry
from wsl_core.plugins.specs import AlgorithmSpec

SMALL_MLP = {"backbone": "mlp", "mlp": {"width": 32}}
ALGORITHM_TEMPLATE = """
import random
import torch
from wsl_core import Algorithm, cross_entropy, restrict

class Mine(Algorithm):
    steps = scale = 1

    def begin_epoch(self, epoch):
        self.scale = 1 + epoch / 10

    def update(self, batch, out):
        self.steps += 1

    def loss(self, batch):
        logits, sets = self.net(batch.x), batch.candidates
        base_loss = cross_entropy(logits, restrict(logits.detach(), sets))
        return {}
"""


def write_algorithm(expression="base_loss"):
    """Write an algorithm whose loss returns `expression`, and return its file reference."""
    Path("mine.py").write_text(ALGORITHM_TEMPLATE.format(expression))
    return "mine.py:Mine"


def test_edited_file_creates_a_new_run_and_a_separate_report_row():
    first = run_training(algo=write_algorithm(), selector="cross", regularizer="comix")
    second = run_training(
        algo=write_algorithm("base_loss / 2"), selector="cross", regularizer="comix"
    )
    assert first.folder != second.folder
    assert len(wsl_core.load_report("runs").tables[0].rows) == 2
    with pytest.raises(InputError, match="its code changed since"):
        run_training(
            algo=write_algorithm(), selector="cross", regularizer="comix", out=second.folder
        )


def test_edited_sibling_module_creates_a_new_run():
    Path("mine.py").write_text("import sibling_module\n" + ALGORITHM_TEMPLATE.format("base_loss"))
    run_directories = set()
    for source in ("x = 1", "x = 2"):
        Path("sibling_module.py").write_text(source)
        run_directories.add(run_training(algo="mine.py:Mine").folder)
    assert len(run_directories) == 2


def test_reading_a_run_never_executes_its_algorithm_file(wsl):
    directory = run_training(algo=write_algorithm()).folder
    Path("mine.py").write_text("open('executed', 'w')")
    Path("new.csv").write_text("x0,x1,x2,x3,x4,x5\n1,2,3,4,5,6\n")
    for command in (f"predict {directory} new.csv", f"labels {directory}", f"report {directory}"):
        assert wsl(command).exit_code == 0
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("source", "algo", "message"),
    [
        (ALGORITHM_TEMPLATE, "mine.py", "names no class"),
        (ALGORITHM_TEMPLATE, "mine.py:Mien", "Did you mean Mine"),
        (ALGORITHM_TEMPLATE, "other.py:Mine", "Cannot read other.py"),
        ("\nimport nothing_here", "mine.py:Mine", "mine.py, line 2: ModuleNotFoundError"),
        ("import sys\nsys.exit(0)", "mine.py:Mine", "line 2: SystemExit"),
        ("def (", "mine.py:Mine", "SyntaxError.*line 1"),
        (ALGORITHM_TEMPLATE + "\n    views = ('week',)", "mine.py:Mine", "Unknown view 'week'"),
        (ALGORITHM_TEMPLATE + "\n    class Options: x = 1", "mine.py:Mine", "must be a dataclass"),
    ],
)
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_invalid_file_error_names_the_cause(source, algo, message):
    Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        run_training(algo=algo)


@pytest.mark.parametrize(
    ("check", "loss", "message"),
    [
        ("learns", "cross_entropy(logits, sets.roll(1, 0).float())", "batch.index"),
        ("steps", "base_loss.nonsense()", r"AttributeError.*mine.py, line 18"),
        ("finite", "-(logits.softmax(1) * sets).sum(1).log().mean()", "logits of ±1e4"),
        ("finite", "base_loss / (~sets).sum()", "sets of every label"),
        ("finite", "base_loss / (sets.sum() - len(sets))", "sets of one label"),
        ("deterministic", "base_loss * random.random()", "torch.rand"),
        ("resumes", "base_loss + logits.square().mean() / self.steps", r"Mine\.steps.*nn\.Buffer"),
        ("compiles", "base_loss * self.scale", "Mine.loss is recompiled"),
        ("compiles", "base_loss if base_loss > 1 else 2 * base_loss", "torch.where"),
    ],
)
def test_each_check_detects_its_algorithm_defect(check, loss, message):
    with pytest.raises(AssertionError, match=f"{check}: .*{message}"):
        check_algorithm(
            write_algorithm(loss), ["learns" if check == "steps" else check], **SMALL_MLP
        )


@pytest.mark.parametrize("algo", ["crosel", "pico", "cross", "comix"])
def test_builtin_component_passes_the_quick_checks(monkeypatch, algo):
    monkeypatch.setattr(check_context, "SMALL_RUN_ROW_COUNT", 32)
    assert all(finding.passed for finding in diagnose(algo, ["finite", "resumes"]))


COMPONENT_TEMPLATE = """
import random
import torch
from torch import nn
from wsl_core import Regularizer, Selection, Selector

class Confident(Selector):
    peers, count = 1, 0

    def __init__(self, task, options):
        super().__init__(task, options)
        self.scores = nn.Buffer(torch.zeros(task.candidates.shape))
        self.epoch = nn.Buffer(torch.tensor(0))
        self.prior = torch.ones(task.num_classes)

    def observe(self, predictions):
        self.scores.copy_(predictions[0])
        self.epoch += 1
        self.count += 1

    def select(self):
        sets, scores, targets = self.task.candidates, self.scores, None
        {selector}
        scores = scores.masked_fill(~sets, -9)
        best = scores == scores.max(1, keepdim=True).values
        rows = torch.ones_like(sets[:, 0])
        return [Selection(rows, best, rows, 1.0, targets)]

class Penalty(Regularizer):
    views, count = ("weak",), 0

    def __init__(self, task, options):
        super().__init__(task, options)
        self.prior = torch.ones(task.num_classes)

    def begin_epoch(self, epoch, selection):
        self.count += 1

    def loss(self, net, batch):
        logits = net(batch.x)
        {regularizer}
        return 0.01 * logits.square().mean()

class NoRows(Penalty):
    def rows(self, selection):
        return selection.selected
"""


def write_component(class_name, statement="pass"):
    """Insert `statement` in `Confident.select` and `Penalty.loss`, and return a file reference."""
    Path("own.py").write_text(COMPONENT_TEMPLATE.format(selector=statement, regularizer=statement))
    return f"own.py:{class_name}"


@pytest.mark.parametrize(
    ("class_name", "check", "statement", "message"),
    [
        ("Confident", "steps", "return None", "no selection"),
        ("Confident", "steps", "scores.nonsense()", r"AttributeError.*own.py, line 23"),
        ("Confident", "learns", "scores = -scores", "most probable label"),
        ("Confident", "finite", "self.scores /= (~sets).sum()", "every label.*Confident.scores"),
        (
            "Confident",
            "deterministic",
            "scores = scores[random.sample(range(96), 96)]",
            "same seed",
        ),
        ("Confident", "resumes", "scores = scores.roll(self.count, 1)", r"Confident\.count"),
        (
            "Confident",
            "compiles",
            "targets = (sets.double() if self.epoch % 2 else sets) / sets.sum(1, True)",
            "recompiled",
        ),
        ("Confident", "device", "scores = scores * self.prior", "prior stays on the CPU"),
        ("Penalty", "steps", "logits = logits.detach()", "no gradient"),
        ("NoRows", "steps", "pass", "never called"),
        ("Penalty", "learns", "return 50 * logits.softmax(1)[batch.candidates].mean()", "sign"),
        ("Penalty", "finite", "logits = logits.softmax(1).log()", "logits of ±1e4"),
        ("Penalty", "deterministic", "logits = logits * random.random()", "same seed"),
        ("Penalty", "resumes", "logits = logits * self.count", r"Penalty\.count"),
        ("Penalty", "compiles", "logits = logits * self.count", "recompiled"),
        ("Penalty", "device", "logits = logits * self.prior", "prior stays on the CPU"),
    ],
)
def test_each_check_detects_its_selector_or_regularizer_defect(
    class_name, check, statement, message
):
    checks = ["learns" if check == "steps" else check]
    (finding,) = diagnose(write_component(class_name, statement), checks, **SMALL_MLP)
    assert (finding.check, finding.passed) == (check, False)
    assert class_name in finding.message
    assert re.search(message, finding.message)


def test_checks_train_past_the_start_of_a_late_selector():
    statement = "if self.epoch < 9: return None\n        if self.epoch > 10: scores * self.prior"
    (finding,) = diagnose(write_component("Confident", statement), ["device"])
    assert (finding.check, finding.passed) == ("device", False)


def test_compiles_check_accepts_soft_targets_after_the_warmup():
    check_algorithm(
        write_component("Confident", "targets = sets / sets.sum(1, True)"), ["compiles"]
    )


@pytest.mark.parametrize(
    ("name", "message"), [("comics", "Did you mean comix"), ("zzz", "Unknown algorithm")]
)
def test_check_rejects_an_unknown_component(wsl, name, message):
    result = wsl("plugin check", name)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("topic", "class_name"), [("selectors", "Confident"), ("regularizers", "Penalty")]
)
def test_list_describes_a_component_in_a_file(wsl, topic, class_name):
    reference = write_component(class_name)
    output = wsl("list --json", reference).stdout
    assert [entry["name"] for entry in json.loads(output)] == [class_name.lower()]
    assert wsl("list --json", topic, reference).stdout == output
    assert wsl("list algorithms", reference).exit_code == 2


def format_algorithm_hook(name, fields="", target="wsl_baselines.cc:CC"):
    spec = f"AlgorithmSpec(name='{name}', summary='', target='{target}', {fields})"
    return f"@hookimpl\ndef wsl_algorithms(): return [{spec}]"


@pytest.mark.parametrize(
    ("loss", "update", "message"),
    [
        ("base_loss * (2 if self.scale > 1.25 else 1)", "pass", "loss is recompiled"),
        ("base_loss", "self.steps += 1", "update is recompiled"),
        ("base_loss", "out['loss'].item()", "update reads a tensor's value"),
        (
            "base_loss",
            "torch.eye(99)[batch.index, batch.index] = 1",
            "update creates a tensor from Py",
        ),
        ("base_loss * torch.tensor([2.0]).sum()", "pass", "loss creates a tensor from Python data"),
        ("base_loss + logits[sets].mean()", "pass", "loss creates a tensor whose shape depends"),
        ("base_loss + logits[torch.randperm(4)].mean()", "pass", "loss calls torch.randperm"),
    ],
)
def test_compiles_check_rejects_an_uncapturable_replayable_step(
    install_plugin, loss, update, message
):
    source = ALGORITHM_TEMPLATE.format(loss).replace("self.steps += 1", update)
    install_plugin(source + format_algorithm_hook("new", "replayable=True", "external:Mine"))
    with pytest.raises(AssertionError, match=message):
        check_algorithm("new", ["compiles"])


def test_example_plugin_passes_the_device_check(install_plugin, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/plugin/src")
    install_plugin("from wsl_example import *")
    (finding,) = diagnose("averaged", ["device"], selector="margin", regularizer="agreement")
    assert finding.passed, finding.message


@pytest.mark.parametrize("kind", ["algorithm", "selector", "regularizer"])
def test_new_plugin_passes_its_generated_test(kind, install_plugin, wsl, monkeypatch):
    assert wsl(f"plugin new new-{kind} --kind {kind}").exit_code == 0
    package_directory = Path(f"new-{kind}").resolve()
    monkeypatch.syspath_prepend(package_directory / "src")
    install_plugin(f"from wsl_new_{kind} import *")
    assert (
        get_registry()
        .find_spec(SPEC_CATEGORIES[f"{kind}s"], f"new_{kind}")
        .load()
        .__name__.endswith(kind.title())
    )
    # The default convolutional backbone would make the `learns` check slow.
    monkeypatch.setattr(wsl_core, "check_algorithm", partial(check_algorithm, **SMALL_MLP))
    monkeypatch.setattr(check_context, "SMALL_RUN_ROW_COUNT", 32)
    tests = runpy.run_path(package_directory / f"tests/test_{kind}.py")
    tests[f"test_{kind}_passes_the_plugin_checks"]()


def test_new_plugin_rejects_an_unknown_kind():
    with pytest.raises(InputError, match="Did you mean selector"):
        wsl_core.new_plugin("sharp", kind="selecter")


def test_algorithms_are_listed_by_setting(install_plugin, wsl):
    install_plugin(format_algorithm_hook("new", "setting='bags'"))
    groups = [group.split() for group in wsl("list algorithms").stdout.split("Algorithms for ")]
    assert groups[1][:3] == ["partial", "labels", "crosel"]
    assert "crosel" in groups[1]
    assert ["bags", "new"] in groups
    assert "lws.beta  1.0, 2.0" in wsl("list algorithms lws").stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nothing_here", "No module named 'nothing_here'"),
        ("raise SystemExit", "failed to load"),
        ("@hookimpl\ndef wsl_algorithm(): return []", "Did you mean wsl_algorithms"),
        ("def wsl_algorithms(): return []", "lacks the @hookimpl"),
        ("@hookimpl\ndef wsl_algorithms(extra): return []", "extra"),
        ("@hookimpl\ndef wsl_algorithms(): return 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef wsl_algorithms(): pass", "must return a list of AlgorithmSpec"),
        (format_algorithm_hook("x", "options=int"), "must be a dataclass"),
        (format_algorithm_hook("proden"), "baselines provides the algorithm 'proden' too"),
        ("", "implements no hook"),
    ],
)
def test_broken_plugin_is_reported_and_other_plugins_work(install_plugin, wsl, source, message):
    install_plugin(source)
    (entry,) = json.loads(wsl("list plugins external --json").stdout)
    assert message in entry["faults"][0]
    assert "Error:" in wsl("list plugins").stdout
    assert wsl("list").exit_code == 0
    assert run_training(algo="cc", epochs=1).status == "done"


def test_component_name_conflict_is_an_error(install_plugin):
    install_plugin(format_algorithm_hook("proden"))
    with pytest.raises(
        InputError, match=r"baselines .* and external \(external 2.5\) both provide"
    ):
        run_training(algo="proden")


def test_plugin_with_a_duplicate_name_is_not_loaded(install_plugin):
    install_plugin(format_algorithm_hook("new"), name="crosel")
    with pytest.raises(InputError, match="wsl list plugins"):
        run_training(algo="new")
    assert run_training(algo="crosel").status == "done"


def test_run_records_its_plugins(install_plugin):
    install_plugin(format_algorithm_hook("new"))
    plugins = {
        algo: json.loads(Path(run_training(algo=algo).folder, "config.json").read_text())["plugins"]
        for algo in ("new", "cc")
    }
    assert plugins["new"]["external"] == "external 2.5"
    assert set(plugins["cc"]) == {"baselines", "backbones", "recipes"}


def test_tracker_cannot_modify_a_record_or_stop_the_run(install_plugin, caplog):
    install_plugin("@hookimpl\ndef wsl_epoch_end(record): record['test_accuracy'] = 2")
    assert run_training().test_accuracy <= 1
    assert caplog.text.count("external stops tracking") == 1


def test_pluggy_wrappers_and_specnames_are_supported(install_plugin):
    second = format_algorithm_hook("two").replace(
        "@hookimpl", "@hookimpl(specname='wsl_algorithms')"
    )
    install_plugin(
        f"{format_algorithm_hook('one')}\n{second.replace('def wsl_algorithms', 'def more')}\n"
        "@hookimpl(wrapper=True)\n"
        "def wsl_epoch_end(folder):\n    (folder / 'seen').touch()\n    return (yield)"
    )
    assert get_registry().find_spec(AlgorithmSpec, "one")
    assert Path(run_training(algo="two", epochs=1).folder, "seen").exists()


def test_tensorboard_logs_every_epoch(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.delenv("WSL_TENSORBOARD")
    result = run_training(out="run")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("test_accuracy")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert events[-1].value == pytest.approx(result.test_accuracy)


@pytest.mark.parametrize("name", ["crosel", "core", "none", "../up", "1st", "taken"])
def test_new_plugin_rejects_a_used_or_invalid_name(wsl, name):
    Path("taken").mkdir()
    assert wsl("plugin new", name).exit_code == 2
    assert [path.name for path in Path().rglob("*")] == ["taken"]
