"""Each common mistake in a new algorithm produces one message that names the fix."""

from pathlib import Path

import pytest

RUN_COMMAND = "run --algo mine.py:Mine --q 0.3 --backbone mlp --epochs 1"
LOSS_PREFIX = "def loss(self, batch): return self.net(batch.x)"


def write_plugin(*methods):
    header = "import torch\nfrom wsl_core import Algorithm\nclass Mine(Algorithm):"
    Path("mine.py").write_text("\n    ".join([header, *methods]))


@pytest.mark.parametrize(
    ("methods", "hint"),
    [
        ([f"{LOSS_PREFIX}.sum(1)"], "as .mean() gives"),
        (["def loss(self, batch): self.net(batch.x)"], "returned no tensor"),
        (["def loss(self, batch): return {'total': self.net(batch.x).sum()}"], "no tensor"),
        ([f"{LOSS_PREFIX}.detach().sum()"], "has no gradient"),
        (["def los(self, batch): pass"], "needs a method loss"),
        (["def __init__(self, task, options): pass", LOSS_PREFIX], "super().__init__"),
        (["def __init__(self, task, options): self.net = task.network()", LOSS_PREFIX], "super()"),
    ],
)
def test_mistake_is_reported_once(methods, hint, wsl):
    write_plugin(*methods)
    assert hint in wsl(RUN_COMMAND).stderr.splitlines()[-1]
    check_result = wsl("plugin check mine.py:Mine")
    assert (check_result.exit_code, check_result.stdout.count("\n")) == (1, 1)
    assert hint in check_result.stdout


def test_misspelled_hook_logs_a_warning(wsl):
    write_plugin(
        f"{LOSS_PREFIX}.square().mean()", "def updates(self): pass", "def on_epoch_end(self): pass"
    )
    stderr = wsl(RUN_COMMAND).stderr
    assert "never calls Mine.updates. Did you mean update?" in stderr
    assert "never calls Mine.on_epoch_end. Did you mean end_epoch?" in stderr


def test_traceback_starts_in_the_plugin_file(wsl):
    write_plugin(f"{LOSS_PREFIX}.sum() + missing")
    result = wsl(RUN_COMMAND)
    assert (result.exit_code, result.stderr.count('File "')) == (1, 1)
    assert 'mine.py", line 4' in result.stderr


def test_valid_but_unusual_code_logs_no_warning(wsl):
    constructor = "def __init__(self, *a): super().__init__(*a); self.loss = self.custom_loss"
    loss_method = "def custom_loss(self, batch): return self.update_q(batch).square().mean()"
    write_plugin(constructor, loss_method, "def update_q(self, batch): return self.net(batch.x)")
    result = wsl(RUN_COMMAND)
    assert (result.exit_code, "never calls" in result.stderr) == (0, False)
