"""Loaders of the registered benchmark datasets."""

import logging
import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from wsl_core import Dataset, InputError, Source
from wsl_datasets.catalog import IMAGE_DATASETS, REAL_WORLD_DATASETS
from wsl_datasets.options import TableOptions
from wsl_datasets.readers import arrays, hub
from wsl_datasets.readers.traversal import list_files
from wsl_datasets.tables.dataset_builder import build_dataset
from wsl_datasets.tables.table import Table

log = logging.getLogger("wsl")


def load_image_dataset(source: Source, options: object) -> Dataset:
    """Load an image dataset from `--data-dir` if it is there, or else from the Hub."""
    entry, root = IMAGE_DATASETS[source.name], source.data_dir
    # Checked first: on a case-insensitive file system, torchvision's MNIST/ also matches mnist/.
    if root and entry.torchvision and (root / entry.torchvision[1]).exists():
        from wsl_datasets.readers import torchvision_files

        dataset = torchvision_files.read_dataset(entry.torchvision[0], root)
    else:
        table = _read_hub_table(source)
        # Tiny ImageNet's labeled evaluation split is called valid.
        split = table.data["split"]
        if not pc.any(pc.equal(split, "test")).as_py():
            split = pc.if_else(pc.equal(split, "train"), split, pa.scalar("test"))
            table.data = table.data.drop_columns("split").append_column("split", split)
        dataset = build_dataset(table, source.name)
    return replace(dataset, name=source.name, mirror=entry.mirror, photos=False)


def _read_hub_table(source: Source) -> Table:
    entry, root = IMAGE_DATASETS[source.name], source.data_dir
    options = TableOptions(sheet=entry.config)
    if root and (directory := root / source.name).is_dir():
        return hub.read_local_table(directory, list_files(directory), options)
    if root:
        log.warning("%s has no %s directory, so the Hub's copy is used.", root, source.name)
    try:
        return hub.read_remote_table(entry.repository, options)
    except InputError as error:
        raise InputError(
            f"{error} Without the Hub, put a copy in DIR/{source.name} and pass --data-dir DIR."
        ) from error


def load_real_world_dataset(source: Source, options: object) -> Dataset:
    """Load a `.mat` dataset from `--data-dir`. These datasets may not be redistributed."""
    entry = REAL_WORLD_DATASETS[source.name]
    expected = {_normalize_stem(source.name), _normalize_stem(entry.file.removesuffix(".mat"))}
    for path in sorted(source.data_dir.glob("[!.]*.mat")) if source.data_dir else ():
        if _normalize_stem(path.stem) in expected:
            return arrays.read_dataset(path, TableOptions(), source.name)
    location = source.data_dir or "a directory passed as --data-dir"
    raise InputError(
        f"{source.name} needs {entry.file}. Get it from {entry.url}, and put it in {location}."
    )


def _normalize_stem(stem: str) -> str:
    return re.sub(r"[^a-z0-9]", "", stem.lower())
