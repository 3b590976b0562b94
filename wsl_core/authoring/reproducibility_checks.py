"""The `deterministic` and `resumes` checks."""

import torch
from torch import Tensor

from wsl_core.authoring.check_context import CheckContext, CheckFailure
from wsl_core.experiment.checkpoint import deserialize_state, serialize_state
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural.engine import Engine


def check_determinism(context: CheckContext) -> str:
    """Train twice with one seed, and require equal results."""
    if not _has_same_results(context.reference_engine, context.train_small_engine()):
        raise CheckFailure(
            "Two runs with the same seed differ. Sample with torch's functions, such as "
            "torch.rand, which the engine seeds. Do not use NumPy, random, the clock or a global."
        )
    return "Two runs with the same seed produced the same weights."


def check_resume(context: CheckContext) -> str:
    """Restart from a checkpoint after every epoch, and require the uninterrupted results."""
    reference = context.reference_engine
    if _has_same_results(reference, _train_with_restarts(context)):
        return "Restarting from a checkpoint after every epoch produced the same weights."
    if not _has_same_results(reference, context.train_small_engine()):
        raise CheckFailure("A run cannot resume exactly until it is deterministic.")
    initial = _snapshot_plain_attributes(Pipeline(context.create_small_plan()).engine)
    final = _snapshot_plain_attributes(reference)
    changed = ", ".join(name for name in final if initial.get(name) != final[name])
    hint = " A selector's select method must not modify state." if reference.selector else ""
    raise CheckFailure(
        f"A resumed run differs: checkpoints omit {changed or 'some state'}. Store state in "
        "buffers (self.x = nn.Buffer(...)) in __init__, and modify it in place "
        f"(self.x.copy_(...)).{hint}"
    )


def _train_with_restarts(context: CheckContext) -> Engine:
    """Train each epoch in a new engine, loaded from the previous epoch's checkpoint."""
    plan = context.create_small_plan()
    engine = Pipeline(plan).engine
    while engine.epoch < engine.training.epochs:
        engine.train_epoch()
        checkpoint = serialize_state(engine.state_dict())
        engine = Pipeline(plan).engine
        engine.load_state_dict(deserialize_state(checkpoint))
    return engine


def _has_same_results(first: Engine, second: Engine) -> bool:
    """Return whether two engines have identical prediction weights and selections."""
    expected, actual = _list_result_tensors(first), _list_result_tensors(second)
    return len(expected) == len(actual) and all(map(torch.equal, expected, actual))


def _list_result_tensors(engine: Engine) -> list[Tensor]:
    tensors = list(engine.prediction_networks.state_dict().values())
    for selection in engine.selections or ():
        tensors += filter(torch.is_tensor, vars(selection).values())
    return tensors


def _snapshot_plain_attributes(engine: Engine) -> dict[str, str]:
    """Return the repr of each component attribute that checkpoints omit, by `Class.name`."""
    modules = (*engine.peers[0].modules(), *(engine.selector.modules() if engine.selector else ()))
    return {
        f"{type(module).__name__}.{name}": repr(value.tolist() if torch.is_tensor(value) else value)
        for module in modules
        if module is not engine.peers[0]
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in ("training", "task")
    }
