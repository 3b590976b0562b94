"""Detection of the markers, such as ? and -1, that mean "unlabeled" in a column of classes."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from wsl_core import InputError, count
from wsl_datasets.tables.table import Table, normalize_name, strip_float_suffix

MARKER_PATTERN = re.compile(
    r"-1(\.0)?|[-–—.]|\?+|na|<na>|#?n/a|nan|null|\\n|unknown|unlabell?ed|abstain"
    r"|#(ref!|value!|div/0!|name\?|num!|null!)"
)
"""Matches a normalized name. "none" is not a marker: it is a common class, as in none/mild."""
PROPER_NAMES = ("Na", "Nan")
"""Spellings that are never markers, such as the symbol of sodium."""
POSSIBLE_CLASS_KEYS = ("-1", "unknown", "abstain")
"""The markers that are also common class names."""
MIN_AMBIGUOUS_ROW_COUNT = 5
MAX_LISTED_CLASSES = 10


def is_missing_marker(name: str) -> bool:
    return name.strip() not in PROPER_NAMES and bool(MARKER_PATTERN.fullmatch(normalize_name(name)))


def find_missing_markers(
    cells: Sequence[Sequence[str]], label_names: Collection[str], declared: Collection[str]
) -> set[str]:
    """Return the spellings in `cells` and `label_names` that mean "unlabeled".

    A marker is a class instead if it is among the `declared` classes or, with none declared, if
    `cells` show it to be one. `label_names` are never evidence, so they cannot affect training.
    """
    names = {name for cell in cells for name in cell}
    markers = set(filter(is_missing_marker, names.union(label_names)))
    if not markers:
        return markers
    class_keys = set(map(_make_key, declared)) or _find_marker_classes(cells, names, markers)
    return {marker for marker in markers if _make_key(marker) not in class_keys}


def reject_ambiguous_markers(
    table: Table, column: str, row_counts: Mapping[str, int], markers: Collection[str]
) -> None:
    """Reject a marker that may be a class and is about as frequent as one, in plain labels.

    `row_counts` holds the number of non-test rows with each spelling in `column`.
    """
    marker_counts, class_counts = Counter[str](), Counter[str]()
    for name, row_count in row_counts.items():
        if row_count and (key := _make_key(name)):
            (marker_counts if name in markers else class_counts)[key] += row_count
    if not class_counts:
        return
    minimum = max(MIN_AMBIGUOUS_ROW_COUNT, min(class_counts.values()) / 2)
    for key in POSSIBLE_CLASS_KEYS:
        if key == "-1" and not all(name.lstrip("+").isdigit() for name in class_counts):
            continue
        if minimum <= marker_counts[key] <= 2 * max(class_counts.values()):
            spellings = {_make_key(name): strip_float_suffix(name.strip()) for name in row_counts}
            names = [spellings[class_key] for class_key in sorted(class_counts)]
            names = names if len(names) <= MAX_LISTED_CLASSES else [*names[:2], "..."]
            as_class, as_marker = (
                shlex.quote(f"table.classes={'|'.join(classes)}")
                for classes in ([spellings[key], *names], names)
            )
            raise InputError(
                f"In {table.source}, column {column} has {spellings[key]!r} in "
                f"{count(marker_counts[key], 'row')}, which could be a class or mean unlabeled. "
                f"Pass --set {as_class} if it is a class, or --set {as_marker} if not."
            )


def _find_marker_classes(
    cells: Sequence[Sequence[str]], names: set[str], markers: set[str]
) -> set[str]:
    """Return the keys of the `markers` that share a set with a class, or complete a sign pair."""
    class_keys, padding_keys = set[str](), set[str]()
    for cell in cells:
        keys = [_make_key(name) for name in cell if name in markers]
        if keys and any(name.strip() for name in cell if name not in markers):
            class_keys.update(keys)
            padding_keys.update(key for key in keys if keys.count(key) > 1)  # As in [2, -1, -1].
    other_keys = set(map(_make_key, names - markers)) - {""}
    if other_keys in ({"1"}, {"+1"}) or "-2" in other_keys:
        class_keys.add("-1")
    if "+" in other_keys:
        class_keys.add("-")
    return class_keys - padding_keys


def _make_key(name: str) -> str:
    return strip_float_suffix(normalize_name(name))
