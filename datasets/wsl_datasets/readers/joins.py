"""Concatenation of a directory's tables, and inference of splits from paths."""

from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath

import pyarrow as pa

from wsl_core import InputError, count, listing
from wsl_datasets.readers.class_directories import is_unlabeled, match_split_names
from wsl_datasets.tables.images import is_embedded
from wsl_datasets.tables.table import SPLIT_ALIASES, Table, normalize_name


def get_path_split(file: PurePosixPath) -> str | None:
    """Return the split that a relative path's top directory, or else its stem, names."""
    return SPLIT_ALIASES.get(normalize_name(file.parts[0] if len(file.parts) > 1 else file.stem))


def join_tables(directory: Path, tables: dict[PurePosixPath, Table], image_count: int) -> Table:
    """Concatenate one table per split, and make their image paths relative to `directory`."""
    if len(tables) > 1 and not all(map(get_path_split, tables)):
        names = listing(list(map(str, tables)))
        raise InputError(f"{directory} has several tables: {names}. Pass one of them as --data.")
    chunks, first = [], next(iter(tables.values()))
    for file, table in tables.items():
        data, image_column = table.data, table.find_role_column("image")
        if image_column and len(file.parts) > 1 and not is_embedded(data[image_column]):
            cells, codes = table.factorize_column(image_column)
            paths = pa.array([str(file.parent / cell.strip()) for cell in cells]).take(codes)
            data = data.set_column(data.column_names.index(image_column), image_column, paths)
        if (split := get_path_split(file)) and not table.find_role_column("split"):
            data = data.append_column("split", pa.array([split] * len(data)))
        # Every table takes the first table's spelling of each column name.
        chunks.append(data.rename_columns([first.find_column(c) or c for c in data.column_names]))
    try:
        data = pa.concat_tables(chunks, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The tables in {directory} have incompatible columns: {error}") from error
    notes = [note for table in tables.values() for note in table.notes]
    if image_count > len(data):
        notes.append(f"Skipped {count(image_count - len(data), 'image')} that no row lists.")
    return Table(
        str(directory),
        data,
        first.options,
        str(directory),
        declared_classes=first.declared_classes,
        is_typed=any(table.is_typed for table in tables.values()),
        unterminated_column=table.unterminated_column,
        notes=notes,
    )


def add_splits_from_paths(table: Table) -> Table:
    """Add a split column if there is none, and the images are under train/ and val/ or test/."""
    column = table.find_role_column("image")
    if not column or table.find_role_column("split") or is_embedded(table.data[column]):
        return table
    cells, codes = table.factorize_column(column)
    paths = [cell.strip().replace("\\", "/").split("/")[:-1] for cell in cells]
    depth = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))
    names = ["".join(path[depth : depth + 1]) for path in paths]
    matches = match_split_names(set(names))
    splits = [matches.get(name, "train" if is_unlabeled(name) else None) for name in names]
    if not all(splits) or not {"train"} < set(matches.values()):
        return table
    table.notes.append("Splits follow the image directories. A split column overrides that.")
    return replace(table, data=table.data.append_column("split", pa.array(splits).take(codes)))
