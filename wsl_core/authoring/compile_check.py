"""The `compiles` check: step methods trace as single graphs, and replayable ones are capturable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import exc as dynamo

from wsl_core.authoring.capture_check import CaptureChecker
from wsl_core.authoring.check_context import CheckContext, CheckFailure, train_remaining_epochs
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.experiment.plan import RunPlan
from wsl_core.learners.neural.components import Algorithm, Batch
from wsl_core.learners.neural.engine import Engine

MAX_TRACED_EPOCHS = 3
"""One trace at the start, one after the warm-up, and one for a component's own phase change."""
RECOMPILATION_MESSAGE = (
    "{} is recompiled repeatedly, because it reads a Python value that changes, such as the epoch "
    "or a loss weight. Store that value in a buffer, and set it with fill_() in begin_epoch."
)


@dataclass(frozen=True)
class _StepMethod:
    """A component's method that runs in every training step."""

    component: Any
    attribute: str
    is_replayable: bool

    @property
    def name(self) -> str:
        return f"{type(self.component).__name__}.{self.attribute}"

    @property
    def function(self) -> Any:
        return getattr(self.component, self.attribute)

    def replace_function(self, function: Callable[..., Any]) -> None:
        setattr(self.component, self.attribute, function)


def check_compilation(context: CheckContext) -> str:
    """Train with each step method under torch.compile, and reject graph breaks and recompiles."""
    plan = context.create_small_plan(precision="float32")
    engine = Pipeline(plan).engine
    methods = _list_step_methods(plan, engine)
    if any(method.is_replayable for method in methods):
        _check_graph_capture(plan)
    torch.compiler.reset()
    try:
        for method in methods:
            method.replace_function(_compile_method(method, engine))
        train_remaining_epochs(engine)
    finally:
        torch.compiler.reset()
    if context.category == "selectors":
        return "The loss compiles as one graph on the selected rows. Selectors are not compiled."
    if all(method.is_replayable for method in methods):
        return "Each step method compiles as one graph for the whole run, so it can be replayed."
    return "The loss compiles as one graph, and is not recompiled every epoch."


def _list_step_methods(plan: RunPlan, engine: Engine) -> list[_StepMethod]:
    """Return the first peer's loss methods and, for a replayable algorithm, its `update`."""
    config, peer = plan.config.neural, engine.peers[0]
    assert config is not None
    is_replayable = config.algorithm.spec.replayable
    methods = [_StepMethod(peer.algorithm, "loss", is_replayable)]
    if is_replayable and type(peer.algorithm).update is not Algorithm.update:
        methods.append(_StepMethod(peer.algorithm, "update", True))
    if config.regularizer:
        methods.append(_StepMethod(peer.regularizer, "loss", config.regularizer.spec.replayable))
    return methods


def _compile_method(method: _StepMethod, engine: Engine) -> Callable[..., Any]:
    """Return a traced `method` that raises CheckFailure on a graph break or excess recompiles."""
    traced_epochs: set[int] = set()
    traced_layouts: set[bool] = set()

    def record_trace(graph: Any, example_inputs: Any) -> Any:
        traced_epochs.add(engine.epoch)
        return graph.forward

    compiled = torch.compile(method.function, backend=record_trace, fullgraph=True, dynamic=False)

    def call_compiled(*args: Any) -> Any:
        # The engine captures separate CUDA graphs for batches with and without soft targets.
        has_targets = any(isinstance(arg, Batch) and arg.targets is not None for arg in args)
        is_recompile_error = method.is_replayable and has_targets in traced_layouts
        traced_layouts.add(has_targets)
        try:
            with torch._dynamo.config.patch(error_on_recompile=is_recompile_error):
                result = compiled(*args)
        except (dynamo.FailOnRecompileLimitHit, dynamo.RecompileError):
            raise CheckFailure(RECOMPILATION_MESSAGE.format(method.name)) from None
        except dynamo.TorchDynamoException as error:
            raise CheckFailure(
                f"{method.name} does not compile as one graph: {str(error).splitlines()[0]}. "
                "Avoid .item() and `if` on a tensor (use torch.where), and multiply by a mask "
                "instead of indexing."
            ) from None
        if len(traced_epochs) > MAX_TRACED_EPOCHS:
            raise CheckFailure(RECOMPILATION_MESSAGE.format(method.name))
        return result

    return call_compiled


def _check_graph_capture(plan: RunPlan) -> None:
    """Train on `plan`, and fail if a replayable method runs an operation that is not capturable."""
    engine, checker = Pipeline(plan).engine, CaptureChecker()
    for method in _list_step_methods(plan, engine):
        if method.is_replayable:
            method.replace_function(checker.wrap(method.name, method.function))
    while engine.epoch < engine.training.epochs:
        engine.train_epoch()
        if checker.errors:
            raise CheckFailure(
                f"The spec sets replayable=True, but {checker.errors[0]}. Move that to "
                "begin_epoch or end_epoch and store the result in a buffer, or remove replayable."
            )
