"""The network: input standardization, a backbone and a linear head."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from wsl_core.device import forward_with_autocast
from wsl_core.learners.neural import distributed
from wsl_core.state_keys import pin_state_keys

_BACKBONE_MARKER = "_is_wsl_backbone"


class Network(nn.Module):
    """Maps (B, C, H, W) images in [0, 1], or (B, d) features, to (B, K) float32 logits.

    Args:
        backbone: Maps standardized inputs to (B, d) features.
        head: Maps features to logits.
        mean: Subtracted from the inputs; (C, 1, 1) for images and (d,) for features.
        std: Divides the centered inputs; it has the shape of `mean`.
        bfloat16: Whether the backbone runs under bfloat16 autocast.
        compiled: Whether `features` runs under `torch.compile`.

    Attributes:
        backbone: The feature extractor. Call `features`, which standardizes its inputs first.
        head: The linear classifier.
    """

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Linear,
        mean: Tensor,
        std: Tensor,
        bfloat16: bool = False,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.autocast = backbone, head, bfloat16
        self.compiled = compiled
        self.mean, self.std = nn.Buffer(mean.clone()), nn.Buffer(std.clone())
        pin_state_keys(self, std="deviation")
        setattr(backbone, _BACKBONE_MARKER, True)  # An attribute, so that deepcopy preserves it.

    def features(self, x: Tensor) -> Tensor:
        """Standardize a batch and run the backbone on it.

        Args:
            x: (B, C, H, W) images or (B, d) features.

        Returns:
            The (B, d) float32 features that `head` classifies.
        """
        return distributed.run_sharded_forward(
            self._run_compiled_backbone if self.compiled else self._run_backbone, x
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the (B, K) logits `head(features(x))`."""
        return self.head(self.features(x))  # type: ignore[no-any-return]

    def _run_backbone(self, x: Tensor) -> Tensor:
        return forward_with_autocast(self.backbone, (x - self.mean) / self.std, self.autocast)

    def _run_compiled_backbone(self, x: Tensor) -> Tensor:
        # Use one memory format, because each format would trigger a recompilation.
        memory_format = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return _compile_backbone()(self, x.contiguous(memory_format=memory_format))


def is_backbone(module: nn.Module) -> bool:
    """Return whether `module` is the backbone of a `Network`, and needs standardized inputs."""
    return hasattr(module, _BACKBONE_MARKER)


@cache
def _compile_backbone() -> Callable[[Network, Tensor], Tensor]:
    """Compile the unbound method, so that all networks share it and state keys are unchanged."""
    return torch.compile(Network._run_backbone, dynamic=False)
