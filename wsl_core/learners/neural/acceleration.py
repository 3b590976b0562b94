"""Prerequisites and backend settings for `torch.compile`, CUDA graphs and cuDNN autotuning."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from wsl_core.config.run_config import NeuralConfig
from wsl_core.errors import InputError
from wsl_core.learners.neural import distributed


def check_replay(config: NeuralConfig, device: torch.device) -> None:
    """Raise InputError unless the components and `device` support CUDA graph replay.

    Replay skips a step's Python code, so a step that depends on it would be silently wrong.
    """
    for component in (config.algorithm, config.regularizer, config.backbone):
        if component and not component.spec.replayable:
            raise InputError(
                f"{component.name} is not declared replayable, which replay=true requires. "
                "Set replay=false."
            )
    world_size = distributed.get_world_size()
    if device.type != "cuda" or world_size > 1:
        raise InputError(
            f"replay=true requires a single process on a CUDA device; got device={device} and "
            f"world size {world_size}. Set replay=false."
        )


def check_replay_optimizers(
    config: NeuralConfig, plugin_optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Raise InputError for a component's own optimizer, whose `lr` a graph would hold constant."""
    if plugin_optimizers:
        raise InputError(
            f"replay=true supports only the run's optimizer, but {config.algorithm.name} trains "
            f"with its own {type(plugin_optimizers[0]).__name__}. Set replay=false."
        )


@contextmanager
def configure_backends(device: torch.device, compiled: bool) -> Iterator[None]:
    """Set the CUDA device, cuDNN autotuning and Dynamo's recompile limit within the context."""
    with ExitStack() as stack:
        if device.type == "cuda":
            cudnn = torch.backends.cudnn
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            # Autotuning finds faster kernels, but its choice is nondeterministic.
            cudnn.benchmark = not (
                cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
            )
        if compiled:
            # One graph per backbone, batch size and mode, over all runs of a benchmark worker.
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        yield
