"""Selection of the reader for a user's file, directory or `hf:owner/name`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa

from wsl_core import Column, Dataset, InputError, Rows, Source, Split, as_path
from wsl_datasets.options import TableOptions
from wsl_datasets.readers import arrays, directories, frames, hub, table_files
from wsl_datasets.readers.joins import add_splits_from_paths
from wsl_datasets.readers.traversal import IMAGE_SUFFIXES, list_files
from wsl_datasets.tables.dataset_builder import build_dataset, build_rows
from wsl_datasets.tables.images import decode_images
from wsl_datasets.tables.schema import expand_type_overrides
from wsl_datasets.tables.table import Table

log = logging.getLogger("wsl")


def load_dataset(source: Source, options: TableOptions) -> Dataset:
    path, options = as_path(source.name), expand_type_overrides(options)
    is_path = source.data is None and not source.name.startswith("hf:")
    name = path.resolve().name if is_path else source.name
    if path.suffix.lower() in arrays.SUFFIXES and path.is_file():
        if options.annotators:
            raise InputError(f"table.annotators names a table's columns, and {path} holds arrays.")
        return arrays.read_dataset(path, options, name)
    table = read_table(source, options)
    table.schema |= source.schema
    dataset = build_dataset(add_splits_from_paths(table), name)
    del table
    pa.default_memory_pool().release_unused()  # Otherwise, Arrow keeps the table's pages.
    return dataset


def load_rows(
    source: Source, shape: tuple[int, ...], columns: Sequence[Column] | None, options: TableOptions
) -> Rows:
    """Load prediction inputs for a model that takes `columns`, or else images of `shape`."""
    if isinstance(source.data, list):
        return Rows(Split(decode_images(source.data, shape, source.schema)))
    path, options = as_path(source.name), expand_type_overrides(options, ("id", "image"))
    if path.suffix.lower() in arrays.SUFFIXES and path.is_file():
        return arrays.read_rows(path, options)
    is_image_directory = source.data is None and not columns and path.is_dir()
    if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        table = directories.build_image_table(path.parent, [PurePosixPath(path.name)], options)
    elif is_image_directory and not hub.is_hub_layout(files := list_files(path)):
        table = directories.build_image_table(path, files, options)
    else:
        # The elements of a vector column are named column[index].
        feature_names = [re.sub(r"\[\d+]$", "", column.name) for column in columns or ()]
        feature_names += [column.name for column in columns or ()]
        text_names = [column.name for column in columns or () if column.categories is not None]
        options = replace(options, text="|".join([*text_names, options.text or ""]))
        table = read_table(source, options, feature_names)
    if table.options.id and not table.find_column(table.options.id):  # It may come from the run.
        log.warning(
            "%s has no column %s, so its rows are numbered.", table.source, table.options.id
        )
        table.options = replace(table.options, id=None)
    table.schema = dict(source.schema)
    return build_rows(table, shape, columns)


def read_table(source: Source, options: TableOptions, feature_names: Sequence[str] = ()) -> Table:
    if source.data is not None:
        return frames.read_table(source.data, options)
    name, path = source.name, as_path(source.name)
    if name.startswith("hf:"):
        return hub.read_remote_table(name.removeprefix("hf:"), options)
    if path.is_dir():
        if hub.is_hub_layout(files := list_files(path)):
            return hub.read_local_table(path, files, options)
        return directories.read_table(path, files, options, feature_names)
    if not path.is_file():  # Reading a pipe could block forever.
        raise InputError(f"{path} is neither a regular file nor a directory.")
    if path.suffix.lower() not in table_files.READERS:
        suffixes = ", ".join([*table_files.READERS, *arrays.SUFFIXES])
        raise InputError(f"{path} has an unsupported file type; expected one of {suffixes}.")
    return table_files.read_table(path, options, feature_names)
