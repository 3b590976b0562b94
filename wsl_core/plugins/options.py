"""Typed options: frozen dataclasses whose fields carry their help text and their bounds."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Number
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from wsl_core.errors import InputError

MAX_FLOAT = 1e30
"""Option values are combined with float32 tensors."""
TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "text"}
BOUND_NAMES = {"low": "from", "above": "above", "high": "up to"}


@dataclass(frozen=True)
class Share:
    """A number of epochs in a recipe or a preset, as the fraction `share` of the run's epochs."""

    share: float

    def to_epoch_count(self, total_epochs: int) -> int:
        return max(1, round(self.share * total_epochs))

    def __str__(self) -> str:
        return f"{self.share:.0%} of the epochs"


def option[T](
    default: T,
    help: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    identifies: Literal["always", "if changed", "never"] = "always",
) -> T:
    """Declare a field of an options dataclass.

    Args:
        default: The default value.
        help: The description that `wsl list` shows.
        low: An inclusive lower bound.
        above: An exclusive lower bound.
        high: An inclusive upper bound.
        identifies: When the value enters the run's hash. With "if changed", it does so only when it
            differs from `default`, so adding the option keeps existing run directories. With
            "never", a run may resume with another value.

    Returns:
        A dataclass field, typed as its value.
    """
    bounds = {"low": low, "above": above, "high": high}
    return field(default=default, metadata={"help": help, "identifies": identifies, **bounds})


def get_unhashed_keys(options: Any, prefix: str = "") -> list[str]:
    """Return the keys of the `options` instance whose current values stay out of the run's hash."""
    return [
        prefix + item.name
        for item in fields(options)
        if (policy := item.metadata.get("identifies")) == "never"
        or (policy == "if changed" and getattr(options, item.name) == item.default)
    ]


def list_option_keys(options_class: type, prefix: str = "") -> list[str]:
    return [prefix + item.name for item in fields(options_class)]


def parse_options[T](options_class: type[T], values: Mapping[str, object], prefix: str = "") -> T:
    """Build `options_class` from the entries of `values` that name its fields, as text or typed."""
    annotations = get_type_hints(options_class)
    return options_class(
        **{
            item.name: _parse_value(key, values[key], annotations[item.name], item)
            for item in fields(options_class)  # type: ignore[arg-type]
            if (key := prefix + item.name) in values
        }
    )


def describe_allowed_values(annotation: Any, item: Field[Any]) -> str:
    """Describe the type and the bounds of an option, as in "an integer from 1"."""
    if type(None) in get_args(annotation):
        return describe_allowed_values(get_args(annotation)[0], item)
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(str, get_args(annotation)))
    bounds = [
        f"{name} {item.metadata[bound]:,}"
        for bound, name in BOUND_NAMES.items()
        if item.metadata.get(bound) is not None
    ]
    return " ".join([TYPE_NAMES.get(annotation, str(annotation)), *bounds])


def _parse_value(key: str, value: Any, annotation: Any, item: Field[Any]) -> object:
    """Convert `value` to the option's type, and validate its bounds."""
    actual = repr(value)[:80] if isinstance(value, str | Number | list) else type(value).__name__
    error = InputError(f"{key} must be {describe_allowed_values(annotation, item)}, not {actual}.")
    if getattr(value, "ndim", None) == 0:  # A NumPy scalar, as from a loop over np.linspace.
        value = value.item()
    try:
        if isinstance(value, str) and float in (annotation, *get_args(annotation)):
            value = float(value)  # msgspec parses JSON numbers only, which excludes ".5".
        value = msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, ValueError):
        raise error from None
    if isinstance(value, int | float):
        low, above, high = map(item.metadata.get, BOUND_NAMES)
        if (
            not abs(value) < math.inf
            or (low is not None and value < low)
            or (above is not None and value <= above)
            or (high is not None and value > high)
        ):
            raise error
    if isinstance(value, float) and abs(value) > MAX_FLOAT:
        raise InputError(f"{key} is {value:g}; the limit is {MAX_FLOAT:g}.")
    return value
