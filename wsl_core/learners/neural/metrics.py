"""Averages the metrics that components log, with no host synchronization during an epoch."""

from collections import defaultdict
from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor, nn

from wsl_core.errors import TrainingError
from wsl_core.learners.neural.components import TrainingComponent
from wsl_core.learners.neural.plugin_validation import describe_value


class MetricAccumulator:
    """Sums the metrics of the components within a module.

    Sums and counts are device tensors that are updated in place, so a CUDA graph replays both.
    """

    def __init__(self, root: nn.Module | None) -> None:
        modules = () if root is None else root.modules()
        self._components = [module for module in modules if isinstance(module, TrainingComponent)]
        self.totals: dict[str, Tensor] = {}
        """Each metric's sum and count, as a (2,) tensor."""

    def collect(self) -> None:
        """Add the values that were logged since the last call to `totals`."""
        for component in self._components:
            for name, value in component._pending_metrics:
                _validate_metric(component, name, value)
                if name not in self.totals:
                    device = component.task.candidates.device
                    self.totals[name] = torch.zeros(2, dtype=torch.float64, device=device)
                total, count = self.totals[name].unbind()
                total.add_(value.reshape(()) if isinstance(value, Tensor) else float(value))
                count.add_(1)
            component._pending_metrics.clear()

    def reset(self) -> None:
        """Discard all logged values. The tensors are kept, because a captured graph writes them."""
        self.collect()
        for total in self.totals.values():
            total.zero_()


def compute_metric_means(accumulators: Iterable[MetricAccumulator]) -> dict[str, float]:
    """Return the mean of each metric that was logged since the last reset."""
    sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
    for accumulator in accumulators:
        for name, totals in accumulator.totals.items():
            total, count = totals.tolist()
            sums[name] += total
            counts[name] += count
    return {name: sums[name] / counts[name] for name in sorted(sums) if counts[name]}


def _validate_metric(component: nn.Module, name: object, value: object) -> None:
    is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    if not (is_scalar and isinstance(name, str)):
        raise TrainingError(
            f"{type(component).__name__} logged the metric {name!r} as {describe_value(value)}; "
            "expected a str name, and a number or a tensor with one element."
        )
