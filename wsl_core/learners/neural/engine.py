"""The training loop. It receives inputs and a candidate mask, and never a true label."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from wsl_core.config.run_config import NeuralConfig
from wsl_core.data.input_store import InputStore
from wsl_core.device import fork_seeded_rng
from wsl_core.errors import DivergenceError
from wsl_core.formatting import count
from wsl_core.learners.neural import acceleration, construction, distributed
from wsl_core.learners.neural.augmentation.pipelines import build_views
from wsl_core.learners.neural.batches import BatchSampler, get_regularizer_batch_size
from wsl_core.learners.neural.components import Batch, Selection
from wsl_core.learners.neural.cuda_graphs import CudaGraphRunner
from wsl_core.learners.neural.divergence import DivergenceDetector
from wsl_core.learners.neural.metrics import MetricAccumulator, compute_metric_means
from wsl_core.learners.neural.network_factory import NetworkFactory
from wsl_core.learners.neural.peer import Peer, StepBatches
from wsl_core.learners.neural.plugin_optimizers import (
    find_optimizer_attributes,
    warn_about_late_optimizers,
)
from wsl_core.learners.neural.plugin_validation import validate_selections
from wsl_core.learners.neural.prediction import predict_logits
from wsl_core.learners.neural.schedules import compute_lr_multiplier
from wsl_core.seeding import derive_seed


class Engine:
    """Trains a run's peers, one epoch at a time."""

    def __init__(self, config: NeuralConfig, inputs: InputStore, candidate_mask: Tensor) -> None:
        self.training, self.device, self._seed = config.training, inputs.device, config.seed
        self.inputs, self.candidate_mask = inputs, candidate_mask.to(self.device)
        self.epoch = 0
        """The number of completed epochs."""
        self.selections: Sequence[Selection] | None = None
        """Each peer's selection for the next epoch, or None during the warm-up."""
        self.metrics: dict[str, float] = {}
        """The mean of each metric that the components logged in the last epoch."""

        if self.training.replay:
            acceleration.check_replay(config, self.device)
        factory = NetworkFactory.from_inputs(config, inputs, candidate_mask.shape[1])
        feature_std = factory.std.to(self.device) if factory.sample.ndim == 2 else None
        self._sampler = BatchSampler(inputs, build_views(self.training, feature_std), self._seed)
        task = construction.build_task(self.training, inputs, self.candidate_mask, factory)
        self.batch_size, self.steps_per_epoch = task.batch_size, task.steps
        self.peers, self.selector = construction.build_components(
            config, task, self.device, factory.bfloat16
        )
        self.modules = nn.ModuleList([*self.peers, *filter(None, [self.selector])])
        self._plugin_optimizers = [each for peer in self.peers for each in peer.plugin_optimizers]
        for peer in self.peers:
            construction.validate_view_names(peer, self._sampler.named_views)
        self._graph_runner = None
        if self.training.replay:
            acceleration.check_replay_optimizers(config, self._plugin_optimizers)
            self._graph_runner = CudaGraphRunner(self.peers, self.device)
        if self.selector is not None:
            self._plugin_optimizers += find_optimizer_attributes(self.selector)
        for optimizer in self._plugin_optimizers:  # Move state that __init__ created on the CPU.
            optimizer.load_state_dict(optimizer.state_dict())
        self._has_late_optimizers = False
        self._selector_metrics = MetricAccumulator(self.selector)
        networks = [
            network
            for peer in self.peers
            for network in (peer.algorithm.net, peer.algorithm.prediction_net)
        ]
        self._divergence_detector = DivergenceDetector(nn.ModuleList(dict.fromkeys(networks)))
        self._update_selections()

    @property
    def prediction_networks(self) -> nn.ModuleList:
        """Each peer's network to evaluate and save."""
        return nn.ModuleList(peer.algorithm.prediction_net for peer in self.peers)

    @property
    def has_too_few_selected(self) -> bool:
        """Whether a peer's selection for the next epoch has fewer rows than one batch."""
        return any(map(self._has_too_few_rows, self.selections or ()))

    @property
    def notes(self) -> list[str]:
        """One message for each of the algorithm's `late_parts` that the run is too short for."""
        return [
            f"{name} never began: it starts after {count(delay, 'epoch')}. Raise --epochs."
            for name, delay in self.peers[0].algorithm.late_parts().items()
            if delay >= self.training.epochs
        ]

    def train_epoch(self, progress: Callable[[float], None] = lambda fraction: None) -> float:
        """Train every peer for one epoch, update `metrics`, and return the mean loss.

        `progress` receives the completed fraction of the epoch after each step.
        """
        accumulators = [*(peer.metrics for peer in self.peers), self._selector_metrics]
        for accumulator in accumulators:
            accumulator.reset()
        with (
            acceleration.configure_backends(self.device, self.training.compile),
            distributed.enable_sharding(),
        ):
            with self._fork_rng("steps", 0, self.epoch):
                total_loss = self._run_steps(progress)
            # Batch norm statistics differ, because each process computed only its own shard.
            distributed.broadcast_tensors(self.modules.buffers())
            mean_loss = total_loss.item() / (len(self.peers) * self.steps_per_epoch)
            if symptom := self._divergence_detector.find_symptom(mean_loss):
                raise DivergenceError(self.epoch + 1, symptom, self.training.lr)
            if self.selector is not None:
                with self._fork_rng("observe", self.epoch), torch.no_grad():
                    logits = torch.stack([*map(self._collect_selector_logits, self.peers)])
                    self.selector.observe(logits.softmax(-1))
        self.epoch += 1
        self._update_selections()
        self._selector_metrics.collect()
        self.metrics = compute_metric_means(accumulators)
        if not self._has_late_optimizers:
            self._has_late_optimizers = warn_about_late_optimizers(
                self.modules, self._plugin_optimizers
            )
        return mean_loss

    def iterate_batches(self, peer_index: int) -> Iterator[StepBatches]:
        """Begin the current epoch for one peer, and return its batches, to step it manually.

        The caller calls `Peer.end_epoch` after the last step.
        """
        return self._sample_epoch(peer_index, *self._begin_epoch(peer_index))

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "modules": self.modules.state_dict(),
            "optimizers": [each.state_dict() for peer in self.peers for each in peer.optimizers],
            "plugin_optimizers": [each.state_dict() for each in self._plugin_optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_modules(state)
        # Checkpoints of version 0.2.0 have no such key.
        plugin_states = state.get("plugin_optimizers", [])
        for plugin_optimizer, saved in zip(self._plugin_optimizers, plugin_states, strict=True):
            plugin_optimizer.load_state_dict(saved)
        optimizers = [each for peer in self.peers for each in peer.optimizers]
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def load_modules(self, state: dict[str, Any]) -> None:
        """Restore the epoch and the modules from `state`, but not the optimizers."""
        self.epoch = state["epoch"]
        self.modules.load_state_dict(state["modules"])
        self._update_selections()

    def _run_steps(self, progress: Callable[[float], None]) -> Tensor:
        """Run the epoch's hooks and steps, and return the loss summed over steps and peers."""
        total_loss = torch.zeros((), device=self.device)
        iterators = [self.iterate_batches(index) for index in range(len(self.peers))]
        for step, peer_batches in enumerate(zip(*iterators, strict=True)):
            multiplier = compute_lr_multiplier(
                self.training, self.epoch, step / self.steps_per_epoch
            )
            total_loss += self._step_peers(peer_batches, multiplier)
            progress((step + 1) / self.steps_per_epoch)
        for peer in self.peers:
            peer.end_epoch(self.epoch)
        return total_loss

    def _begin_epoch(self, peer_index: int) -> tuple[Selection, Tensor | None]:
        """Return the result of `Peer.begin_epoch`. A selection with too few rows is not used."""
        selection = self.selections[peer_index] if self.selections else None
        if selection is None or self._has_too_few_rows(selection):
            main = Selection.nothing(self.candidate_mask)
        else:
            main = selection
        return self.peers[peer_index].begin_epoch(self.epoch, main, selection)

    def _sample_epoch(
        self, peer_index: int, main: Selection, regularizer_mask: Tensor | None
    ) -> Iterator[StepBatches]:
        """Return the algorithm's batches from `main`, paired with the regularizer's or None."""
        peer, step_count = self.peers[peer_index], self.steps_per_epoch
        views = list(peer.algorithm.views)
        if self.selections is None and not self.training.augment_warmup:
            views[0] = "plain"
        elif views[0] == "weak":
            views[0] = "main"
        main_batches = self._sampler.iterate_batches(
            main, views, step_count, self.batch_size, ("main", peer_index, self.epoch)
        )
        regularizer_batches: Iterator[Batch] = iter(())
        if peer.regularizer is not None and regularizer_mask is not None and regularizer_mask.any():
            regularizer_batches = self._sampler.iterate_batches(
                replace(Selection.nothing(self.candidate_mask), rows=regularizer_mask),
                peer.regularizer.views,
                step_count,
                get_regularizer_batch_size(peer.regularizer, self.batch_size),
                ("extra", peer_index, self.epoch),
            )
        return ((batch, next(regularizer_batches, None)) for batch in main_batches)

    def _step_peers(self, peer_batches: Sequence[StepBatches], lr_multiplier: float) -> Tensor:
        """Step each peer on its batches, and return the sum of the losses."""
        lr = self.training.lr * lr_multiplier
        if self._graph_runner is not None:
            return self._graph_runner.step(peer_batches, lr)
        # On a GPU, use a float32 tensor like a replayed step, so that both give the same weights.
        step_lr = torch.full((), lr, device=self.device) if self.device.type == "cuda" else lr
        losses = [
            peer.step(*batches, step_lr, lr_multiplier)
            for peer, batches in zip(self.peers, peer_batches, strict=True)
        ]
        return sum(losses[1:], losses[0])

    def _collect_selector_logits(self, peer: Peer) -> Tensor:
        """Return the (N, K) logits of the peer's `net`, predicting the rows that no step gave."""
        net, logits = peer.algorithm.net, peer.step_logits
        if logits is None:
            return predict_logits(net, self.inputs)
        if len(missing_indices := logits[:, 0].isnan().nonzero()[:, 0]):
            logits[missing_indices] = predict_logits(
                net, self.inputs, missing_indices.cpu().numpy()
            )
        return logits

    def _update_selections(self) -> None:
        """Set `selections` for the next epoch."""
        if self.epoch < self.training.warmup:
            self.selections = None
        elif self.selector is None:
            self.selections = [Selection.nothing(self.candidate_mask)]
        else:
            with self._fork_rng("select", self.epoch), torch.no_grad():
                self.selections = validate_selections(self.selector, self.selector.select())

    def _has_too_few_rows(self, selection: Selection) -> bool:
        return int(selection.rows.sum()) < self.batch_size

    def _fork_rng(self, *stream: object) -> AbstractContextManager[None]:
        """Seed torch from the RNG stream `stream`, for dropout and for sampling in components."""
        return fork_seeded_rng(derive_seed(self._seed, *stream), self.device)
