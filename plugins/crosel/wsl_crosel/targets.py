"""Soft targets: a moving average of each network's predictions, sharpened and balanced."""

from torch import Tensor, nn

from wsl_core import InputError, Task, normalize
from wsl_crosel.options import CrossOptions
from wsl_crosel.patches import extract_patch_features
from wsl_crosel.probe import fit_probe
from wsl_crosel.proportions import balance_posteriors, estimate_class_proportions


class SoftTargets(nn.Module):
    def __init__(self, task: Task, options: CrossOptions) -> None:
        super().__init__()
        if options.probe and next(task.iterate_inputs(1)).ndim != 4:
            raise InputError(
                "cross.probe=true requires images, but this run trains on features. "
                "Set cross.probe=false."
            )
        self.task, self.options = task, options
        self.proportions = nn.Buffer(estimate_class_proportions(task.candidates))
        self.averages = nn.Buffer(normalize(task.candidates.float()).repeat(options.peers, 1, 1))

    def update_averages(self, predictions: Tensor, epoch: int) -> None:
        """Add the (peers, N, K) `predictions` made after the zero-based `epoch` to the averages."""
        if epoch:
            rate = self.options.target_rate * min(1, 2 * epoch / self.task.epochs)
            self.averages.lerp_(predictions, rate)
        elif self.options.probe:
            features = extract_patch_features(self.task)
            self.averages.copy_(
                fit_probe(features, self.task.candidates, self._balance_posteriors).softmax(1)
            )
        else:
            self.averages.copy_(predictions)

    def compute_targets(self, epoch: int) -> Tensor:
        """Return the (peers, N, K) targets for `epoch`. They are zero outside the candidates."""
        exponent = 1 + (1 / self.options.temperature - 1) * epoch / self.task.epochs
        return self._balance_posteriors(exponent * self.averages.clamp_min(1e-12).log())

    def _balance_posteriors(self, logits: Tensor) -> Tensor:
        """Return the softmax over the candidates, balanced toward the class proportions."""
        candidate_mask, strength = self.task.candidates, self.options.balance
        return balance_posteriors(logits, candidate_mask, self.proportions, strength)
