"""One algorithm instance with its regularizer and optimizers: its hooks and its training step."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from wsl_core.config.schema import TrainingConfig
from wsl_core.errors import TrainingError
from wsl_core.learners.neural import distributed, plugin_validation
from wsl_core.learners.neural.components import Algorithm, Batch, Output, Regularizer, Selection
from wsl_core.learners.neural.metrics import MetricAccumulator
from wsl_core.learners.neural.optimizers import LearningRate, Optimizer, build_optimizers
from wsl_core.learners.neural.plugin_optimizers import PluginOptimizers

StepBatches = tuple[Batch, Batch | None]
"""One step's batches: the algorithm's and the regularizer's."""


class Peer(nn.Module):
    """Calls the hooks of one algorithm and its regularizer, and validates their results."""

    def __init__(self, algorithm: Algorithm, regularizer: Regularizer | None) -> None:
        super().__init__()
        self.algorithm, self.regularizer = algorithm, regularizer
        self.optimizers: list[Optimizer] = []
        self.plugin_optimizers = PluginOptimizers()
        self.metrics = MetricAccumulator(self)
        self.step_logits: Tensor | None = None
        """(N, K): logits from this epoch's steps, NaN for other rows, for a selector to reuse."""
        self._regularized_name = (
            "net" if regularizer is None else plugin_validation.find_trained_network(algorithm)
        )

    def create_optimizers(self, training: TrainingConfig, bfloat16: bool) -> None:
        """Collect the components' own optimizers, and build the run's for the other parameters."""
        self.plugin_optimizers = PluginOptimizers.collect(self.algorithm, self)
        excluded = set(self.plugin_optimizers.list_parameters())
        self.optimizers = build_optimizers(self, training, bfloat16, excluded)

    @torch.no_grad()
    def begin_epoch(
        self, epoch: int, main: Selection, selection: Selection | None
    ) -> tuple[Selection, Tensor | None]:
        """Call the hooks that precede an epoch.

        Args:
            epoch: The 0-based epoch index.
            main: The rows and labels for the algorithm's batches, before `select_rows`.
            selection: The selection that the regularizer receives, or None during the warm-up.

        Returns:
            `main` restricted by `select_rows`, and the regularizer's (N,) row mask or None.
        """
        self.train()
        if self.step_logits is not None:
            self.step_logits.fill_(math.nan)
        self.algorithm.begin_epoch(epoch)
        main, regularizer_mask = self._apply_row_selection(main), None
        if self.regularizer is not None and selection is not None:
            self.regularizer.begin_epoch(epoch, selection)
            regularizer_mask = self.regularizer.rows(selection)
            plugin_validation.validate_row_mask(self.regularizer, "rows", regularizer_mask)
        self.metrics.collect()
        return main, regularizer_mask

    def compute_gradients(self, batch: Batch, extra: Batch | None) -> tuple[Tensor, Output]:
        """Backpropagate the total loss, where `extra` is the regularizer's batch.

        Returns:
            The total loss and the algorithm's output, both detached.
        """
        output = plugin_validation.validate_output(self.algorithm, self.algorithm.loss(batch))
        loss = output["loss"]
        if self.regularizer is not None and extra is not None:
            network = self.algorithm.get_submodule(self._regularized_name)
            regularizer_loss = self.regularizer.loss(network, extra)  # type: ignore[arg-type]
            plugin_validation.validate_scalar_loss(self.regularizer, regularizer_loss)
            loss = loss + regularizer_loss
        if not loss.requires_grad:
            raise TrainingError(
                f"{type(self.algorithm).__name__}.loss has no gradient. Compute it from "
                "self.net(batch.x), and detach only the targets."
            )
        loss.backward()
        if distributed.get_world_size() > 1:
            distributed.all_reduce_mean([p.grad for p in self.parameters() if p.grad is not None])
        return loss.detach(), {name: value.detach() for name, value in output.items()}

    def step(
        self, batch: Batch, extra: Batch | None, lr: LearningRate, lr_multiplier: float = 1.0
    ) -> Tensor:
        """Take one training step, and return the total loss.

        Args:
            batch: The algorithm's batch.
            extra: The regularizer's batch.
            lr: The scheduled learning rate of the run's optimizer.
            lr_multiplier: The schedule's multiplier, for the algorithm's own optimizers.
        """
        loss, output = self.compute_gradients(batch, extra)
        for name, value in output.items():
            if value.ndim == 0 and name != "loss":
                self.algorithm.log_metric(name, value)
        self.metrics.collect()
        for optimizer in self.optimizers:
            optimizer.step(lr)
        self.plugin_optimizers.step(lr_multiplier)
        with torch.no_grad():
            self.algorithm.update(batch, output)
        self.plugin_optimizers.clear_gradients()
        self.metrics.collect()
        logits = output.get("logits", loss)
        if self.step_logits is not None and logits.shape == batch.candidates.shape:
            self.step_logits[batch.index] = logits.float()
        return loss

    @torch.no_grad()
    def end_epoch(self, epoch: int) -> None:
        """Call the algorithm's `end_epoch`, and log the metrics that it returns."""
        result = self.algorithm.end_epoch(epoch)
        for name, value in plugin_validation.validate_epoch_metrics(self.algorithm, result).items():
            self.algorithm.log_metric(name, value)
        self.metrics.collect()

    def _apply_row_selection(self, selection: Selection) -> Selection:
        """Return `selection` with its rows restricted by the algorithm's `select_rows`."""
        if (row_mask := self.algorithm.select_rows()) is None:
            return selection
        plugin_validation.validate_row_mask(self.algorithm, "select_rows", row_mask)
        if not row_mask.any():
            raise TrainingError(
                f"{type(self.algorithm).__name__}.select_rows returned a mask with no True value; "
                "expected at least one row. Return None to train on all rows."
            )
        intersection = selection.rows & row_mask.to(selection.rows.device)
        return replace(selection, rows=intersection if intersection.any() else row_mask)
