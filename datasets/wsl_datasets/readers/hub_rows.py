"""Reading of a Hugging Face dataset's rows with the `datasets` library."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets.packaged_modules.cache.cache import Cache
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from wsl_core import InputError, listing
from wsl_datasets.readers import hub_validation
from wsl_datasets.readers.traversal import list_files
from wsl_datasets.tables.table import SPLIT_ALIASES, normalize_name

NETWORK_ERRORS = (ConnectionError, httpx.TransportError)


@dataclass
class HubSplits:
    """A dataset's splits by name, and what their rows do not record."""

    rows_by_split: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)
    """The class names of each ClassLabel column that is read as text."""


def iterate_batches(
    source: str, path: str, config: str | None, is_remote: bool
) -> Iterator[pa.Table]:
    """Yield the train, validation and test rows in batches of one schema, with class names."""
    try:
        if is_remote:
            splits = _load_remote_splits(path, config)
        elif any(Path(path, marker).exists() for marker in ("dataset_dict.json", "state.json")):
            splits = _load_saved_splits(path)
        else:
            splits = _load_local_splits(path, config)
        yield from _convert_splits(splits, is_remote)
    except Exception as error:  # datasets propagates the exceptions of many libraries.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        hint = " Pass --set table.sheet=CONFIG." if "onfig name" in cause else ""
        raise InputError(f"Cannot read {source}: {cause}.{hint}") from error


def _load_remote_splits(repository: str, config: str | None) -> HubSplits:
    """Stream from the Hub or, if it is unreachable, load from the cache of `datasets`."""
    try:
        files = hub_validation.validate_repository(repository)
    except NETWORK_ERRORS as network_error:
        # load_dataset uses this builder too, but only after retrying the network.
        name = repository.partition("/")[2]
        try:
            builder = Cache(None, name, config, version="auto", hash="auto", repo_id=repository)
        except ValueError as error:
            raise InputError(f"{str(network_error).rstrip('.')}. {error}") from network_error
        splits = _select_known_splits(builder.as_dataset())
        splits.notes.append("The Hub was unreachable, so Hugging Face's cached copy was read.")
        return splits
    splits = _stream_splits(repository, config)
    if any(file.lower().endswith(hub_validation.TABLE_SUFFIXES) for file in files):
        builder = datasets.load_dataset_builder(repository, config)
        splits.notes += _describe_skipped_files(
            hub_validation.find_unassigned_files(builder, files)
        )
    return splits


def _describe_skipped_files(files: list[str]) -> list[str]:
    return [f"Skipped files that belong to no split: {listing(files)}."] if files else []


def _load_saved_splits(path: str) -> HubSplits:
    """Load a directory that `save_to_disk` wrote."""
    saved = datasets.load_from_disk(path, keep_in_memory=False)
    splits = _select_known_splits(saved if isinstance(saved, Mapping) else {"train": saved})
    for rows in splits.rows_by_split.values():
        hub_validation.validate_data_files(file["filename"] for file in rows.cache_files)
        rows.data.validate(full=True)  # A corrupt offset would cause an out-of-bounds read.
    return splits


def _load_local_splits(path: str, config: str | None) -> HubSplits:
    hub_validation.validate_directory(path)
    if datasets.get_dataset_config_names(path) == ["default"]:
        config = None
    builder = datasets.load_dataset_builder(path, config)
    files = builder.config.data_files
    hub_validation.validate_data_files(
        file for name in files if normalize_name(str(name)) in SPLIT_ALIASES for file in files[name]
    )
    unassigned = hub_validation.find_unassigned_files(builder, map(str, list_files(Path(path))))
    # A card may select files deliberately, and a shard's name starts with its own split.
    parts = [
        file
        for file in unassigned
        if file.endswith((".parquet", ".arrow")) and not hub_validation.SHARD_PATTERN.match(file)
    ]
    if parts and not any(Path(path, card).is_file() for card in hub_validation.CARD_FILES):
        raise InputError(
            f"these files belong to no split: {listing(parts)}. Start their names with train, "
            "validation or test, as in train-2.parquet, or move them out of the directory"
        )
    splits = _stream_splits(path, config)
    splits.notes += _describe_skipped_files(unassigned)
    return splits


def _stream_splits(path: str, config: str | None) -> HubSplits:
    # Streaming fetches only the splits that are read (SVHN's `extra` has 531,131 images), and
    # leaves no second copy next to wsl's cache.
    splits = datasets.load_dataset(path, config, streaming=True)
    first, classes = next(iter(splits.values())), {}
    if first.info.builder_name == "csv":  # pandas would read the id 007 as 7, and NA as missing.
        classes = hub_validation.get_class_names(first.features or {})
        # As Arrow, since decoding a row would fetch any URL in an image column.
        columns = next(first.with_format("arrow").iter(batch_size=1)).column_names
        text = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
        splits = datasets.load_dataset(
            path, config, streaming=True, features=text, keep_default_na=False
        )
    elif first.info.builder_name == "imagefolder":
        builder = datasets.load_dataset_builder(path, config)
        builder.config.decode_num_threads = 0  # Otherwise each JPEG is decoded and re-encoded.
        splits = builder.as_streaming_dataset()
    return replace(_select_known_splits(splits), classes=classes)


def _select_known_splits(available: Mapping[str, Any]) -> HubSplits:
    known = {
        name: rows for name, rows in available.items() if normalize_name(name) in SPLIT_ALIASES
    }
    if not known:
        raise InputError("it has no train, validation or test split")
    splits = HubSplits(known)
    if skipped := [name for name in available if name not in known]:
        splits.notes.append(
            f"Skipped the splits {listing(skipped)}: only train, validation and test are read."
        )
    return splits


def _convert_splits(splits: HubSplits, is_remote: bool) -> Iterator[pa.Table]:
    """Yield every split's batches, cast to the schema of the first batch."""
    schema = None
    for split, rows in splits.rows_by_split.items():
        features = rows.features or {}
        classes = hub_validation.get_class_names(features)
        for name, feature in features.items():
            if isinstance(feature, datasets.Image):
                rows = rows.cast_column(name, datasets.Image(decode=False))
            is_integer = "int" in getattr(getattr(feature, "feature", feature), "dtype", "")
            if normalize_name(name) == "candidates" and is_integer and "label" in classes:
                classes.setdefault(name, classes["label"])  # Indices into its ClassLabel.
        # Only here are the paths the repository's own files. Elsewhere a cell could name any URL.
        has_urls = is_remote and rows.info.builder_name == "imagefolder" and "image" in features
        for batch in rows.with_format("arrow").iter(batch_size=1024):
            batch = _convert_batch(_embed_image_files(batch) if has_urls else batch, classes, split)
            metadata = {"classes": splits.classes | classes, "notes": splits.notes}
            schema = schema or batch.schema.with_metadata(
                {key: json.dumps(value) for key, value in metadata.items()}
            )
            if mismatched := set(batch.column_names) ^ set(schema.names):
                raise InputError(f"only some of its splits have the column {min(mismatched)}")
            yield batch.select(schema.names).cast(schema)
    if schema is None:
        raise InputError("it has no rows")


def _embed_image_files(batch: pa.Table) -> pa.Table:
    """Download the images of an imagefolder repository, whose cells hold only URLs."""
    feature, cells = datasets.Image(), batch["image"].combine_chunks()
    with ThreadPoolExecutor(16) as pool:
        files = list(pool.map(feature.embed_storage, (cells[i : i + 1] for i in range(len(cells)))))
    return batch.set_column(batch.column_names.index("image"), "image", pa.concat_arrays(files))


def _convert_batch(batch: pa.Table, classes: Mapping[str, list[str]], split: str) -> pa.Table:
    """Replace class indices by names, and add a split column if there is none."""
    columns = {name: batch[name].combine_chunks() for name in batch.column_names}
    for name, names in classes.items():
        column, lookup = columns[name], pa.array(names)
        if pa.types.is_integer(column.type):  # −1 is Hugging Face's "unlabeled".
            columns[name] = lookup.take(pc.if_else(pc.less(column, 0), None, column))
        else:
            lists = [_convert_label_list(labels or [], names) for labels in column.to_pylist()]
            columns[name] = pa.array(lists, pa.list_(pa.string()))
    if "split" not in map(normalize_name, columns):
        columns["split"] = pa.array([split] * len(batch))
    return pa.table(columns)


def _convert_label_list(labels: list[int], names: list[str]) -> list[str]:
    """Return the `names` that `labels` selects, as a list of indices or as a 0/1 vector."""
    if len(labels) == len(names) > 2 and set(labels) <= {0, 1}:
        return list(compress(names, labels))
    return [names[index] for index in labels if index >= 0]
