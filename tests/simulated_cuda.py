"""A simulated GPU: tensors that are on `cuda:0` for Python and ATen, and compute on the CPU.

`install_simulator()` patches torch for the rest of the process, so call it in a subprocess. It
needs a CUDA build of torch, but no driver.
"""

import gc
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # Before torch.cuda is patched, or Dynamo's function table has duplicates.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wsl_core.authoring.capture_check import find_capture_error
from wsl_core.authoring.device_rules import (
    find_rejected_cpu_tensors,
    list_tensors,
    list_written_tensors,
)

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
DEVICE_NAME = "Simulated GPU"
MEMORY_BYTES = 80 * 2**30
PROPERTIES = SimpleNamespace(name=DEVICE_NAME, major=9, minor=0, total_memory=MEMORY_BYTES)
state = SimpleNamespace(
    capturing_graph=None, generator=torch.Generator(), operation_count=0, replay_count=0
)


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = (host.shape, host.stride(), host.storage_offset())
        self = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=GPU)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch_operation(func, args, kwargs or {})

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __repr__(self):
        return f"SimulatedTensor({self.host})"

    def tolist(self):
        return self.cpu().tolist()


class FactoryMode(TorchDispatchMode):
    """Intercepts the operations that have `device="cuda"` and no simulated input."""

    @classmethod
    def ignore_compile_internals(cls):
        """Let Dynamo trace CPU code, which it otherwise skips under a dispatch mode."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch_operation(func, args, kwargs or {})


def _is_simulated(tensor):
    return isinstance(tensor, SimulatedTensor)


def _map_tensors(function, value):
    """Apply `function` to each tensor in `value`. Several times faster than pytree's tree_map."""
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _dispatch_operation(func, args, kwargs):
    target_device, inputs = kwargs.get("device"), list_tensors(args, kwargs)
    wrappers = {id(tensor.host): tensor for tensor in inputs if _is_simulated(tensor)}
    is_gpu_output = target_device.type == "cuda" if target_device else bool(wrappers)
    if not (wrappers or is_gpu_output):
        return func(*args, **kwargs)
    state.operation_count += 1
    _validate_operation(func, args, kwargs)
    if state.capturing_graph:
        is_transfer = not (is_gpu_output and all(map(_is_simulated, inputs)))
        if (
            error := "copies to or from the CPU"
            if is_transfer
            else find_capture_error(func, args, kwargs)
        ):
            raise RuntimeError(f"{func} is not permitted when a stream is capturing: it {error}.")
    args, kwargs = _map_tensors(lambda tensor: getattr(tensor, "host", tensor), (args, kwargs))
    if target_device:
        kwargs["device"] = CPU
    is_inplace_view = torch.Tag.inplace_view in func.tags  # For example, unsqueeze_.
    is_captured = state.capturing_graph and not func.is_view and not is_inplace_view
    result = (state.capturing_graph.capture_kernel if is_captured else _run_kernel)(
        func, args, kwargs
    )
    if is_inplace_view:
        with torch._C._DisableTorchDispatch():
            wrappers[id(result)].data = SimulatedTensor(result)
    if not is_gpu_output:
        return result

    host_inputs = list_tensors(args, kwargs)

    def wrap_output(output):
        is_written_input = func._schema.is_mutable and any(output is t for t in host_inputs)
        return wrappers.get(id(output), output) if is_written_input else SimulatedTensor(output)

    return _map_tensors(wrap_output, result)


def _run_kernel(func, args, kwargs):
    """Run `func` on CPU tensors. Random operations use the simulated device's generator."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return func(*args, **kwargs)
    with torch.random.fork_rng([]):
        torch.set_rng_state(state.generator.get_state())
        result = func(*args, **kwargs)
        state.generator.set_state(torch.get_rng_state())
    return result


def _validate_operation(func, args, kwargs):
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CUDA"):
        raise RuntimeError(f"{func} has no CUDA kernel.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} received a CPU generator.")
    if find_rejected_cpu_tensors(func, args, kwargs, _is_simulated):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
    if func.overloadpacket.__name__.startswith("_fused_"):
        tensor_lists = [value for value in args[:4] if isinstance(value, list) and value]
        if len({tuple(map(_get_layout, tensors)) for tensors in tensor_lists}) > 1:
            raise RuntimeError(f"{func} requires tensor lists with the same dtype and strides.")


def _get_layout(tensor):
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.dtype, *((size, stride) for size, stride in dimensions if size > 1)


class SimulatedGraph:
    """A CUDA graph: capture has no side effects; replay reruns the kernels on the same memory."""

    def __init__(self):
        self.kernels, self.overwritten_values = [], []

    def capture_kernel(self, func, args, kwargs):
        written_tensors = list_written_tensors(func, args, kwargs)
        self.overwritten_values += [(tensor.detach(), tensor.clone()) for tensor in written_tensors]
        result = _run_kernel(func, args, kwargs)
        # Detached aliases keep the current shapes, whatever in-place views follow.
        kernel = _map_tensors(torch.detach, (func, args, kwargs, tree_leaves(result)))
        self.kernels.append(kernel)
        return result

    @torch.no_grad()
    def replay(self):
        state.replay_count += 1
        for func, args, kwargs, outputs in self.kernels:
            results = tree_leaves(_run_kernel(func, args, kwargs))
            for output, result in zip(outputs, results, strict=True):
                if output is not None and output.data_ptr() != result.data_ptr():
                    output.copy_(result)


@contextmanager
def _capture_graph(graph, *args, **kwargs):
    state.capturing_graph, rng_state = graph, state.generator.get_state()
    try:
        yield
    finally:
        state.capturing_graph = None
    state.generator.set_state(rng_state)
    for tensor, value in reversed(graph.overwritten_values):
        tensor.copy_(value)


@torch.no_grad()
def _run_backward(loss):
    """Call the autograd nodes in topological order. torch's engine needs the driver's streams."""
    dependency_counts, stack = Counter(), [loss.grad_fn]
    while stack:
        for node, _ in stack.pop().next_functions:
            dependency_counts[node] += 1
            if node and dependency_counts[node] == 1:
                stack.append(node)
    ready_nodes, gradients = [loss.grad_fn], {(loss.grad_fn, 0): torch.ones_like(loss)}
    while ready_nodes:
        node = ready_nodes.pop()
        inputs = [gradients.pop((node, index), None) for index in range(len(node._input_metadata))]
        outputs = tree_leaves((node if callable(node) else node.apply)(*inputs))
        for edge, gradient in zip(node.next_functions, outputs, strict=False):
            next_node, index = edge
            if next_node and gradient is not None:
                expected = next_node._input_metadata[index]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
            dependency_counts[next_node] -= 1
            if next_node and not dependency_counts[next_node]:
                ready_nodes.append(next_node)


def install_simulator():
    """Make torch report one CUDA device of compute capability 9.0, and simulate it."""
    stream, cpu_backward = SimpleNamespace(wait_stream=lambda other: None), torch.Tensor.backward
    vars(torch.cuda).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda device=None: PROPERTIES,
        get_device_name=lambda device=None: DEVICE_NAME,
        get_device_capability=lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        get_arch_list=lambda: ["sm_90"],
        is_bf16_supported=lambda including_emulation=True: True,
        mem_get_info=lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
        get_rng_state=lambda device="cuda": state.generator.get_state(),
        set_rng_state=lambda rng_state, device="cuda": state.generator.set_state(rng_state),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), state.generator.manual_seed),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *device: None),
        **dict.fromkeys(("Stream", "current_stream"), lambda *device: stream),
        # A class, because torch passes torch.cuda.device to isinstance.
        **dict.fromkeys(("device", "stream"), type("device", (nullcontext,), {})),
        CUDAGraph=SimulatedGraph,
        graph=_capture_graph,
    )
    torch.backends.cudnn.enabled = False
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.backward = lambda loss: (_run_backward if loss.is_cuda else cpu_backward)(loss)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    FactoryMode().__enter__()
    gc.set_threshold(100_000)
    gc.freeze()  # The engine collects before each capture, and would traverse all of torch.
