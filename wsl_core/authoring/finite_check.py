"""The `finite` check: extreme inputs must produce no NaN or infinity."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wsl_core.authoring.check_context import CheckContext, CheckFailure
from wsl_core.errors import DivergenceError
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural.engine import Engine

EXTREME_LOGITS = "logits of ±1e4"
SINGLETON_SETS = "candidate sets of one label"
FULL_SETS = "candidate sets of every label"
NEGLIGIBLE_LR = 1e-20
"""Keeps the weights constant, so that large but finite gradients cause no overflow."""


class _NonFiniteError(Exception):
    """The message names the tensor that contains NaN or infinity."""


def check_finite_values(context: CheckContext) -> str:
    """Train on each extreme case in each precision, and require finite values throughout."""
    for precision in ("float32", "bfloat16"):
        for case in (EXTREME_LOGITS, SINGLETON_SETS, FULL_SETS):
            try:
                _train_with_finite_checks(_build_extreme_engine(context, case, precision))
            except _NonFiniteError as error:
                raise CheckFailure(
                    f"On {case} in {precision}, {error} is not finite. Use log_softmax, logsumexp "
                    "or restrict instead of a log or a ratio of probabilities, and clamp any "
                    "count that is a divisor."
                ) from None
    return "All values are finite on extreme logits, and on sets of one and of every label."


def _build_extreme_engine(context: CheckContext, case: str, precision: str) -> Engine:
    """Build an engine with the extreme logits or candidate sets that `case` names."""
    plan = context.create_small_plan(precision=precision, lr=NEGLIGIBLE_LR)
    candidate_mask = plan.problem.candidate_mask
    if case == SINGLETON_SETS:
        candidate_mask &= candidate_mask.cumsum(1) == 1
    elif case == FULL_SETS:
        candidate_mask.fill(True)
    engine = Pipeline(plan).engine
    if case == EXTREME_LOGITS:
        for peer in engine.peers:
            bias = peer.algorithm.net.head.bias.data
            bias.copy_(1e4 * (torch.arange(len(bias)) % 3 - 1))
    return engine


def _train_with_finite_checks(engine: Engine) -> None:
    """Train every epoch, and raise _NonFiniteError at a non-finite loss, gradient or state."""
    peer = engine.peers[0]
    for component in filter(None, (peer.algorithm, peer.regularizer)):
        _instrument_loss(component, engine)
    for name, parameter in peer.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(partial(_require_finite, f"the gradient of {name}"))
    for epoch in range(engine.training.epochs):
        try:
            engine.train_epoch()
        except DivergenceError:  # The loss may be very large here, provided that it is finite.
            engine.load_state_dict(engine.state_dict() | {"epoch": epoch + 1})
        _require_finite_state(engine)


def _instrument_loss(component: Any, engine: Engine) -> None:
    """Make each call of `component.loss` check the engine's state, and then its own result."""
    compute_loss = component.loss

    def compute_finite_loss(*args: Any) -> Any:
        _require_finite_state(engine)
        output = compute_loss(*args)
        loss = output["loss"] if isinstance(output, dict) else output
        _require_finite(f"the result of {type(component).__name__}.loss", loss)
        return output

    component.loss = compute_finite_loss


def _require_finite_state(engine: Engine) -> None:
    """Check the buffers of the first peer's components and of the selector, and the selections."""
    components: list[nn.Module | None] = [engine.selector, *engine.peers[0].children()]
    for component in filter(None, components):
        for name, buffer in component.named_buffers():
            _require_finite(f"the buffer {type(component).__name__}.{name}", buffer)
    for selection in engine.selections or ():
        for name in ("targets", "ratio"):
            description = f"Selection.{name} from {type(engine.selector).__name__}.select"
            _require_finite(description, getattr(selection, name))


def _require_finite(description: str, value: Tensor | float | None) -> None:
    if value is not None and not torch.as_tensor(value).isfinite().all():
        raise _NonFiniteError(description)
