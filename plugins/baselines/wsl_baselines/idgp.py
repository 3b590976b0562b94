"""IDGP: a classifier f, and a network g for the probability that each label is a candidate."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from wsl_baselines.losses import compute_kl_divergence, to_one_hot
from wsl_baselines.proden import Proden
from wsl_core import Batch, Output, Task, cross_entropy, pin_state_keys, restrict

RAMP_FRACTION = 0.2
"""The fraction of the run over which λ, the weight of the KL terms, rises to 1."""


class IDGP(Proden):
    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        self.auxiliary = task.network()  # g, before its sigmoids.
        self.candidate_probabilities = nn.Buffer(task.candidates.float())  # b: (N, K)
        self.step_count = nn.Buffer(torch.tensor(0))
        pin_state_keys(self, candidate_probabilities="chances", step_count="step")

    @override
    def begin_epoch(self, epoch: int) -> None:
        self.step_count.fill_(epoch * self.task.steps)

    @override
    def loss(self, batch: Batch) -> Output:
        task, mask = self.task, batch.candidates
        logits, auxiliary_logits = self.net(batch.x), self.auxiliary(batch.x)
        weights, priors = self.weights[batch.index], self.candidate_probabilities[batch.index]
        ramp_steps = max(int(RAMP_FRACTION * task.epochs * task.steps), 1)
        kl_weight = (self.step_count / ramp_steps).clamp_max(1)  # λ
        log_included = logsigmoid(auxiliary_logits)
        log_excluded = ((-auxiliary_logits).sigmoid() + 1e-7).log()

        # Each network's targets are detached, so one sum trains both as two optimizers would.
        warmup_loss = (
            cross_entropy(logits, weights)
            - (priors * log_included + (1 - priors) * log_excluded).sum(1).mean()
        )
        posterior = compute_posterior(auxiliary_logits.detach(), weights, mask)
        main_loss = cross_entropy(logits, posterior)
        main_loss = main_loss + kl_weight * compute_kl_divergence(logits, weights)
        auxiliary_losses = (
            -torch.where(mask, log_included, log_excluded)
            - restrict(logits.detach(), mask) * log_excluded
            + kl_weight * (torch.xlogy(priors, priors) - priors * log_included)
        )
        is_warmup_complete = self.step_count > task.warmup * task.steps
        loss = warmup_loss + is_warmup_complete * (main_loss + auxiliary_losses.sum(1).mean())
        return {"loss": loss, "logits": logits, "auxiliary_logits": auxiliary_logits}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        super().update(batch, out)
        probabilities = out["auxiliary_logits"].sigmoid()
        self.candidate_probabilities[batch.index] = probabilities * batch.candidates
        self.step_count.add_(1)

    @override
    def late_parts(self) -> dict[str, int]:
        # The warm-up lasts one step longer than its epochs.
        return {"Joint training of the two networks": self.task.warmup + (self.task.steps == 1)}


def compute_posterior(auxiliary_logits: Tensor, weights: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return v, (B, K): the normalized likelihood of each set under g, given each true label."""
    is_top = to_one_hot(weights.argmax(1), weights.shape[1])
    logits = torch.where(is_top, -auxiliary_logits, auxiliary_logits)  # The logits of u.
    log_odds = (logsigmoid(logits) * candidate_mask).sum(1, keepdim=True) - logits
    odds = log_odds.masked_fill(~candidate_mask, -torch.inf).exp()
    return odds / (odds.sum(1, keepdim=True) + 1e-12)
