"""Checks that `datasets` omits: the paths in a dataset card, and the integrity of local files."""

import glob
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PureWindowsPath

import datasets
import huggingface_hub
import pyarrow.parquet as pq
import yaml

from wsl_core import InputError

CARD_FILES = ("README.md", ".huggingface.yaml")
ARROW_END_MARKERS = (b"\xff\xff\xff\xff\0\0\0\0", b"ARROW1")
"""The last bytes of Arrow's stream format, and of its file format."""
TABLE_SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv", ".jsonl")
SHARD_PATTERN = re.compile(r"(.*)-\d{5}-of-(\d{5})")


def validate_repository(name: str) -> list[str]:
    """Check that `name` is a reachable Hub repository, validate its cards, and list its files."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError("write hf:owner/name, or pass a directory's path without hf:")
    if Path(name).exists():  # datasets would read that, and it would be cached as the Hub's.
        raise InputError(
            f"the local path {name} shadows it. Pass --data ./{name}, or change directory"
        )
    try:
        # With no network this fails at once, where load_dataset would retry for half a minute.
        info = huggingface_hub.dataset_info(name, timeout=15)
        files = [file.rfilename for file in info.siblings or ()]
        for file in files:
            if file in CARD_FILES:
                _validate_card(
                    Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset"))
                )
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise InputError(
            "it does not exist, or it is private or gated. Check the name, or set HF_TOKEN to "
            "the token of an account that has access"
        ) from error
    return files


def find_unassigned_files(builder: datasets.DatasetBuilder, files: Iterable[str]) -> list[str]:
    """Return the table files among the relative paths `files` that are in no split of `builder`.

    Once one file is named after a split, `datasets` ignores the files that are not.
    """
    if len(builder.builder_configs) > 1:  # They may belong to another configuration.
        return []
    unassigned = {file for file in files if file.lower().endswith(TABLE_SUFFIXES)}
    known = frozenset(unassigned)
    for location in chain.from_iterable(builder.config.data_files.values()):
        parts = PureWindowsPath(location).parts  # An absolute path, or an hf:// URL.
        suffixes = ("/".join(parts[index:]) for index in range(len(parts)))
        unassigned.discard(next(filter(known.__contains__, suffixes), ""))
    return sorted(unassigned)


def validate_directory(path: str) -> None:
    if match := re.search(r"[\[*?]|::", path):
        raise InputError(f"Hugging Face reads the {match[0]} in its path as a pattern. Rename it")
    for file in CARD_FILES:
        if Path(path, file).is_file():
            _validate_card(Path(path, file))


def _validate_card(file: Path) -> None:
    """Reject data paths outside the dataset: `datasets` would read any URL or local file."""
    if file.suffix == ".md":
        card = huggingface_hub.DatasetCard.load(file).data.to_dict()
    else:
        card = yaml.safe_load(file.read_text(encoding="utf-8")) or {}
    for config in card.get("configs") or ():
        for location in _iterate_strings([config.get("data_dir"), config.get("data_files")]):
            path = PureWindowsPath(location)  # Splits at both / and \.
            if path.anchor or ".." in path.parts or re.search("://|::", location):
                raise InputError(
                    f"its {file.name} points outside it, to {location}. Only its own files are read"
                )


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def validate_data_files(paths: Iterable[str]) -> None:
    """Reject missing shards, truncated files, and class orders that differ between files."""
    files = list(map(Path, paths))
    shards = {
        (file.parent, m[1], m[2], file.suffix)
        for file in files
        if (m := SHARD_PATTERN.match(file.name))
    }
    for parent, prefix, total, suffix in shards:
        file_count = len(list(parent.glob(f"{glob.escape(prefix)}-?????-of-{total}*{suffix}")))
        if file_count < int(total):
            raise InputError(
                f"{prefix} has {file_count} of its {int(total)} files. Copy the rest or, to use "
                f"only these, remove -of-{total} from their names"
            )
    classes: dict[str, list[str]] = {}
    for file in files:
        if file.suffix == ".arrow" and not _read_last_bytes(file).endswith(ARROW_END_MARKERS):
            raise InputError(f"{file.name} is truncated. Copy it again")
        if file.suffix == ".parquet":
            declared = get_class_names(datasets.Features.from_arrow_schema(pq.read_schema(file)))
            for column, names in declared.items():
                if classes.setdefault(column, names)[: len(names)] != names:
                    raise InputError(
                        f"{file.name} orders the classes of {column} differently from earlier "
                        "files. Save every split with the same ClassLabel"
                    )


def _read_last_bytes(file: Path) -> bytes:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 8))
        return stream.read()


def get_class_names(features: datasets.Features) -> dict[str, list[str]]:
    """Return the class names of each column whose type is ClassLabel, or a list of it."""
    feature_types = {
        name: getattr(feature, "feature", feature) for name, feature in features.items()
    }
    return {
        name: feature.names for name, feature in feature_types.items() if hasattr(feature, "names")
    }
