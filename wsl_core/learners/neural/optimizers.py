"""The built-in optimizers, implemented with torch's functional API.

`torch.optim`'s classes import the compiler, which takes over a second, and add overhead to each
step. These receive the learning rate with each step, as a tensor on a GPU, for CUDA graphs.
"""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from wsl_core.config.schema import TrainingConfig
from wsl_core.learners.neural.network import Network

LearningRate = float | Tensor


class Optimizer:
    """Updates parameters in groups that have the same learning rate multiplier."""

    def __init__(
        self, lr_multipliers: Mapping[nn.Parameter, float], momentum: float, weight_decay: float
    ) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        self.groups = {
            multiplier: [p for p in lr_multipliers if lr_multipliers[p] == multiplier]
            for multiplier in dict.fromkeys(lr_multipliers.values())
        }
        self.state = {p: self.create_state(p) for group in self.groups.values() for p in group}

    def create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the state of `parameter` before the first step."""
        raise NotImplementedError

    def update_group(self, parameters: list[Any], gradients: list[Any], lr: Any) -> None:
        """Apply one in-place update to a parameter group."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, lr: LearningRate) -> None:
        """Update the parameters that have gradients, and then clear those gradients."""
        for multiplier, group in self.groups.items():
            if parameters := [parameter for parameter in group if parameter.grad is not None]:
                gradients = [parameter.grad for parameter in parameters]
                self.update_group(parameters, gradients, lr * multiplier)
            for parameter in parameters:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self.state.values()))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = list(self.state.values())
        for index, state in state_dict["state"].items():
            for name, value in state.items():
                states[index][name].copy_(value)

    def _list_states(self, name: str, parameters: list[Any]) -> list[Any]:
        """Return the state tensor `name` of each parameter."""
        return [self.state[parameter][name] for parameter in parameters]


class SGD(Optimizer):
    nesterov = False

    def create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(parameter)}

    def update_group(self, parameters: list[Any], gradients: list[Any], lr: Any) -> None:
        has_sparse_gradient = any(gradient.is_sparse for gradient in gradients)
        # Only the fused kernel reads a tensor `lr` without synchronizing.
        fused = parameters[0].is_cuda and not has_sparse_gradient
        sgd(
            parameters,
            gradients,
            self._list_states("momentum_buffer", parameters),
            has_sparse_grad=has_sparse_gradient,
            foreach=not fused,
            fused=fused,
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0,
            nesterov=self.nesterov,
            maximize=False,
        )


class NesterovSGD(SGD):
    nesterov = True


class Adam(Optimizer):
    def create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        return moments | {"step": torch.zeros((), device=parameter.device)}

    def update_group(self, parameters: list[Any], gradients: list[Any], lr: Any) -> None:
        adam(
            parameters,
            gradients,
            self._list_states("exp_avg", parameters),
            self._list_states("exp_avg_sq", parameters),
            [],
            self._list_states("step", parameters),
            fused=True,
            amsgrad=False,
            beta1=self.momentum,
            beta2=0.999,
            lr=lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates, on weights rescaled to a fixed norm.

    `torch.optim.Muon` rejects convolution kernels, and uses bfloat16 even where it is emulated.
    """

    def __init__(
        self, lr_multipliers: Mapping[nn.Parameter, float], momentum: float, bfloat16: bool
    ) -> None:
        super().__init__(lr_multipliers, momentum, 0)
        self.dtype = torch.bfloat16 if bfloat16 else torch.float32

    def create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(parameter)}

    def update_group(self, parameters: list[Any], gradients: list[Any], lr: Any) -> None:
        lr = torch.as_tensor(lr)
        for weight, gradient in zip(parameters, gradients, strict=True):
            velocity = self.state[weight]["velocity"]
            torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
            direction = gradient.add(velocity, alpha=self.momentum).to(self.dtype)
            # With input channels last, a channels-last kernel flattens without a copy.
            direction, kernel = direction.movedim(1, -1), weight.movedim(1, -1)
            kernel.mul_(math.sqrt(len(weight)) / weight.norm().clamp_min(1e-12))
            kernel.addcmul_(_orthogonalize(direction.flatten(1)).view(kernel.shape), lr, value=-1)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Apply three Newton-Schulz iterations, which bring the larger singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


def build_optimizers(
    model: nn.Module,
    training: TrainingConfig,
    bfloat16: bool,
    excluded: Container[Tensor] = frozenset(),
) -> list[Optimizer]:
    """Build the optimizers that update the trainable parameters of `model`, except `excluded`."""
    bias_multiplier = training.bias_lr if training.optimizer == "muon" else 1
    backbone_multipliers = {
        parameter: training.backbone_lr * (bias_multiplier if name.endswith("bias") else 1)
        for network in model.modules()
        if isinstance(network, Network)
        for name, parameter in network.backbone.named_parameters()
    }
    lr_multipliers = {
        p: backbone_multipliers.get(p, 1)
        for p in model.parameters()
        if p.requires_grad and p not in excluded
    }
    if training.optimizer != "muon":
        cls = Adam if training.optimizer == "adam" else SGD
        return [cls(lr_multipliers, training.momentum, training.weight_decay)]
    matrices = {
        p: lr_multipliers.pop(p)
        for p in list(lr_multipliers)
        if p in backbone_multipliers and p.ndim in (2, 4)
    }
    nesterov = NesterovSGD(lr_multipliers, 0.85, training.weight_decay)
    return [nesterov, Muon(matrices, training.momentum, bfloat16)] if matrices else [nesterov]
