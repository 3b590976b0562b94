"""Parsing of class names, candidate sets and true labels from a table's cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wsl_core import InputError, count, listing, refuse_too_large
from wsl_datasets.options import split_names
from wsl_datasets.tables.indicators import parse_indicator_vectors
from wsl_datasets.tables.missing_labels import find_missing_markers, reject_ambiguous_markers
from wsl_datasets.tables.separators import make_separator_error, split_compound_names
from wsl_datasets.tables.table import (
    Table,
    normalize_name,
    normalize_whitespace,
    strip_float_suffix,
)

LIST_ITEM_PATTERN = r"""'([^']*)'|"([^"]*)"|(-?\d+(?:\.\d*)?(?![\d.]))"""
LIST_REPR_PATTERN = re.compile(rf"[\[({{]\s*(?:(?:{LIST_ITEM_PATTERN})(?:\s*,)?\s*)*[\])}}]")
"""What pandas writes for a list, a tuple, a set or an array."""
NUMPY_SCALAR_PATTERN = re.compile(r"np\.\w+\((.{0,500}?)\)(?=[,\])}])")
WORD_PATTERN = re.compile(r"[\w.-]+", re.ASCII)
MAPPING_PATTERN = re.compile(r"""\{(['"])[^'"]*\1: ?""")
FORMULA_ESCAPE_PATTERN = re.compile(r"^'(?=\s*[-=+@])(?!.*'$)")
"""The apostrophe that `wsl labels` and spreadsheets put before text that resembles a formula."""
FREQUENT_CLASS_ROW_COUNT = 10
"""If some class has this many rows, a class with one row is reported as a possible typo."""
CLOSING_DELIMITERS = dict(zip("[({\"'", "])}\"'", strict=True))
ParsedColumn = tuple[list[list[str]], NDArray[Any]]
"""The class names in each unique cell of a column, and each row's index into those cells."""


def read_supervision(
    table: Table, is_non_test: NDArray[np.bool_]
) -> tuple[list[str], NDArray[Any] | None, NDArray[Any] | None]:
    """Return the class names, the (N, K) candidate mask and the (N,) true labels.

    Candidate sets, if present, alone define the classes, so true labels cannot affect training.
    `is_non_test` is the (N,) mask of the training and validation rows.
    """
    set_column, label_column = map(table.find_role_column, ("candidates", "label"))
    if not set_column and not label_column:  # The rows without a verified label are unlabeled.
        set_column = table.find_role_column("verified")
    set_columns = table.annotator_columns or ([set_column] if set_column else [])
    if not set_columns and not label_column:
        raise InputError(
            f"{table.source} needs a candidates column or a label column. It has: "
            f"{listing(table.data.column_names, 20)}. Select one with --set table.candidates=NAME, "
            "or several annotators' columns with --set 'table.annotators=a|b'."
        )
    label_names, label_codes = (
        _factorize_class_column(table, label_column) if label_column else ([], np.zeros(0, int))
    )
    declared = split_names(table.options.classes) or table.declared_classes or []
    known_names = [*label_names, *declared]
    parsed_sets = {column: _parse_set_column(table, column, known_names) for column in set_columns}
    index_names = table.declared_classes or []
    for column, (cells, codes) in parsed_sets.items():
        if converted := parse_indicator_vectors(table, column, cells, declared):
            parsed_sets[column], declared = (converted[0], codes), converted[1]
            index_names = declared
            table.notes.append(f"Sets: the 0/1 vectors in {column}, for {listing(declared)}.")
    if not set_columns and (set_codes := [i for i, name in enumerate(label_names) if "|" in name]):
        reason = f"looks like a candidate set. Pass --set table.candidates={label_column}."
        raise table.make_cell_error(
            label_column or "", (label_codes == set_codes[0]).argmax(), reason
        )
    parsed_labels = (
        {label_column: ([[n] for n in label_names], label_codes)} if label_column else {}
    )
    if not table.options.separator:
        parsed_sets = _split_compound_names(table, parsed_sets, label_names, declared)
    parsed_sets, parsed_labels = _resolve_names(
        table, parsed_sets, parsed_labels, declared, index_names, is_non_test
    )
    parsed = parsed_sets or parsed_labels
    classes = ClassIndex(table, parsed.values(), declared)
    if table.unterminated_column and table.unterminated_column in parsed:
        _reject_truncated_name(table, table.unterminated_column, parsed)

    candidate_mask = _build_candidate_mask(table, classes, parsed_sets) if parsed_sets else None
    labels = None
    if label_column:
        matches = [
            classes.get_indices(cell, label_column, label_codes, code)
            for code, cell in enumerate(parsed_labels[label_column][0])
        ]
        labels = np.array([indices[0] if indices else -1 for indices in matches])[label_codes]
    return classes.names, candidate_mask, labels


def _split_compound_names(
    table: Table, parsed: dict[str, ParsedColumn], label_names: list[str], declared: list[str]
) -> dict[str, ParsedColumn]:
    """Split names such as cat/dog in the text columns of `parsed`, with evidence from them all."""
    text_columns = {c: p for c, p in parsed.items() if not pa.types.is_nested(table.data[c].type)}
    all_cells = [cell for cells, _ in text_columns.values() for cell in cells]
    split_cells = iter(split_compound_names(table, all_cells, label_names, declared))
    return parsed | {
        column: (list(islice(split_cells, len(cells))), codes)
        for column, (cells, codes) in text_columns.items()
    }


def _resolve_names(
    table: Table,
    parsed_sets: dict[str, ParsedColumn],
    parsed_labels: dict[str, ParsedColumn],
    declared: list[str],
    index_names: list[str],
    is_non_test: NDArray[np.bool_],
) -> list[dict[str, ParsedColumn]]:
    """Remove missing-value markers, with a note, and replace indices into `index_names`."""
    markers = find_missing_markers(
        [cell for cells, _ in (parsed_sets or parsed_labels).values() for cell in cells],
        [name for cells, _ in parsed_labels.values() for (name,) in cells],
        declared,
    )
    column, (cells, codes) = next(iter((parsed_sets or parsed_labels).items()))
    # In an annotator's column or the verified column, unlabeled rows are expected.
    is_only_source = not table.annotator_columns and column != table.find_role_column("verified")
    if markers and not declared and is_only_source and max(map(len, cells)) == 1:
        row_counts: Counter[str] = Counter()
        for cell, row_count in zip(cells, np.bincount(codes, is_non_test).tolist(), strict=True):
            row_counts.update(dict.fromkeys(cell, int(row_count)))
        reject_ambiguous_markers(table, column, row_counts, markers)
    name_by_index = {str(index): name for index, name in enumerate(index_names)}
    if any(map(str.isdigit, [*index_names, *declared])):  # A number is then a name.
        name_by_index = {}
    if not markers and not name_by_index:
        return [parsed_sets, parsed_labels]
    marker_counts: Counter[str] = Counter()

    def resolve_column(cells: list[list[str]], codes: NDArray[Any]) -> ParsedColumn:
        resolved = []
        for cell, row_count in zip(cells, np.bincount(codes).tolist(), strict=True):
            marker_counts.update({name.strip(): row_count for name in cell if name in markers})
            names = (name for name in cell if name not in markers)
            resolved.append([name_by_index.get(strip_float_suffix(n.strip()), n) for n in names])
        return resolved, codes

    results = [
        {column: resolve_column(*parsed[column]) for column in parsed}
        for parsed in (parsed_sets, parsed_labels)
    ]
    if markers:
        items = [f"{name} ({count(n, 'cell')})" for name, n in sorted(marker_counts.items())]
        table.notes.append(
            f"Read as unlabeled: {listing(items)}. If one is a class, list every class with "
            "--set 'table.classes=a|b|c'."
        )
    return results


class ClassIndex:
    """The class names in `columns`, and the class index of each spelling of a name."""

    def __init__(self, table: Table, columns: Iterable[ParsedColumn], declared: list[str]) -> None:
        self.table = table
        declared_names = set(map(normalize_whitespace, declared))
        self.exact_names = {n for n in declared_names if strip_float_suffix(n) in declared_names}
        """Names that keep a .0 suffix: both 250 and 250.0 may be declared."""
        self.is_case_sensitive = table.options.case == "keep"
        if len(set(map(self._make_key, declared))) < len(declared):
            self.is_case_sensitive = True
        cells: list[list[str]] = []
        row_counts: Counter[str] = Counter()
        for unique_cells, codes in columns:
            for cell, row_count in zip(unique_cells, np.bincount(codes).tolist(), strict=True):
                cells.append([name for name in map(normalize_whitespace, cell) if name])
                row_counts.update(dict.fromkeys(cells[-1], row_count))
        class_count = len(declared or set(map(self._make_key, row_counts)))
        refuse_too_large(table.source, len(table.data), class_count)
        spellings = defaultdict(list)  # The most frequent spelling comes first.
        for name in sorted(row_counts, key=lambda n: (-row_counts[n], n.isupper(), n.swapcase())):
            spellings[self._make_key(name)].append(name)
        if merged := [group for group in spellings.values() if len(group) > 1]:
            if table.options.case is None:
                self._reject_ambiguous_case(merged, cells)
            is_case_only = all(len(set(map(str.casefold, group))) == 1 for group in merged)
            option = (
                "table.case=keep" if is_case_only else "'table.classes=a|b|c', with every class"
            )
            table.notes.append(
                f"Read as one class: {listing([' = '.join(group) for group in merged])}. "
                f"To separate them, pass --set {option}."
            )
        self.names = declared or [spellings[k][0] for k in sorted(spellings, key=_make_natural_key)]
        rare = [group[0] for group in spellings.values() if sum(row_counts[n] for n in group) == 1]
        if rare and not declared and max(row_counts.values()) >= FREQUENT_CLASS_ROW_COUNT:
            table.notes.append(
                f"Classes that only one row names: {listing(sorted(rare))}. Fix any typo, and "
                "leave a cell empty where the class is unknown."
            )
        self.indices = {self._make_key(name): index for index, name in enumerate(self.names)}

    def get_indices(
        self, names: Iterable[str], column: str, codes: NDArray[Any], code: int
    ) -> list[int]:
        """Return the class indices of `names`. An error cites the first row with this `code`."""
        keys = [key for key in map(self._make_key, names) if key]
        if any(key not in self.indices for key in keys):
            raise self.table.make_cell_error(
                column,
                (codes == code).argmax(),
                f"is not among the classes ({listing(self.names)}). Fix it, leave it empty, or "
                "list every class with --set 'table.classes=a|b|c'.",
            )
        return [self.indices[key] for key in keys]

    def _make_key(self, name: str) -> str:
        """Return a key that is equal for all spellings of one class."""
        name = normalize_whitespace(name)
        name = name if name in self.exact_names else strip_float_suffix(name)
        return name if self.is_case_sensitive else name.casefold()

    def _reject_ambiguous_case(self, merged: list[list[str]], cells: list[list[str]]) -> None:
        """Reject spellings that may be distinct classes: short ones (Co, CO), or two in one set."""
        key_counts = (Counter(map(self._make_key, set(cell))) for cell in cells)
        repeated_keys = {key for counts in key_counts for key in counts if counts[key] > 1}
        for group in merged:
            is_short = len(group[0]) <= 2 and not group[0].isdigit()
            if is_short or self._make_key(group[0]) in repeated_keys:
                raise InputError(
                    f"{self.table.source} has the classes {' and '.join(group)}. Pass --set "
                    "table.case=keep if they differ, or --set table.case=merge if they are one."
                )


def _reject_truncated_name(table: Table, column: str, parsed: dict[str, ParsedColumn]) -> None:
    """Reject a last class name that is new, is not a number, and is a prefix of another name."""
    cells, codes = parsed[column]
    *_, last = "", *map(normalize_name, cells[codes[-1]])
    earlier = [unique[code] for unique, rows in parsed.values() for code in np.unique(rows[:-1])]
    known = {normalize_name(n) for c in (*earlier, split_names(table.options.classes)) for n in c}
    if last and not last.isdigit() and last not in known and any(n.startswith(last) for n in known):
        reason = "looks truncated. If it is complete, end the file with a newline."
        raise table.make_cell_error(column, len(codes) - 1, reason)


def _build_candidate_mask(
    table: Table, classes: ClassIndex, parsed: dict[str, ParsedColumn]
) -> NDArray[Any]:
    """Return the (N, K) union of the columns' sets. An empty union means every class."""
    candidate_mask, abstention_count = np.zeros((len(table.data), len(classes.names)), bool), 0
    for column, (cells, codes) in parsed.items():
        cell_mask = np.zeros((len(cells), len(classes.names)), bool)
        for code, cell in enumerate(cells):
            cell_mask[code, classes.get_indices(cell, column, codes, code)] = True
        candidate_mask |= cell_mask[codes]
        abstention_count += int(np.sum(cell_mask.sum(1)[codes] == 0))
    candidate_mask[~candidate_mask.any(1)] = True
    if table.annotator_columns:
        note = f"Sets: the union of {listing(table.annotator_columns)}"
        note += f", with {count(abstention_count, 'abstention')}." if abstention_count else "."
        if unused := table.find_role_column("candidates"):
            note += f" The column {unused} is not used."
        table.notes.append(note)
    return candidate_mask


def _make_natural_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that orders 2 before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")) if index % 2 else 0, part) for index, part in enumerate(parts)]


def _factorize_class_column(table: Table, column: str) -> tuple[list[str], NDArray[Any]]:
    """Return a column's unique cells, validated and unescaped, and each row's index into them."""
    cells, codes = table.factorize_column(column)
    if not table.options.separator:
        # Reject an id column before parsing each cell: every single word would be a class.
        words = {cell.lower() for cell in cells if WORD_PATTERN.fullmatch(cell)}
        refuse_too_large(f"Column {column} of {table.source}", len(codes), len(words))
    for code, cell in enumerate(cells):
        if MAPPING_PATTERN.match(cell):
            reason = "is a mapping; expected class names only."
            raise table.make_cell_error(column, (codes == code).argmax(), reason)
    return cells if table.is_typed else [FORMULA_ESCAPE_PATTERN.sub("", c) for c in cells], codes


def _parse_set_column(table: Table, column: str, known_names: list[str]) -> ParsedColumn:
    """Parse a column of candidate sets, stored as lists or as delimited text."""
    data = table.data[column]
    if pa.types.is_nested(data.type):
        try:
            lists = data.cast(pa.large_list(pa.string())).to_pylist()
        except pa.ArrowException:
            raise table.make_cell_error(column, 0, "is neither text nor a list of names.") from None
        code_by_set: dict[tuple[str, ...], int] = {}
        sets = (tuple(filter(None, names or ())) for names in lists)
        codes = np.array([code_by_set.setdefault(names, len(code_by_set)) for names in sets])
        cells = [list(names) for names in code_by_set]
    else:
        texts, codes = _factorize_class_column(table, column)
        cells = _split_sets(table, [text.strip() for text in texts], known_names)
    return cells, codes


def _split_sets(table: Table, texts: list[str], known_names: Sequence[str]) -> list[list[str]]:
    """Split each of `texts` into class names, at `table.separator` or an inferred separator."""
    if table.options.separator:
        return [text.split(table.options.separator) for text in texts]
    reprs = [NUMPY_SCALAR_PATTERN.sub(r"\1", text) for text in texts]
    if all(LIST_REPR_PATTERN.fullmatch(text) for text in reprs if text):
        return [["".join(item) for item in re.findall(LIST_ITEM_PATTERN, text)] for text in reprs]
    separators = [s for s in "|;," if any(s in text for text in texts)]
    separator = separators[0] if separators else "|"
    cells = [text.split(separator) for text in texts]
    for text, (first, *others) in zip(texts, cells, strict=True):
        if others and CLOSING_DELIMITERS.get(text[0]) == text[-1] and text[-1] not in first[1:]:
            raise InputError(
                f"In {table.source}, the set {text[:80]!r} is in brackets or quotes that would "
                f"become part of its names. Write sets as a|b, or pass --set "
                f"'table.separator={separator}' if they are part of the names."
            )
    if separator != "|" and (ambiguous := _find_ambiguous_text(cells, separators, known_names)):
        raise make_separator_error(table, ambiguous, separator)
    return cells


def _find_ambiguous_text(
    cells: list[list[str]], separators: list[str], known_names: Sequence[str]
) -> str | None:
    """Find text that `separators[0]` splits though it may be one name, like "Smith, John".

    `known_names` are the true labels and the declared classes.
    """
    if whole_names := [name for name in known_names if separators[0] in name]:
        return whole_names[0]
    if mixed := [name for cell in cells for name in cell if separators[-1] in name]:
        return mixed[0]
    cell_by_set = {frozenset(filter(None, map(normalize_whitespace, c))): c for c in cells}
    set_counts = Counter(name for names in cell_by_set for name in names)
    for names, cell in cell_by_set.items():
        # Two classes that only occur together could not be distinguished anyway.
        if sum(set_counts[name] == 1 for name in names) > 1:
            return separators[0].join(cell)
    # In "Fruit, fresh" and "Fruit, dried", no later part is a class in its own right.
    class_keys = set(map(normalize_name, [*known_names, *(cell[0] for cell in cells)]))
    later_keys = {normalize_name(name) for cell in cells for name in cell[1:]} - {""}
    is_textual = not all(key.isdigit() for key in later_keys)
    if separators[0] == "," and is_textual and class_keys.isdisjoint(later_keys):
        return next(",".join(cell) for cell in cells if len(cell) > 1)
    return None
