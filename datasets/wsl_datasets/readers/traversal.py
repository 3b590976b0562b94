"""Recursive listing of a dataset directory."""

import os
from pathlib import Path, PurePosixPath

from PIL import Image

from wsl_core import InputError
from wsl_datasets.readers.table_files import READERS
from wsl_datasets.tables.image_decoding import IMAGE_FORMATS
from wsl_datasets.tables.table import SPLIT_ALIASES, normalize_name

IMAGE_SUFFIXES = {
    *(suffix for suffix, name in Image.registered_extensions().items() if name in IMAGE_FORMATS),
    ".heic",  # Unsupported, but listed so that it causes an error instead of being skipped.
}
SYSTEM_DIRECTORIES = ("__MACOSX", "lost+found")


def list_files(directory: Path, has_class_directories: bool = False) -> list[PurePosixPath]:
    """Return the relative path of every non-hidden file below `directory`, in a fixed order.

    With `has_class_directories`, reject a symlink that is broken or duplicates an image directory.
    """
    files: list[PurePosixPath] = []
    # The first relative path of each real directory. A link to an ancestor counts as a cycle.
    visited = dict.fromkeys(directory.resolve().parents, PurePosixPath())
    for root, subdirectories, names in os.walk(
        directory, onerror=_raise_read_error, followlinks=True
    ):
        base = PurePosixPath(Path(root).relative_to(directory))
        if (first := visited.setdefault(Path(root).resolve(), base)) is not base:
            # Using only one of the two paths could give its images the wrong class or split.
            is_duplicate = has_class_directories and first not in base.parents
            if is_duplicate and any(first in file.parents for file in filter_images(files)):
                raise InputError(
                    f"In {directory}, {first} and {base} are the same directory. Remove a link."
                )
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in SYSTEM_DIRECTORIES
        )
        visible = [base / name for name in sorted(names) if not name.startswith((".", "~$"))]
        files += [file for file in visible if _is_listable(directory / file, has_class_directories)]
    return files


def filter_images(files: list[PurePosixPath]) -> list[PurePosixPath]:
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def _raise_read_error(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_listable(path: Path, has_class_directories: bool) -> bool:
    """Return False for a pipe or broken link, or raise if it may be a table, class or split."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES or os.path.isfile(path):  # noqa: PTH113
        return True
    is_required = not suffix and (
        has_class_directories or normalize_name(path.name) in SPLIT_ALIASES
    )
    if suffix in (*READERS, ".arrow") or (is_required and os.path.islink(path)):  # noqa: PTH114
        raise InputError(f"{path} is a broken link, or not a regular file.")
    return False
