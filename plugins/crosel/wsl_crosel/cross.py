"""Cross selection: each network's memory bank selects the labels that its peer trains on."""

from typing import override

import torch
from torch import Tensor, nn

from wsl_core import Selection, Selector, Task, pin_state_keys
from wsl_crosel.options import CrossOptions
from wsl_crosel.targets import SoftTargets


class CrossSelection(Selector):
    options: CrossOptions

    def __init__(self, task: Task, options: CrossOptions) -> None:
        super().__init__(task, options)
        self.peers, self.reuses_logits = options.peers, options.bank == "steps"
        # The criteria read only a prediction's argmax and maximum, so the banks hold only those.
        shape = (options.history, options.peers, task.num_rows)  # Oldest first.
        self.labels = nn.Buffer(torch.zeros(shape, dtype=torch.long))
        self.confidences = nn.Buffer(torch.zeros(shape))
        self.epoch_count = nn.Buffer(torch.tensor(0))
        pin_state_keys(self, epoch_count="observed")
        self.soft_targets = SoftTargets(task, options) if options.targets == "soft" else None

    @override
    def observe(self, predictions: Tensor) -> None:
        """Push the labels and confidences into the memory banks, and update the soft targets."""
        confidences, labels = predictions.max(-1)
        if self.options.confidence == "candidates":
            class_mask = self.task.candidates | self._to_one_hot(labels)
            confidences = confidences / (predictions * class_mask).sum(-1)
        for bank, newest in ((self.labels, labels), (self.confidences, confidences)):
            bank.copy_(torch.cat([bank[1:], newest[None]]))
        if self.soft_targets is not None:
            self.soft_targets.update_averages(predictions, int(self.epoch_count))
        self.epoch_count.add_(1)

    @override
    def select(self) -> list[Selection] | None:
        epoch = int(self.epoch_count)
        if epoch < (self.options.history if self.soft_targets is None else 1):
            return None
        label_mask = self._to_one_hot(self.labels[-1])  # (peers, N, K)
        is_selected = self._apply_criteria(label_mask)  # (peers, N)
        targets: Tensor | list[None] = [None] * self.peers
        if self.soft_targets is not None:
            posteriors = self.soft_targets.compute_targets(epoch)
            is_selected &= posteriors.argmax(-1) == self.labels[-1]
            targets = torch.where(is_selected[..., None], label_mask, posteriors)
        candidate_masks = torch.where(is_selected[..., None], label_mask, self.task.candidates)
        row_masks = torch.ones_like(is_selected) if self.options.keep_unselected else is_selected
        ratio = int(is_selected.sum()) / is_selected.numel()  # r_s
        selections = [
            Selection(
                row_masks[peer], candidate_masks[peer], is_selected[peer], ratio, targets[peer]
            )
            for peer in range(self.peers)
        ]
        return selections[1:] + selections[:1]  # Each peer trains on the next peer's selection.

    def _apply_criteria(self, label_mask: Tensor) -> Tensor:
        """Return the (peers, N) mask of the rows with a full bank that meet each enabled criterion.

        `label_mask` is the newest predicted label, as a (peers, N, K) one-hot mask.
        """
        is_bank_full = int(self.epoch_count) >= self.options.history
        is_selected = torch.full_like(label_mask[..., 0], is_bank_full)
        if self.options.candidate:
            is_selected &= (label_mask & self.task.candidates).any(-1)  # β₁
        if self.options.stable:
            is_selected &= (self.labels == self.labels[-1]).all(0)  # β₂
        if self.options.confident:
            is_selected &= self.confidences.mean(0) > self.options.threshold  # β₃
        return is_selected

    def _to_one_hot(self, labels: Tensor) -> Tensor:
        return labels[..., None] == torch.arange(self.task.num_classes, device=labels.device)
