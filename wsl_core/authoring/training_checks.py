"""The `steps` and `learns` checks."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from wsl_core.authoring.check_context import DATASET, WARMUP_EPOCHS, CheckContext, CheckFailure
from wsl_core.errors import InputError
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.experiment.runner import execute_run
from wsl_core.inference.serialization import load_model
from wsl_core.learners.neural.engine import Engine
from wsl_core.monitor import Monitor
from wsl_core.storage.run_directory import RunDirectory

MAX_START_EPOCH = 30
"""A selector or regularizer must become active within this many epochs."""
LEARNING_EPOCHS, MIN_ACCURACY = 10, 0.75
LEARNING_HINTS = {
    "algorithms": (
        "Check the sign of {0}.loss, that it reads batch.candidates, that its gradient reaches "
        "self.net, and that per-example state is indexed with batch.index."
    ),
    "selectors": "Check that {0}.select narrows a candidate set only to its most probable label.",
    "regularizers": "Check the sign and the weight of {0}.loss.",
}


def check_training_steps(context: CheckContext) -> str:
    """Train an algorithm for one epoch, or a selector or regularizer until it is active.

    Sets `context.start_epoch`, so that the other checks train past that epoch.
    """
    if context.is_hosted:
        engine = Pipeline(context.create_small_plan(epochs=MAX_START_EPOCH)).engine
        train = (
            _train_until_selected if context.category == "selectors" else _train_until_regularized
        )
        context.start_epoch = max(WARMUP_EPOCHS, train(engine, context.class_name))
    else:
        Pipeline(context.create_small_plan()).engine.train_epoch()
    return "Training steps raise no error."


def _train_until_selected(engine: Engine, class_name: str) -> int:
    """Train through the first epoch that uses a selection, and return that epoch's index."""
    for epoch in range(engine.training.epochs):
        has_selection = engine.selections is not None
        engine.train_epoch()
        if has_selection:
            return epoch
    raise CheckFailure(
        f"{class_name}.select gave no selection in {engine.training.epochs} epochs, so it cannot "
        "be checked. If it starts later, lower its start epoch or raise epochs with --set."
    )


def _train_until_regularized(engine: Engine, class_name: str) -> int:
    """Train until the regularizer's loss has a gradient, and return that epoch's index."""
    regularizer: Any = engine.peers[0].regularizer
    compute_loss, has_gradient = regularizer.loss, []

    def record_loss(*args: Any) -> Any:
        loss = compute_loss(*args)
        has_gradient.append(isinstance(loss, Tensor) and loss.requires_grad)
        return loss

    regularizer.loss = record_loss
    for epoch in range(engine.training.epochs):
        engine.train_epoch()
        if any(has_gradient):
            return epoch
    if has_gradient:
        raise CheckFailure(
            f"{class_name}.loss had no gradient in {engine.training.epochs} epochs. Compute it "
            "from its net argument, and detach only the targets."
        )
    raise CheckFailure(
        f"{class_name}.loss was never called in {engine.training.epochs} epochs, because "
        f"{class_name}.rows returned no rows. If it needs selected rows, add --set selector=cross."
    )


def check_learning(context: CheckContext) -> str:
    """Train on all of `DATASET`, and require `MIN_ACCURACY` and a loadable model."""
    defaults = {"epochs": LEARNING_EPOCHS, "score_every": 0}
    if context.is_hosted:
        start_delay = context.start_epoch - WARMUP_EPOCHS
        defaults |= {"epochs": LEARNING_EPOCHS + start_delay, "warmup": WARMUP_EPOCHS}
    plan = context.create_plan(defaults)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        accuracy = execute_run(plan, RunDirectory(Path(directory)), Monitor()).test_accuracy or 0
        try:
            load_model(directory)
        except InputError:
            raise CheckFailure(
                "The saved model does not load. Leave self.net as task.network() built it, and "
                "store additional layers in separate attributes."
            ) from None
    baseline = (1 / plan.problem.candidate_mask.sum(1)).mean()
    message = f"Accuracy is {accuracy:.1%} on {DATASET}; a random candidate scores {baseline:.0%}."
    if accuracy < MIN_ACCURACY:
        hint = LEARNING_HINTS[context.category].format(context.class_name)
        raise CheckFailure(f"{message} At least {MIN_ACCURACY:.0%} is required. {hint}")
    return message
