"""Detection of names, such as cat/dog, that are other class names joined by a separator."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from wsl_core import InputError, listing
from wsl_datasets.tables.missing_labels import is_missing_marker
from wsl_datasets.tables.table import Table, normalize_name

WORD_SEPARATORS = (" ", "_", "-")
"""Separators that are also common inside one name, as in "tiger cat"."""
SEPARATORS = (";", ",", "/", "\\", "+", "&", "\n", " or ", " and ", *WORD_SEPARATORS)


def split_compound_names(
    table: Table, cells: list[list[str]], label_names: Collection[str], declared: Collection[str]
) -> list[list[str]]:
    """Split the names in `cells` that join other class names, and add a note to `table`.

    Raise `InputError` if the data does not show whether such a name is one class or several.
    """
    declared_keys, label_keys = (set(map(normalize_name, n)) for n in (declared, label_names))
    names = {name for cell in cells for name in cell}
    for separator in SEPARATORS:
        pattern = re.compile(re.escape(separator), re.IGNORECASE)
        parts_by_name = {
            name: parts
            for name in sorted(filter(pattern.search, names))
            if len(parts := [part for part in pattern.split(name) if part.strip()]) > 1
            and normalize_name(name) not in declared_keys
            and not is_missing_marker(name)
        }
        compounds = _find_compounds(parts_by_name, names, declared_keys)
        if not compounds:
            continue
        if not declared and not _is_separator(
            table, separator, compounds, len(parts_by_name), cells, label_keys
        ):
            table.notes.append(
                f"Read as single classes, though made of other class names: {listing(compounds)}. "
                f"To split them, pass --set {_format_option(separator)}."
            )
            continue
        replacements = {name: parts_by_name[name] for name in compounds}
        cells = [[p for name in cell for p in replacements.get(name, [name])] for cell in cells]
        names = {name for cell in cells for name in cell}
        table.notes.append(
            f"Split sets at {separator!r}, as in {compounds[0][:80]!r}. To keep each as one "
            f"class, pass --set {_format_option('|')}."
        )
    return cells


def _find_compounds(
    parts_by_name: dict[str, list[str]], names: set[str], declared_keys: set[str]
) -> list[str]:
    """Return the keys of `parts_by_name` whose parts are distinct class names."""
    if not parts_by_name:
        return []
    keys_by_name = {name: list(map(normalize_name, p)) for name, p in parts_by_name.items()}
    class_keys = declared_keys or set(map(normalize_name, names.difference(parts_by_name)))
    sequences = set(map(tuple, keys_by_name.values()))
    # A class may never occur alone. The positions exclude products such as {red, white} × {wine,
    # grape}, in which no part is both first and last.
    if not declared_keys and {keys[0] for keys in sequences} & {keys[-1] for keys in sequences}:
        key_counts = Counter(key for keys in sequences for key in set(keys))
        # In a chain such as 0-10, 10-20, 20-30, there are more parts than names.
        if len(key_counts) <= len(sequences):
            class_keys |= {key for key in key_counts if key_counts[key] > 1}
    return [
        name
        for name, keys in keys_by_name.items()
        if class_keys.issuperset(keys) and len(set(keys)) == len(keys)
    ]


def _is_separator(
    table: Table,
    separator: str,
    compounds: Sequence[str],
    match_count: int,
    cells: list[list[str]],
    label_keys: set[str],
) -> bool:
    """Return whether to split `compounds`, out of the `match_count` names with `separator`."""
    set_members = {name for cell in cells if len(cell) > 1 for name in cell}
    is_word_separator = separator in WORD_SEPARATORS
    # In a large vocabulary, many names consist of other names by chance, like "bow and arrow".
    min_fraction = 0.9 if is_word_separator else 0.5
    if len(compounds) < min_fraction * match_count or (is_word_separator and set_members):
        return False
    min_count = 3 if is_word_separator else 1 if separator == ";" else 2
    is_consistent = len(compounds) == match_count >= min_count
    is_used_as_class = any(n in set_members or normalize_name(n) in label_keys for n in compounds)
    if is_consistent == is_used_as_class or (
        is_consistent and is_word_separator and _may_be_compound_words(separator, compounds)
    ):
        raise make_separator_error(table, compounds[0], separator)
    return is_consistent


def _may_be_compound_words(separator: str, names: Sequence[str]) -> bool:
    """Return whether `names` are hyphenated, or no word is both first and later (north east)."""
    parts = [normalize_name(name).split(separator) for name in names]
    later_words = {word for words in parts for word in words[1:]}
    return separator == "-" or later_words.isdisjoint(words[0] for words in parts)


def make_separator_error(table: Table, text: str, separator: str) -> InputError:
    return InputError(
        f"In {table.source}, {text[:80]!r} could be one name or several. Pass --set "
        f"{_format_option(separator)} to split at {separator!r}, or --set {_format_option('|')} "
        "to keep it as one name."
    )


def _format_option(separator: str) -> str:
    return shlex.quote(f"table.separator={separator}")
