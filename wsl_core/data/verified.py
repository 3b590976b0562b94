"""Adds the labels of `--verified` to a dataset."""

from os import PathLike, fspath
from typing import Any

from wsl_core.data.dataset import Dataset, Source
from wsl_core.data.loading import FRAME_NAME, FRAME_READER, is_frame
from wsl_core.errors import InputError
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import DatasetSpec


def add_verified_labels(dataset: Dataset, verified: Any) -> Dataset:
    """Return `dataset` with the labels in `verified`: a path, a data frame or a list of those."""
    items = verified if isinstance(verified, list | tuple) else [verified]
    if verified is None or not items:
        return dataset
    spec = get_registry().find_spec(DatasetSpec, FRAME_READER)
    assert spec.verified
    updated: Dataset = spec.import_object(spec.verified)(list(map(_make_source, items)), dataset)
    return updated


def _make_source(item: Any) -> Source:
    if is_frame(item):
        return Source(FRAME_NAME, data=item)
    if not isinstance(item, str | PathLike):
        raise InputError(
            f"verified must be a path, a data frame or a list of those, not {type(item).__name__}."
        )
    return Source(fspath(item))
