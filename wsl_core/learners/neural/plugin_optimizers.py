"""The `torch.optim` optimizers that components create themselves."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from wsl_core.errors import InputError
from wsl_core.learners.neural.components import Algorithm
from wsl_core.learners.neural.plugin_validation import describe_value

logger = logging.getLogger("wsl")


@dataclass
class PluginOptimizers:
    """A peer's own optimizers. The run's optimizer does not update their parameters."""

    scheduled: list[Optimizer] = field(default_factory=list)
    """Returned by `configure_optimizers`, and stepped by the engine."""
    manual: list[Optimizer] = field(default_factory=list)
    """Stored in attributes, and stepped by the component."""

    @classmethod
    def collect(cls, algorithm: Algorithm, peer: nn.Module) -> Self:
        """Call `algorithm.configure_optimizers`, and find the other optimizers within `peer`."""
        scheduled = _validate_optimizers(algorithm, algorithm.configure_optimizers())
        manual = [each for each in find_optimizer_attributes(peer) if each not in scheduled]
        return cls(scheduled, manual)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter((*self.scheduled, *self.manual))

    def list_parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self for parameter in _list_parameters(optimizer)]

    def step(self, lr_multiplier: float) -> None:
        """Step the scheduled optimizers, with each group's `lr` scaled for this step only."""
        for optimizer in self.scheduled:
            base_lrs = [group["lr"] for group in optimizer.param_groups]
            for group, lr in zip(optimizer.param_groups, base_lrs, strict=True):
                group["lr"] = lr * lr_multiplier
            optimizer.step()
            for group, lr in zip(optimizer.param_groups, base_lrs, strict=True):
                group["lr"] = lr

    def clear_gradients(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()


def find_optimizer_attributes(root: nn.Module) -> list[Optimizer]:
    """Return the optimizers in the attributes of `root` and its submodules, without duplicates.

    An attribute may also be a list, tuple or dict of optimizers.
    """
    values: list[object] = []
    for module in root.modules():
        for value in vars(module).values():
            if isinstance(value, dict):
                values += value.values()
            else:
                values += value if isinstance(value, list | tuple) else [value]
    return list(dict.fromkeys(value for value in values if isinstance(value, Optimizer)))


def warn_about_late_optimizers(root: nn.Module, known_optimizers: Sequence[Optimizer]) -> bool:
    """Warn if `root` has an optimizer that was created during training. Return whether it has."""
    late_optimizers = [o for o in find_optimizer_attributes(root) if o not in known_optimizers]
    if late_optimizers:
        logger.warning(
            "A component created an optimizer (%s) during training. It is not checkpointed, and "
            "does not replace the run's optimizer. Create it in __init__.",
            type(late_optimizers[0]).__name__,
        )
    return bool(late_optimizers)


def _list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _validate_optimizers(algorithm: Algorithm, result: object) -> list[Optimizer]:
    """Return the result of `algorithm.configure_optimizers` as a list."""
    if result is None:
        return []
    source = f"{type(algorithm).__name__}.configure_optimizers returned"
    optimizers: list[Any] = list(result) if isinstance(result, Sequence) else [result]
    registered_parameters = set(algorithm.parameters())
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"{source} {describe_value(optimizer)} as an optimizer; expected a "
                "torch.optim.Optimizer or a list of them. The run's schedule scales their lr."
            )
        if not registered_parameters.issuperset(_list_parameters(optimizer)):
            raise InputError(
                f"{source} an optimizer of a tensor that is not in self.parameters(), which "
                "checkpoints would omit. Assign it to an attribute as an nn.Parameter."
            )
    return optimizers
