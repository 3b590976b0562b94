"""Validates components and their hooks' results, so that an error names its cause."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from wsl_core.errors import InputError, TrainingError
from wsl_core.formatting import count
from wsl_core.learners.neural.components import (
    Algorithm,
    Output,
    Regularizer,
    Selection,
    Selector,
    Task,
    TrainingComponent,
)
from wsl_core.learners.neural.network import Network

logger = logging.getLogger("wsl")

REQUIRED_HOOKS = {
    Algorithm: {"loss": "self, batch"},
    Selector: {"observe": "self, predictions", "select": "self"},
    Regularizer: {"loss": "self, net, batch"},
}
"""The parameters of the methods that each base class requires."""
HOOK_ALIASES = {
    "on_epoch_start": "begin_epoch",
    "on_epoch_end": "end_epoch",
    "rows": "select_rows",
    "select_rows": "rows",
}
"""Maps a hook's name in another framework or base class to its name here."""


def construct_component(cls: Any, task: Task, options: object) -> Any:
    """Return `cls(task, options)`, after validating its initialization and its hooks."""
    try:
        component = cls(task, options)
    except AttributeError as error:
        if "Module.__init__" not in str(error):
            raise
        component = None
    if component is None or (
        isinstance(component, TrainingComponent) and not hasattr(component, "_pending_metrics")
    ):
        raise InputError(
            f"{cls.__name__}.__init__ must call super().__init__(task, options) first."
        )
    for base in REQUIRED_HOOKS:
        if isinstance(component, base):
            _validate_hooks(component, base)
    _validate_attributes(component)
    return component


def validate_output(algorithm: Algorithm, result: object) -> Output:
    """Return the result of `algorithm.loss` as an `Output` with a 0-dim `"loss"`."""
    output: dict[str, Any] = result if isinstance(result, dict) else {"loss": result}
    source = f"{type(algorithm).__name__}.loss"
    if not isinstance(output.get("loss"), Tensor):
        raise TrainingError(
            f'{source} returned no tensor. Return the loss, or a dict with it under "loss".'
        )
    validate_scalar_loss(algorithm, output["loss"])
    for key, value in output.items():
        if not isinstance(value, Tensor):
            raise TrainingError(
                f"{source} returned {describe_value(value)} under {key!r}; expected a tensor. "
                "To record a number, call self.log_metric(name, value)."
            )
    return output


def validate_scalar_loss(component: nn.Module, loss: object) -> None:
    """Raise TrainingError unless `loss` is a 0-dim tensor or a number."""
    if not _is_scalar(loss):
        raise TrainingError(
            f"{type(component).__name__}.loss returned {describe_value(loss)}; expected a tensor "
            "of shape (), as .mean() gives."
        )


def validate_row_mask(component: Algorithm | Regularizer, hook: str, row_mask: object) -> None:
    """Raise TrainingError unless the result of the method `hook` is an (N,) bool tensor."""
    source = f"{type(component).__name__}.{hook} returned"
    _validate_tensor(source, row_mask, (component.task.num_rows,))


def validate_epoch_metrics(algorithm: Algorithm, metrics: object) -> Mapping[str, Any]:
    """Return the result of `algorithm.end_epoch` as a mapping, which is empty for None."""
    if not isinstance(metrics, Mapping | None):
        raise TrainingError(
            f"{type(algorithm).__name__}.end_epoch returned {describe_value(metrics)}; expected a "
            "dict of metrics, or None."
        )
    return metrics or {}


def validate_selections(selector: Selector, selections: object) -> list[Selection] | None:
    """Return the result of `selector.select`, with each `ratio` converted to a float."""
    if selections is None:
        return None
    source = f"{type(selector).__name__}.select returned"
    if not isinstance(selections, Sequence) or len(selections) != selector.peers:
        raise TrainingError(
            f"{source} {describe_value(selections)}; expected a list of length {selector.peers}, "
            f"with one Selection per peer (peers = {selector.peers}), or None."
        )
    shape = tuple(selector.task.candidates.shape)
    for index, selection in enumerate(selections):
        if not isinstance(selection, Selection):
            raise TrainingError(
                f"{source} {describe_value(selection)} at index {index}; expected a Selection."
            )
        prefix = f"{source} a Selection at index {index} whose field"
        _validate_tensor(f"{prefix} rows is", selection.rows, shape[:1])
        _validate_tensor(f"{prefix} candidates is", selection.candidates, shape)
        _validate_tensor(f"{prefix} selected is", selection.selected, shape[:1])
        if selection.targets is not None:
            _validate_tensor(f"{prefix} targets is", selection.targets, shape, is_float=True)
        if not _is_scalar(selection.ratio):
            raise TrainingError(
                f"{prefix} ratio is {describe_value(selection.ratio)}; expected a number."
            )
    return [replace(selection, ratio=float(selection.ratio)) for selection in selections]


def find_trained_network(algorithm: Algorithm) -> str:
    """Return the name of the submodule to regularize: `net`, or its student if it is frozen."""
    if not _is_frozen(algorithm.net):
        return "net"
    names: list[str] = [
        name
        for name, module in algorithm.named_modules()
        if isinstance(module, Network) and not _is_frozen(module)
    ]
    if len(names) != 1:
        found = f" ({', '.join(names)})" if names else ""
        raise InputError(
            f"The regularizer needs one network to train, but {type(algorithm).__name__}.net is "
            f"frozen and the algorithm has {count(len(names), 'trainable Network')}{found}. "
            "Train self.net, and assign the network that predicts to self.prediction_net."
        )
    return names[0]


def describe_value(value: object) -> str:
    """Describe the type of `value` for an error message, with its shape and dtype or length."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)} and dtype {value.dtype}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"an object of type {type(value).__name__}"


def _is_scalar(value: object) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, Real)


def _is_frozen(network: nn.Module) -> bool:
    """Return whether `network` has parameters, and none requires a gradient."""
    return {parameter.requires_grad for parameter in network.parameters()} == {False}


def _validate_tensor(
    source: str, value: object, shape: tuple[int, ...], is_float: bool = False
) -> None:
    """Raise TrainingError unless `value` is a tensor of `shape` and of bool or float dtype."""
    if not (
        isinstance(value, Tensor)
        and value.shape == shape
        and (value.is_floating_point() if is_float else value.dtype == torch.bool)
    ):
        dtype = "a floating-point dtype" if is_float else "dtype torch.bool"
        raise TrainingError(
            f"{source} {describe_value(value)}; expected a tensor of shape {shape} and {dtype}."
        )


def _validate_attributes(component: object) -> None:
    """Raise InputError for an invalid `Selector.peers` or `Algorithm.prediction_net`."""
    name = type(component).__name__
    if isinstance(component, Selector):
        peer_count: object = component.peers
        if not isinstance(peer_count, Integral) or int(peer_count) < 1:
            raise InputError(f"{name}.peers is {peer_count!r}; expected a positive integer.")
    if isinstance(component, Algorithm):
        network: object = component.prediction_net
        if network is not component.net and not isinstance(network, Network):
            raise InputError(
                f"{name}.prediction_net is {describe_value(network)}; expected a Network, such as "
                "copy.deepcopy(self.net) or the .module of an AveragedModel."
            )


def _validate_hooks(component: nn.Module, base: Any) -> None:
    """Warn about methods that look like misspelled hooks, and raise for a missing required one."""
    cls = type(component)
    missing_hooks = [
        hook
        for hook in _list_hooks(base)
        if getattr(cls, hook) is getattr(base, hook) and hook not in vars(component)
    ]
    methods = dict(inspect.getmembers(cls, inspect.isfunction))
    called_names = {name for method in methods.values() for name in method.__code__.co_names}
    for name in sorted(methods.keys() - called_names - set(dir(base))):
        if name.startswith("_"):
            continue
        if matches := get_close_matches(HOOK_ALIASES.get(name, name), missing_hooks, 1, 0.8):
            logger.warning("wsl never calls %s.%s. Did you mean %s?", cls.__name__, name, *matches)
        elif name in _list_hooks(Algorithm):
            logger.warning(
                "wsl never calls %s.%s: a %s has no such hook.", cls.__name__, name, base.__name__
            )
    for hook, parameters in REQUIRED_HOOKS[base].items():
        if hook in missing_hooks:
            raise InputError(f"{cls.__name__} needs a method {hook}({parameters}).")


def _list_hooks(base: type) -> list[str]:
    """Return the names of the public methods that `base` itself defines."""
    return [
        name
        for name, value in vars(base).items()
        if inspect.isfunction(value) and not name.startswith("_")
    ]
