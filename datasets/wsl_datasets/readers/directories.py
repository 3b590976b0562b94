"""Reader of directories: images in class subdirectories, or tables with or without images."""

import logging
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path, PurePosixPath

import pyarrow as pa

from wsl_core import InputError, listing
from wsl_datasets.image_options import ImageOptions
from wsl_datasets.options import TableOptions
from wsl_datasets.readers import table_files
from wsl_datasets.readers.class_directories import (
    infer_splits_and_classes,
    resolve_held_out_classes,
)
from wsl_datasets.readers.joins import get_path_split, join_tables
from wsl_datasets.readers.traversal import filter_images, list_files
from wsl_datasets.tables.missing_labels import is_missing_marker
from wsl_datasets.tables.table import Table

log = logging.getLogger("wsl")


def build_image_table(directory: Path, files: list[PurePosixPath], options: TableOptions) -> Table:
    """Return a table whose only column holds the paths of the images among `files`."""
    if not (paths := _format_paths(directory, filter_images(files))):
        raise InputError(f"There is no image in {directory}.")
    data = pa.table({"image": paths})
    return Table(str(directory), data, TableOptions(size=options.size), str(directory))


def read_table(
    directory: Path,
    files: list[PurePosixPath],
    options: TableOptions,
    feature_names: Collection[str],
) -> Table:
    """Join the tables among `files` or, if there are none, read class subdirectories."""
    images, tables = filter_images(files), {}
    for file in files:
        is_table = file.suffix.lower() in table_files.READERS and file.suffix != ".txt"
        if is_table and (len(file.parts) == 1 or (len(file.parts) == 2 and get_path_split(file))):
            table = table_files.read_table(directory / file, options, feature_names)
            if images and table.find_column("suspect_score") and table.find_column("verified"):
                continue  # The output of `wsl labels --review`.
            # With images, use only a table that lists them: not, say, the output of `wsl labels`.
            if not images or table.find_role_column("image"):
                tables[file] = table
            elif table.find_role_column("candidates") and not table.find_column("suspect"):
                table.require_column("image")
    if tables:
        return join_tables(directory, tables, len(images))
    if not images:
        raise InputError(f"There is no image and no table in {directory}.")
    if options.annotators:
        raise InputError(
            f"table.annotators names columns, and no table in {directory} lists images."
        )
    return _read_class_directories(directory, options)


def _format_paths(directory: Path, images: list[PurePosixPath]) -> list[str]:
    """Convert paths to strings. They become ids and class names, so they must be UTF-8."""
    paths = list(map(str, images))
    if invalid := [path for path in paths if path.encode(errors="replace").decode() != path]:
        raise InputError(
            f"In {directory}, these names are not UTF-8: {listing(invalid)}. Rename them."
        )
    return paths


def _read_class_directories(directory: Path, options: TableOptions) -> Table:
    """Read [SPLIT/]CLASS/IMAGE. CLASS may be a candidate set, a|b, or absent if unlabeled."""
    images = filter_images(list_files(directory, has_class_directories=True))
    splits, names = infer_splits_and_classes(directory, images, options.class_level)
    names, notes = resolve_held_out_classes(directory, splits, names)
    class_directories = sorted(set(names) - {""})
    if len(class_directories) < 2 and not any("|" in name for name in names):
        raise InputError(
            f"{directory} needs a subdirectory for each class, or a table with image and "
            f"candidates columns. Class directories found: {listing(class_directories) or 'none'}."
        )
    columns = {"image": _format_paths(directory, images), "split": splits}
    columns["label"] = [None if "|" in name else name for name in names]
    train_names = (name for name, split in zip(names, splits, strict=True) if split != "test")
    if any(not name or "|" in name or is_missing_marker(name) for name in train_names):
        columns["candidates"] = [*names]
    else:
        log.info(
            "Every image in %s has one class, from its directory: %s. Put unlabeled images in "
            "unlabeled/, and ambiguous ones in a directory such as a|b.",
            directory,
            listing(class_directories),
        )
    image_options = {field.name: getattr(options, field.name) for field in fields(ImageOptions)}
    options = TableOptions(**image_options, case="keep", separator="|", classes=options.classes)
    return Table(str(directory), pa.table(columns), options, str(directory), notes=notes)
