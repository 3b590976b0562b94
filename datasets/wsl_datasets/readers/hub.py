"""Cached reader of datasets on the Hugging Face Hub, or in its layout on disk."""

import itertools
import json
import logging
from pathlib import Path, PurePosixPath

import pyarrow as pa

from wsl_core import cached
from wsl_datasets.options import TableOptions
from wsl_datasets.readers.traversal import IMAGE_SUFFIXES
from wsl_datasets.tables.images import get_file_signature
from wsl_datasets.tables.indicators import merge_indicator_columns
from wsl_datasets.tables.table import Table

log = logging.getLogger("wsl")

LOCAL_CACHE_VERSION = 2
"""Increment it to read local datasets again. A remote one may be impossible to download again."""


def is_hub_layout(files: list[PurePosixPath]) -> bool:
    suffixes = {file.suffix.lower() for file in files}
    return bool(suffixes & {".parquet", ".arrow"}) and not suffixes & IMAGE_SUFFIXES


def read_local_table(directory: Path, files: list[PurePosixPath], options: TableOptions) -> Table:
    signatures = [(str(file), get_file_signature(directory / file)) for file in files]
    version = (LOCAL_CACHE_VERSION, signatures)
    return _read_cached_table(str(directory), str(directory.resolve()), version, options)


def read_remote_table(repository: str, options: TableOptions) -> Table:
    table = _read_cached_table(f"hf:{repository}", repository, None, options)
    table.notes.append("The Hub's data is cached. To fetch a newer version, clear wsl's cache.")
    return table


def _read_cached_table(source: str, path: str, version: object, options: TableOptions) -> Table:
    """Read the dataset `path` through the cache. A `version` of None means that it is remote."""

    def write_cache(file: Path) -> None:
        # Imported lazily: datasets takes a second to import, and a cache hit does not need it.
        from wsl_datasets.readers import hub_rows

        log.info("Reading %s into the cache.", source)
        batches = hub_rows.iterate_batches(source, path, options.sheet, is_remote=version is None)
        first = next(batches)
        with pa.ipc.new_file(str(file), first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write(batch)

    def read_cache(file: Path) -> pa.Table:
        return pa.ipc.open_file(pa.memory_map(str(file))).read_all()

    data = cached(("hub", path, options.sheet), version, write_cache, read_cache)
    notes = json.loads(data.schema.metadata.get(b"notes", "[]"))
    table = Table(source, data, options, image_directory=path, is_typed=True, notes=notes)
    table = merge_indicator_columns(table)
    declared = json.loads(data.schema.metadata[b"classes"])
    set_column, label_column = map(table.find_role_column, ("candidates", "label"))
    table.declared_classes = (
        table.declared_classes or declared.get(set_column) or declared.get(label_column)
    )
    return table
