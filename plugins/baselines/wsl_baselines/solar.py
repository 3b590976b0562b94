"""SoLar: optimal transport constrains the soft labels to an estimate of the class prior."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_baselines.losses import (
    compute_masked_mean,
    compute_row_cross_entropies,
    get_top_candidate_mask,
)
from wsl_baselines.memory_limits import check_row_pair_memory
from wsl_baselines.proden import Proden
from wsl_baselines.specs.long_tailed import SolarOptions
from wsl_core import Batch, MixUp, Output, Task, pin_state_keys

SINKHORN_ITERATIONS = 50
# With these lower bounds, no row of the transport plan underflows in float32.
MIN_PROBABILITY, MIN_PRIOR, MIN_DENOMINATOR = 1e-8, 1e-6, 1e-37


class SoLar(Proden):
    options: SolarOptions
    views = ("weak", "strong")

    def __init__(self, task: Task, options: SolarOptions) -> None:
        super().__init__(task, options)
        check_row_pair_memory(task, task.batch_size)
        class_count = task.num_classes
        self.mixup = MixUp(options.alpha)
        self.prior = nn.Buffer(torch.full((class_count,), 1 / class_count))  # r
        self.queue = nn.Buffer(torch.zeros(min(options.queue, task.num_rows), class_count))
        self.selected_weight = nn.Buffer(torch.zeros(()))  # η
        self.selected_fraction = nn.Buffer(torch.zeros(()))  # rho
        pin_state_keys(self, queue="recent", selected_weight="eta", selected_fraction="rho")

    @override
    def begin_epoch(self, epoch: int) -> None:
        start, end = self.options.rho_start, self.options.rho_end
        ramp = min(epoch / self.options.ramp, 1)
        self.selected_weight.fill_(ramp * self.options.weight)
        self.selected_fraction.fill_(start + ramp * (end - start))
        self.mixup.refill()

    @override
    def loss(self, batch: Batch) -> Output:
        logits, strong_logits = (self.net(view) for view in batch.views)
        with torch.no_grad():
            predictions = logits.softmax(1).clamp_min(MIN_PROBABILITY) * batch.candidates
            is_queue_full = self.queue[-1].any()
            plan = torch.cat([predictions, self.queue * is_queue_full]) ** self.options.power
            targets = run_sinkhorn(plan, self.prior)[: len(logits)]
            is_selected = self._select_rows(logits, targets) & (self.selected_weight > 0)
        sample = self.mixup.draw(len(logits), among=is_selected)
        mixed, mixed_targets = self.mixup.mix(sample, batch.x, targets)
        selected_losses = (
            compute_row_cross_entropies(logits, targets)
            + compute_row_cross_entropies(strong_logits, targets)
            + compute_row_cross_entropies(self.net(mixed), mixed_targets)
        )
        unselected_losses = compute_row_cross_entropies(logits, self.weights[batch.index])
        loss = compute_masked_mean(unselected_losses, ~is_selected).lerp(
            compute_masked_mean(selected_losses, is_selected), self.selected_weight
        )
        return {"loss": loss, "logits": logits, "predictions": predictions}

    def _select_rows(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the (B,) mask of each class's lowest-loss rows and of all confident rows."""
        labels = targets.argmax(1)
        ranks = compute_row_cross_entropies(logits, targets).argsort(stable=True).argsort()
        class_ranks = ((labels == labels[:, None]) & (ranks < ranks[:, None])).sum(1)
        quotas = (self.selected_fraction * len(targets) * self.prior).ceil().clamp_min(1)
        is_confident = (targets * logits.softmax(1)).sum(1) > self.options.threshold
        return (class_ranks < quotas[labels]) | is_confident

    @override
    def update(self, batch: Batch, out: Output) -> None:
        super().update(batch, out)
        self.queue.copy_(torch.cat([out["predictions"], self.queue])[: len(self.queue)])

    @override
    def end_epoch(self, epoch: int) -> None:
        options = self.options
        top_mask = get_top_candidate_mask(self.task.predict(self.net), self.task.candidates)
        rate = options.estimation_rate if epoch < options.estimation else options.prior_rate
        self.prior.lerp_(top_mask.to(self.prior.dtype).mean(0), rate)

    @override
    def late_parts(self) -> dict[str, int]:
        return {"Training on optimal-transport labels": 1} if self.options.weight else {}


def run_sinkhorn(plan: Tensor, prior: Tensor) -> Tensor:
    """Scale the (n, K) `plan` so that rows sum to 1 and column sums are proportional to `prior`.

    Zero rows stay zero. Scaling the plan itself keeps it in [0, 1], whereas separate row and column
    factors overflow when the candidate sets are incompatible with `prior`.
    """
    prior = prior.clamp_min(MIN_PRIOR)
    for _ in range(SINKHORN_ITERATIONS):
        plan = plan * (prior / plan.sum(0).clamp_min(MIN_DENOMINATOR))
        plan = plan / plan.sum(1, keepdim=True).clamp_min(MIN_DENOMINATOR)
    return plan
