"""The table that every reader returns, and the lookup of its columns by name and by role."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wsl_core import InputError, listing, refuse_too_large
from wsl_datasets.options import TableOptions, split_names

ROLES = {
    "candidates": ("candidates",),
    "label": ("label", "fine_label"),
    "verified": ("verified",),
    "image": ("image", "img", "file_name"),
    "id": ("id",),
    "split": ("split",),
}
"""The default column names for each role. Each role is also a field of `TableOptions`."""
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MAX_COLUMNS = 100_000
MAX_UNCOMPRESSED_BYTES = 32 * 10**9
"""The size of the largest allowed feature matrix, as float64."""


def normalize_name(name: str) -> str:
    """Remove differences of letter case, whitespace and Unicode form."""
    return normalize_whitespace(name).casefold()


def normalize_whitespace(name: str) -> str:
    """Convert to NFC, remove zero-width spaces, and collapse each run of whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())


def strip_float_suffix(name: str) -> str:
    """Convert "1.0" to "1": pandas writes an integer column with missing values as floats."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", name)


def get_role_names(options: TableOptions, role: str) -> tuple[str, ...]:
    """Return the normalized column names that `role` accepts."""
    return (normalize_name(name),) if (name := getattr(options, role)) else ROLES[role]


def is_text(column: pa.ChunkedArray | pa.Field) -> bool:
    return bool(column.type in (pa.string(), pa.large_string()))


def validate_table_size(source: str, row_count: int, column_count: int) -> None:
    """Reject a table that is too large to build, allowing for columns that are not features."""
    if column_count > MAX_COLUMNS + 1000:
        raise InputError(f"{source} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")
    refuse_too_large(source, row_count, 1, [column_count - len(ROLES)])


@dataclass
class Table:
    source: str
    data: pa.Table
    options: TableOptions
    image_directory: str = ""
    """The directory that image paths are relative to."""
    declared_classes: list[str] | None = None
    is_typed: bool = False
    """Whether the format has a number type, in which a point is always the decimal separator."""
    unterminated_column: str | None = None
    """The last column, if the file is text without a final newline and so may be truncated."""
    get_line_number: Callable[[int], int] | None = None
    """Maps a row index to its line in the file, for formats that have lines."""
    notes: list[str] = field(default_factory=list)
    schema: dict[str, Any] = field(default_factory=dict)
    """The parsing rules, as JSON: filled in during training, and given for prediction."""
    unusable_rows: set[int] = field(default_factory=set)
    """For prediction, the indices of the rows that get an empty label."""

    def __post_init__(self) -> None:
        if not len(self.data):
            raise InputError(f"{self.source} has no rows.")
        counts = Counter(map(normalize_whitespace, self.data.column_names))
        if duplicates := [name for name in counts if name and counts[name] > 1]:
            raise InputError(
                f"{self.source} has more than one column called {listing(duplicates)}."
            )

    @cached_property
    def _columns_by_normalized_name(self) -> dict[str, list[str]]:
        columns = defaultdict(list)
        for column in self.data.column_names:
            columns[normalize_name(column)].append(column)
        return columns

    def find_column(self, name: str) -> str | None:
        """Find the column `name`, ignoring letter case unless two columns differ only in it."""
        matches = self._columns_by_normalized_name.get(normalize_name(name), [])
        exact = [c for c in matches if normalize_whitespace(c) == normalize_whitespace(name)]
        if len(matches) > 1 and not exact:
            raise InputError(f"In {self.source}, {name} matches the columns {listing(matches)}.")
        return next(iter(exact or matches), None)

    def require_column(self, name: str) -> str:
        """Find the column `name`, or raise an `InputError` that lists the columns."""
        if (column := self.find_column(name)) is None:
            columns = listing(self.data.column_names, 20)
            raise InputError(f"{self.source} has no column {name!r}. It has: {columns}.")
        return column

    def match_columns(self, pattern: str) -> list[str]:
        """Return the columns that match an entry of `table.annotators`, where * is a wildcard."""
        if column := self.find_column(pattern):
            return [column]
        # label* matches label1 and label2, but never the true-label column.
        excluded = {name for role in ROLES for name in get_role_names(self.options, role)}
        excluded |= {"coarse_label", *map(normalize_name, split_names(self.options.ignore))}
        regex = ".*".join(map(re.escape, normalize_name(pattern).split("*")))
        return [
            column
            for column in self.data.column_names
            if (name := normalize_name(column)) not in excluded and re.fullmatch(regex, name)
        ]

    @cached_property
    def annotator_columns(self) -> list[str]:
        """The columns whose union is the candidate set."""
        patterns = split_names(self.options.annotators)
        groups = (self.match_columns(p) or [self.require_column(p)] for p in patterns)
        columns = list(dict.fromkeys(column for group in groups for column in group))
        if columns and self.options.candidates:
            raise InputError("Set table.annotators or table.candidates, not both.")
        for role in ROLES:
            if getattr(self.options, role) and (column := self.find_role_column(role)) in columns:
                raise InputError(f"{column} is given as table.{role} and in table.annotators.")
        return columns

    def find_role_column(self, role: str) -> str | None:
        """Return the column that the option `role` names, or else one with a default name."""
        if requested := getattr(self.options, role):
            return self.require_column(requested)
        if role == "verified" and self.schema.get("defaults") == "0.2":  # It was a feature then.
            return None
        # With table.candidates=label, that column is not also the true label.
        assigned = [getattr(self.options, other) or "" for other in ROLES]
        assigned += split_names(self.options.ignore) + split_names(self.options.annotators)
        assigned += [entry.rpartition(":")[0] for entry in split_names(self.options.types)]
        defaults = (name for name in ROLES[role] if name not in map(normalize_name, assigned))
        return next(filter(None, map(self.find_column, defaults)), None)

    def factorize_column(self, name: str) -> tuple[list[str], NDArray[Any]]:
        """Return a column's unique values as text, and each row's index into them."""
        column = self.data[name]
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            cells = pc.fill_null(column.cast(pa.large_string()), "")
        except pa.ArrowException:
            raise InputError(
                f"Column {name} of {self.source} has type {column.type}; expected text or scalar "
                f"numbers. Convert it, or pass --set table.ignore={name}."
            ) from None
        encoded = cells.combine_chunks().dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)

    def get_cell(self, column: str, row: int) -> Any:
        """Return a cell as a Python value, or its Arrow type if Python cannot represent it."""
        try:
            return self.data[column][row].as_py()
        except (ValueError, OverflowError):  # Arrow has dates and time zones that Python lacks.
            return self.data[column].type

    def make_cell_error(self, column: str, row: Any, reason: str) -> InputError:
        cell = repr(self.get_cell(column, int(row)))[:80]
        return InputError(f"{self.source}, data row {row + 1}, column {column}: {cell} {reason}")
