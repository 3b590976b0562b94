"""Finds and loads the dataset that a run's settings name."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsl_core.config.image_defaults import get_reader_defaults
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.run_config import Component
from wsl_core.config.schema import ComponentConfig
from wsl_core.data.dataset import Column, Dataset, Rows, Source
from wsl_core.data.limits import find_inputs_error, refuse_too_large
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.formatting import as_path
from wsl_core.plugins.options import list_option_keys, parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import DatasetSpec

log = logging.getLogger("wsl")

IN_MEMORY = DatasetSpec(name="memory", summary="A Dataset given in Python.", target="")
FRAME_READER = "table"
"""The registered reader that takes data frames and images in `Source.data`."""
FRAME_NAME = "frame"


def is_frame(data: object) -> bool:
    """Return whether `data` is a pandas or Polars data frame, or an Arrow table."""
    return hasattr(data, "__arrow_c_stream__")


def get_dataset_key(overrides: ConfigOverrides) -> str:
    """Return a key that is equal for all settings that load the same data."""
    if isinstance(dataset := overrides.get("data"), Dataset):
        return dataset.name + dataset.fingerprint
    if is_frame(dataset):
        return repr((id(dataset), _find_frame_reader(overrides).options))
    reader = _find_reader(parse_options(ComponentConfig, overrides).data, overrides)
    return repr((reader.name, reader.options, overrides.get("defaults") == "0.2"))


def load_dataset(
    overrides: ConfigOverrides, data_dir: str | Path | None = None
) -> tuple[Component[DatasetSpec], Dataset]:
    """Return the reader that the `data` setting selects, and the dataset that it loads."""
    if isinstance(dataset := overrides.get("data"), Dataset):
        return Component.from_settings(IN_MEMORY, {}, dataset.name), dataset
    schema = {"defaults": "0.2"} if overrides.get("defaults") == "0.2" else {}
    if is_frame(dataset):
        reader = _find_frame_reader(overrides)
        return reader, reader.spec.load()(Source(FRAME_NAME, None, schema, dataset), reader.options)
    name = parse_options(ComponentConfig, overrides).data
    data_dir = data_dir or os.environ.get("WSL_DATA_DIR")
    directory = as_path(data_dir) if data_dir else None
    if directory and not directory.is_dir():
        raise InputError(f"--data-dir (or WSL_DATA_DIR) is {directory}, which is not a directory.")
    reader = _find_reader(name, overrides)
    is_shadowed = not reader.spec.accepts and Path(name).exists()
    if is_shadowed and not (directory and directory.samefile(".")):
        log.warning("Using the registered %s. For the local copy, give --data ./%s", name, name)
    loaded: Dataset = reader.spec.load()(Source(name, directory, schema), reader.options)
    for text in (name, loaded.name, loaded.origin):
        if text.encode(errors="replace").decode() != text:  # config.json could not store it.
            raise InputError(f"The name {text} is not UTF-8. Rename it.")
    return reader, loaded


def load_rows(
    data: Any,
    shape: tuple[int, ...],
    columns: tuple[Column, ...] | None,
    overrides: ConfigOverrides,
    run_settings: ConfigOverrides,
    schema: Mapping[str, Any],
) -> Rows:
    """Load new inputs with a model's row `shape` and `columns`, and its run's reader options.

    `data` is a path, a data frame, an Arrow table, or a list of PIL images or image paths.
    """
    if isinstance(data, str | os.PathLike):
        source = Source(name := os.fspath(data), schema=schema)
        spec = _find_reader(name, overrides).spec
    elif is_frame(data) or (isinstance(data, list) and data and columns is None):
        source = Source(name := FRAME_NAME, schema=schema, data=data)
        spec = _find_frame_reader(overrides).spec
    else:
        images = ", a non-empty list of images" if columns is None else ""
        raise InputError(
            f"The model takes a path{images}, a data frame or an Arrow table, not "
            f"{type(data).__name__}."
        )
    if spec.rows is None:
        raise InputError(
            f"predict takes a file or a directory, and {name} is a registered dataset."
        )
    valid_keys = list_option_keys(spec.options, spec.option_prefix)
    if unknown_keys := overrides.keys() - set(valid_keys):
        raise make_unknown_name_error("option", min(unknown_keys), valid_keys)
    inherited_keys = {spec.option_prefix + key for key in spec.remembered} & run_settings.keys()
    settings = {key: run_settings[key] for key in inherited_keys} | overrides
    options = Component.from_settings(spec, settings).options
    rows: Rows = spec.import_object(spec.rows)(source, shape, columns, options)
    refuse_too_large(name, len(rows.split), 1, rows.split.inputs.shape[1:])
    if error := find_inputs_error(rows.split.inputs):
        raise InputError(f"In {name}, {error}.")
    return rows


def _find_frame_reader(overrides: ConfigOverrides) -> Component[DatasetSpec]:
    spec = get_registry().find_spec(DatasetSpec, FRAME_READER)
    return Component.from_settings(spec, get_reader_defaults(overrides) | overrides, FRAME_NAME)


def _find_reader(name: str, overrides: ConfigOverrides) -> Component[DatasetSpec]:
    """Look up the registered dataset or the file reader for `name`, and parse its options."""
    try:
        spec = get_registry().find_spec(DatasetSpec, name)
    except InputError:
        if os.sep in name or "." in name:
            _validate_path_exists(name)
        raise
    return Component.from_settings(spec, get_reader_defaults(overrides) | overrides, name)


def _validate_path_exists(name: str) -> None:
    try:
        as_path(name).stat()
    except (FileNotFoundError, ValueError):  # ValueError: a NUL in the name.
        raise InputError(f"{name}: there is no such file or directory.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
