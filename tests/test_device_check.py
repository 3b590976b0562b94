"""The `device` check of `wsl plugin check`, which needs neither a GPU nor a CUDA build of torch."""

from pathlib import Path

import pytest

from wsl_core import diagnose
from wsl_core.authoring import check_context, checks
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

PLUGIN_TEMPLATE = """
import copy
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from wsl_core import Algorithm

class Plugin(Algorithm):
    def __init__(self, task, options):
        super().__init__(task, options)
        self.prior = torch.ones(task.num_classes)
        self.heads = [nn.Linear(10, 10)]
        self.weights = nn.Buffer(torch.ones(task.num_classes))
        self.embedding = nn.Embedding(task.num_rows, 10)
        {init}

    def loss(self, batch):
        logits = self.net(batch.x)
        {loss}
        return {{"loss": (logits * self.weights).square().mean(), "logits": logits}}

    def update(self, batch, out):
        {update}

    def begin_epoch(self, epoch):
        {begin_epoch}

    def end_epoch(self, epoch):
        {end_epoch}

    def late_parts(self):
        return {{"The late part": 50}}
"""
HOOKS = ("init", "loss", "update", "begin_epoch", "end_epoch")


@pytest.fixture(autouse=True)
def one_step_per_epoch(monkeypatch):
    monkeypatch.setattr(check_context, "SMALL_RUN_ROW_COUNT", check_context.SMALL_RUN["batch_size"])


def run_device_check(hook, statement):
    """Return the finding for a plugin with `statement` in `hook`, and that statement's location."""
    source = PLUGIN_TEMPLATE.format_map(dict.fromkeys(HOOKS, "pass") | {hook: statement})
    Path("plugin.py").write_text(source)
    (finding,) = diagnose("plugin.py:Plugin", ["device"])
    assert finding.check == "device", finding.message
    line_number = [line.strip() for line in source.splitlines()].index(statement) + 1
    return finding, f"plugin.py, line {line_number})"


@pytest.mark.parametrize(
    ("hook", "statement", "message"),
    [
        ("loss", "logits = logits + self.prior.log()", "Plugin.prior stays on the CPU"),
        ("loss", "logits = self.heads[0](logits)", "Plugin.heads stays on the CPU"),
        ("loss", "logits @ torch.eye(10)", "created on the CPU"),
        ("loss", "logits * torch.ones(1)", "created on the CPU"),
        ("loss", "logits.argmax(1)[:, None] == torch.arange(10)", "created on the CPU"),
        ("loss", "logits + torch.tensor([1.0] * 10)", "created on the CPU"),
        ("loss", "logits + torch.from_numpy(np.ones(10))", "created on the CPU"),
        ("loss", "logits + logits.cpu()", "created on the CPU"),
        ("loss", "logits + logits.type(torch.FloatTensor)", "created on the CPU"),
        ("loss", "torch.eye(10)[logits.argmax(1)]", "index combines"),
        ("loss", "logits.gather(1, torch.zeros(32, 1).long())", "gather combines"),
        ("loss", "F.cross_entropy(logits, torch.zeros(32).long())", "created on the CPU"),
        ("loss", "torch.stack([logits.sum(), torch.tensor(1.0)])", "stack combines"),
        ("loss", "total = torch.zeros(()); total += logits.sum()", "add_ combines"),
        ("loss", "logits.detach().numpy()", "Call .cpu()"),
        ("update", "np.argmax(np.asarray(out['logits']))", "Call .cpu()"),
        ("update", "self.prior += out['logits'].mean(0)", "Plugin.prior stays on the CPU"),
        ("update", "self.weights[batch.index[:2] % 10] = torch.ones(2)", "index_put_ combines"),
        ("init", "task.candidates * torch.ones(10)", "created on the CPU"),
        ("begin_epoch", "self.weights = torch.ones(10)", "created on the CPU"),
        ("end_epoch", "self.task.predict(self.net) * self.prior", "Plugin.prior stays on the CPU"),
        ("end_epoch", "epoch >= 50 and self.weights.numpy()", "Call .cpu()"),
    ],
)
def test_device_mismatch_fails_with_its_location(hook, statement, message):
    finding, location = run_device_check(hook, statement)
    assert not finding.passed
    assert message in finding.message
    assert location in finding.message


@pytest.mark.parametrize(
    ("hook", "statement"),
    [
        ("loss", "logits = logits * torch.tensor(2.0) + self.prior.sum() + self.prior[0]"),
        ("loss", "logits = logits * torch.distributions.Beta(1.0, 1.0).sample()"),
        ("loss", "logits = logits[torch.randperm(32)][:, [0] * 10][np.arange(32)]"),
        ("loss", "logits[torch.arange(2)] = 0; logits[torch.rand(32) > 0.5] = 1"),
        ("loss", "logits[0] = self.prior; logits[torch.arange(2), torch.arange(2)] = 1"),
        ("loss", "logits + self.prior.to(logits) + self.prior.type_as(logits)"),
        ("loss", "logits + self.prior.to(logits.device); self.prior.numpy()"),
        ("loss", "logits + (self.prior.cuda() if logits.is_cuda else self.prior)"),
        ("loss", "logits @ torch.eye(10, device=logits.device) + logits.new_tensor([1.0])"),
        ("loss", "logits + torch.as_tensor(self.prior, device=logits.device)"),
        ("loss", "logits + F.one_hot(logits.argmax(1), 10) + torch.where(logits > 0, 1.0, 0.0)"),
        ("loss", "logits = (logits.cpu() * self.prior).to(logits.device)"),
        ("loss", "logits + torch.distributions.Normal(logits, 1.0).sample()"),
        ("loss", "logits + torch.autograd.grad(logits.sum(), logits, create_graph=True)[0]"),
        ("loss", "logits = torch.vmap(torch.sin)(logits) + self.embedding(batch.index)"),
        ("loss", "logits + logits.detach().to_sparse().to_dense()"),
        ("loss", "nn.utils.rnn.pack_padded_sequence(logits[:, :2], torch.tensor([32, 5]))"),
        ("loss", "F.ctc_loss(logits[:, None], torch.ones(1, 2).long(), [32], [2])"),
        ("update", "out['logits'].cpu().numpy(); out['logits'].numpy(force=True)"),
        ("update", "self.prior.copy_(out['logits'][0]); self.prior[[0, 1]] = out['loss']"),
        ("update", "torch.tensor([out['loss'], out['loss']]).numpy(); self.prior.numpy()"),
        ("init", "self.weights.copy_(task.candidates.any(0)); self.copy = copy.deepcopy(self.net)"),
        ("end_epoch", "self.task.predict(copy.deepcopy(self.net)) * self.weights"),
    ],
)
def test_valid_device_usage_passes(monkeypatch, hook, statement):
    monkeypatch.setattr(check_context.CheckContext, "epoch_count", 1)  # Calls every hook.
    finding, _ = run_device_check(hook, statement)
    assert finding.passed, finding.message


@pytest.mark.parametrize("algo", [spec.name for spec in get_registry().list_specs(AlgorithmSpec)])
def test_builtin_algorithm_passes(algo):
    (finding,) = diagnose(algo, ["device"])
    assert finding.passed, finding.message


def test_command_exits_with_1_and_names_the_attribute(wsl, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", {"device": checks.CHECKS["device"]})
    run_device_check("loss", "logits = logits + self.prior.log()")
    result = wsl("plugin check plugin.py:Plugin")
    assert result.exit_code == 1
    assert result.stdout.startswith("FAIL  device         Plugin.prior stays on the CPU")
