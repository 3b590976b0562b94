"""The base classes of a run's components: an algorithm, a selector and a regularizer.

Keep state in buffers (`nn.Buffer`) and change it in place. Checkpoints hold only parameters,
buffers and optimizer state.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor, nn

from wsl_core.learners.neural.augmentation.pipelines import View
from wsl_core.learners.neural.network import Network

Output = dict[str, Tensor]
"""A step's `"loss"`, and other tensors for `update`. Other 0-dim tensors are logged as metrics."""


def _raise_missing_inputs(*arguments: object) -> NoReturn:
    raise RuntimeError("This Task was created outside a run, and has no inputs.")


@dataclass(frozen=True)
class Task:
    """The training problem as a component sees it. It has no true labels and no seed.

    Attributes:
        candidates: The (N, K) bool candidate mask. Components share it: clone it to change it.
        network: Builds a newly initialized `Network` with the run's backbone.
        epochs: The number of epochs, including the warm-up.
        warmup: The number of epochs before selection and regularization begin.
        steps: The number of steps per epoch.
        predict: Returns a network's (N, K) logits of the unaugmented training rows, in eval mode
            and without gradient. Call it between epochs.
        batch_size: The number of rows in each of the algorithm's batches.
        iterate_inputs: Yields the unaugmented rows in order, as network inputs, in batches of the
            given size.
        mirror: Whether a horizontal flip preserves an image's class.
        extract_features: Like `predict`, but returns the network's (N, d) features.
    """

    candidates: Tensor
    network: Callable[[], Network]
    epochs: int
    warmup: int
    steps: int = 1
    predict: Callable[[Network], Tensor] = _raise_missing_inputs
    batch_size: int = 1
    iterate_inputs: Callable[[int], Iterator[Tensor]] = _raise_missing_inputs
    mirror: bool = False
    extract_features: Callable[[Network], Tensor] = _raise_missing_inputs

    @property
    def num_rows(self) -> int:
        """N, the number of training rows."""
        return self.candidates.shape[0]

    @property
    def num_classes(self) -> int:
        """K, the number of classes."""
        return self.candidates.shape[1]


@dataclass(frozen=True)
class Batch:
    """The rows of one training step.

    Attributes:
        index: (B,) row indices into `Task.candidates`, for per-example state.
        candidates: The (B, K) bool candidate mask, narrowed where the selector chose a label.
        views: The (B, ...) inputs, once for each entry of the component's `views`.
        targets: (B, K) probabilities, if the selector provides soft targets.
    """

    index: Tensor
    candidates: Tensor
    views: tuple[Tensor, ...]
    targets: Tensor | None = None

    @property
    def x(self) -> Tensor:
        """The first view."""
        return self.views[0]


@dataclass(frozen=True)
class Selection:
    """The rows and labels that one peer trains on for an epoch.

    Attributes:
        rows: (N,) bool mask of the rows to sample batches from.
        candidates: (N, K) bool mask: narrowed where `selected`, the original sets elsewhere.
        selected: (N,) bool mask of the rows whose label was selected.
        ratio: The fraction of selected rows, averaged over the peers.
        targets: (N, K) probabilities, for algorithms that train on soft targets.
    """

    rows: Tensor
    candidates: Tensor
    selected: Tensor
    ratio: float
    targets: Tensor | None = None

    @classmethod
    def nothing(cls, candidates: Tensor) -> "Selection":
        """Create a selection that selects no label.

        Args:
            candidates: The (N, K) bool candidate mask.

        Returns:
            A selection of all rows, with their original candidate sets.
        """
        row_mask = torch.ones_like(candidates[:, 0])
        return cls(row_mask, candidates, ~row_mask, 0.0)


class TrainingComponent(nn.Module):
    """The constructor and the metric logging that all three base classes share."""

    def __init__(self, task: Task, options: Any) -> None:
        super().__init__()
        self.task, self.options = task, options
        # Emptied after every hook, so torch.compile's guard on its length always holds.
        self._pending_metrics: list[tuple[str, Tensor | float]] = []

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """Record a value of a per-epoch metric, which is the mean over all calls and peers.

        Any hook may call this. It does not synchronize with the device.

        Args:
            name: The metric's key in `metrics.jsonl`.
            value: A number or a tensor with one element. In a replayable step, a value that
                changes must be a tensor.
        """
        snapshot = value.detach().clone() if isinstance(value, Tensor) else value
        self._pending_metrics.append((name, snapshot))


class Algorithm(TrainingComponent):
    """A network and its loss. With a selector, each peer is a separate instance.

    Args:
        task: The training problem.
        options: An instance of the algorithm's options dataclass.

    Attributes:
        net: The network that is trained, passed to the regularizer and observed by the selector.
        views: The augmentations of each batch: `"plain"`, `"weak"`, `"strong"`, or a function
            `(rows, numpy_generator) -> rows`.
    """

    views: Sequence[str | View] = ("weak",)

    def __init__(self, task: Task, options: Any) -> None:
        super().__init__(task, options)
        self.net = task.network()

    @property
    def prediction_net(self) -> Network:
        """The network that is evaluated and saved: `net`, unless `__init__` assigns another."""
        network = self._modules.get("prediction_net")
        return self.net if network is None else cast(Network, network)

    @prediction_net.setter
    def prediction_net(self, network: Network) -> None:
        self._modules["prediction_net"] = network

    def loss(self, batch: Batch) -> Tensor | Output:
        """Compute the loss. Keep shapes fixed, and read no tensor's value on the host.

        Args:
            batch: The step's rows.

        Returns:
            A 0-dim tensor, or an `Output` that holds it under `"loss"`.
        """
        raise NotImplementedError

    def update(self, batch: Batch, out: Output) -> None:
        """Update the algorithm's state after the optimizer step. Gradient tracking is disabled.

        Args:
            batch: The step's rows.
            out: The detached result of `loss`.
        """

    def configure_optimizers(self) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        """Create the algorithm's own optimizers. This is called once, after the move to the device.

        The engine steps and checkpoints them, and multiplies each group's `lr` by the run's
        schedule. The run's optimizer updates the trainable parameters that they do not cover.

        Returns:
            An optimizer or a list of optimizers; by default, none.
        """
        return []

    def begin_epoch(self, epoch: int) -> None:
        """Prepare for an epoch. Gradient tracking is disabled.

        Args:
            epoch: The 0-based epoch index.
        """

    def select_rows(self) -> Tensor | None:
        """Choose the rows that this epoch's batches come from. This is called after `begin_epoch`.

        The number of steps does not change. With a selector, batches come from the rows that both
        choose, or from this mask alone if there are none.

        Returns:
            An (N,) bool mask with at least one True, or None for all rows.
        """
        return None

    def end_epoch(self, epoch: int) -> Mapping[str, Tensor | float] | None:
        """Finish an epoch, after its last step. Gradient tracking is disabled.

        Args:
            epoch: The 0-based epoch index.

        Returns:
            Metrics to pass to `log_metric`, or None.
        """
        return None

    def late_parts(self) -> dict[str, int]:
        """List the parts of the method that start late, so that a shorter run can report them.

        Returns:
            The number of epochs before each part starts, by the part's name.
        """
        return {}


class Selector(TrainingComponent):
    """Selects labels from the predictions of the peer networks.

    Args:
        task: The training problem.
        options: An instance of the selector's options dataclass.

    Attributes:
        peers: The number of networks that train, each in its own `Algorithm`.
        reuses_logits: Whether `observe` receives the `"logits"` of the epoch's steps, which saves
            a pass over the data.
    """

    peers: int = 2
    reuses_logits: bool = False

    def observe(self, predictions: Tensor) -> None:
        """Record the peers' predictions after each epoch.

        Args:
            predictions: (peers, N, K) probabilities from each peer's `net`, in eval mode, on the
                unaugmented rows.
        """
        raise NotImplementedError

    def select(self) -> Sequence[Selection] | None:
        """Select the labels for the next epoch, without changing any state.

        Returns:
            One `Selection` per peer, or None to extend the warm-up.
        """
        raise NotImplementedError


class Regularizer(TrainingComponent):
    """An additional loss, on separate batches with the original candidate sets. One per peer.

    Args:
        task: The training problem.
        options: An instance of the regularizer's options dataclass.

    Attributes:
        views: The augmentations of each batch, as for `Algorithm`.
        batch_share: The batch size, as a multiple of the algorithm's.
        passes: Forward passes per view of a row, for time estimates. A backward pass counts as two.
    """

    views: Sequence[str | View] = ("weak", "strong")
    batch_share: float = 1.0
    passes: ClassVar[int] = 4

    def rows(self, selection: Selection) -> Tensor:
        """Choose the rows that this epoch's batches come from.

        Args:
            selection: The peer's selection for the epoch.

        Returns:
            An (N,) bool mask. If it is all False, the regularizer is skipped for the epoch.
        """
        return torch.ones_like(selection.selected)

    def begin_epoch(self, epoch: int, selection: Selection) -> None:
        """Prepare for an epoch after the warm-up. Gradient tracking is disabled.

        Args:
            epoch: The 0-based epoch index.
            selection: The peer's selection for the epoch.
        """

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """Compute the term that is added to the algorithm's loss.

        Args:
            net: The network that is trained.
            batch: The regularizer's own batch.

        Returns:
            A 0-dim tensor.
        """
        raise NotImplementedError
