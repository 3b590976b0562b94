"""Device selection, precision, RNG seeding and out-of-memory detection."""

import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from wsl_core.errors import InputError
from wsl_core.formatting import count

log = logging.getLogger("wsl")


def find_device(name: str = "auto") -> torch.device:
    """Return the available device called `name`. `auto` prefers a GPU that torch supports."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = ["cpu"]
    if gpu_count:
        choices += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name == "auto":
        errors = [_find_kernel_error(torch.device("cuda", index)) for index in range(gpu_count)]
        if None in errors:
            return torch.device(f"cuda:{errors.index(None)}" if errors[0] else "cuda")
        if errors:
            log.warning("Using the CPU. %s", errors[0])
        return torch.device("cpu")
    if name not in choices:
        raise InputError(
            f"There is no device {name!r} on this machine. Choose from: {', '.join(choices)}."
        )
    device = torch.device(name)
    if device.type == "cuda" and (error := _find_kernel_error(device)):
        raise InputError(f"Cannot use the device {name!r}. {error}")
    return device


def _find_kernel_error(device: torch.device) -> str | None:
    """Describe why this build of torch has no kernels for the GPU, or return None if it has.

    A binary (sm_XY) runs on later minor versions of its compute capability, and PTX (compute_XY) on
    all later versions. Launching a kernel as a test would create a CUDA context in this process.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm names its architectures differently.
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if any(
        (int(target_major), int(target_minor)) <= (major, minor)
        and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    ):
        return None
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(compute capability {major}.{minor}). Install a build that supports it: see "
        "https://pytorch.org/get-started/locally/."
    )


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Return whether `precision` resolves to bfloat16 on `device`.

    `auto` requires native support, because emulated bfloat16 is slower than float32.
    """
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # Only x86 has the key.


def forward_with_autocast(backbone: nn.Module, x: Tensor, bfloat16: bool) -> Tensor:
    """Return `backbone(x)` in the dtype of `x`, computed under autocast if `bfloat16`."""
    with torch.autocast(x.device.type, torch.bfloat16) if bfloat16 else nullcontext():
        features: Tensor = backbone(x)
    return features.to(x.dtype)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch on the CPU and on `device`, and restore the RNG states on exit."""
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices):
        torch.default_generator.manual_seed(seed)
        for cuda_device in cuda_devices:
            with torch.cuda.device(cuda_device):
                torch.cuda.manual_seed(seed)
        yield


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure.

    The message is matched because the CPU allocator and CUDA libraries raise plain RuntimeErrors.
    """
    pattern = "allocate memory|not enough memory|out of memory|bad_alloc|ALLOC(ATION)?_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error)))


def describe_device(device: torch.device) -> str:
    """Return the GPU's name, or the CPU architecture and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {count(torch.get_num_threads(), 'thread')}"
