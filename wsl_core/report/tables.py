"""Arrangement of cells into tables of methods × q, and the naming of their rows."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from wsl_core.formatting import format_assignment, format_component_options
from wsl_core.results.cells import CellResult, group_by, group_by_code
from wsl_core.results.code_versions import COMPONENT_KEYS

EVALUATION_KEYS = ("validation", "test", "split", "select", "trials")
"""The protocol settings that also apply to non-neural learners."""
PROTOCOL_KEYS = {
    *("recipe", "backbone", "pretrained", "freeze", "epochs", "steps"),
    *("mirror", "shift", "main_view", "average_flips", *EVALUATION_KEYS),
}
"""A fair comparison holds these and the backbone's options equal. Row names show any difference."""
TIEBREAK_KEYS = ("searched", "space")
"""These usually follow from other settings, so they name rows only if nothing else differs."""
PRIMARY_METRICS = ("test_accuracy", "covering_rate")
"""The metrics that a table can compare, in order of preference."""


@dataclass(frozen=True)
class Table:
    """The cells of one dataset and candidate generator."""

    title: str
    q_values: list[float | None]
    rows: dict[str, dict[float | None, CellResult]]
    """The cells by row name and q."""
    superseded_cells: set[CellResult]
    """The cells whose algorithm was later planned with a different version of the code."""

    @cached_property
    def cells(self) -> list[CellResult]:
        return list(dict.fromkeys(cell for row in self.rows.values() for cell in row.values()))

    @cached_property
    def metric(self) -> str:
        """The field of `Result` that the table compares."""
        measured = (m for m in PRIMARY_METRICS if any(c.summarize_metric(m) for c in self.cells))
        return next(measured, PRIMARY_METRICS[0])

    def get_column(self, q: float | None) -> dict[str, CellResult]:
        return {name: row[q] for name, row in self.rows.items() if q in row}

    def find_best_rows(self, q: float | None) -> list[str]:
        """Return the rows with the highest rounded mean at `q`, if at least two rows compete.

        Reference, incomplete and superseded cells do not compete.
        """
        means = {
            name: round(100 * summary.mean, 1)
            for name, cell in self.get_column(q).items()
            if cell.is_complete and not cell.is_reference and cell not in self.superseded_cells
            if (summary := cell.summarize_metric(self.metric))
        }
        best_mean = max(means.values(), default=None)
        return [name for name, mean in means.items() if mean == best_mean and len(means) > 1]


def build_tables(cells: Sequence[CellResult]) -> list[Table]:
    datasets = group_by(cells, lambda c: (c.settings["data"], c.entry.fingerprints["data"]))
    name_counts = Counter(dataset_cells[0].settings["data"] for dataset_cells in datasets)
    tables = []
    for dataset_cells in datasets:
        if name_counts[name := dataset_cells[0].settings["data"]] > 1:
            name += f" (data {dataset_cells[0].entry.fingerprints['data'][:8]})"
        # A reference is independent of the generator, so every table of the dataset shows it.
        references = [cell for cell in dataset_cells if cell.is_reference]
        others = [cell for cell in dataset_cells if not cell.is_reference]
        for competitors in group_by(others, _describe_generator) or [[]]:
            tables.append(_build_table(name, competitors, references))
    return tables


def _build_table(
    dataset_name: str, competitors: list[CellResult], references: list[CellResult]
) -> Table:
    """Build a table whose row names show the settings and code versions that distinguish rows."""
    q_values = sorted({cell.settings["q"] for cell in competitors}, key=lambda q: q or 0) or [None]
    cells = competitors + references
    version_tags, superseded = _compare_code_versions(cells)
    backbones = {"timm", "mlp", *(cell.settings.get("backbone") for cell in cells)}
    protocol_keys = [
        key
        for key in _list_differing_keys(cells)
        if key in PROTOCOL_KEYS or key.partition(".")[0] in backbones
    ]

    def locate_cell(cell: CellResult, keys: Sequence[str]) -> tuple[str, float | None]:
        """Return the cell's row name, which shows the settings `keys`, and its q."""
        tags = [format_assignment(key, cell.settings[key]) for key in keys if key in cell.settings]
        tags += version_tags[cell]
        return cell.label + (f" ({', '.join(tags)})" if tags else ""), cell.settings["q"]

    rows: dict[str, dict[float | None, CellResult]] = defaultdict(dict)
    for same_label_cells in group_by(cells, lambda cell: cell.label):
        keys = list(dict.fromkeys(protocol_keys + _list_differing_keys(same_label_cells)))
        all_keys = (key for cell in same_label_cells for key in cell.settings)
        for key in dict.fromkeys((*TIEBREAK_KEYS, *all_keys)):
            collisions = group_by(same_label_cells, partial(locate_cell, keys=keys))
            if key != "seed" and any(_has_multiple_values(key, group) for group in collisions):
                keys.append(key)
        for cell in same_label_cells:
            name, q = locate_cell(cell, keys)
            rows[name] |= dict.fromkeys(q_values if cell.is_reference else [q], cell)
    title = dataset_name + (_describe_generator(competitors[0]) if competitors else "")
    return Table(title, q_values, dict(rows), superseded)


def _compare_code_versions(
    cells: Sequence[CellResult],
) -> tuple[dict[CellResult, list[str]], set[CellResult]]:
    """Return each cell's code version tags for its row name, and the superseded cells.

    A cell has tags only if a cell of the same algorithm used another version of a component.
    """
    tags: dict[CellResult, list[str]] = {}
    superseded = set()
    for same_algorithm in group_by(cells, lambda cell: cell.settings["algo"]):
        versions = group_by_code(same_algorithm)
        versions.sort(key=lambda version: max(cell.planned_at for cell in version))
        for index, version in enumerate(versions):
            changes = [version[0].find_changed_hashes(other[0]) for other in versions]
            hashes = {component: value for change in changes for component, value in change.items()}
            version_tags = [f"code={_abbreviate_hashes(hashes)}"] if hashes else []
            if any(changes[index + 1 :]):
                version_tags.append("superseded")
                superseded.update(version)
            tags |= dict.fromkeys(version, version_tags)
    return tags, superseded


def _abbreviate_hashes(hashes: dict[str, str]) -> str:
    """Return 8 hexadecimal digits that identify the components' `hashes`."""
    values = list(dict.fromkeys(hashes[component] for component in sorted(hashes)))
    digest = values[0] if len(values) == 1 else hashlib.sha256(repr(values).encode()).hexdigest()
    return digest[:8]


def _describe_generator(cell: CellResult) -> str:
    """Return the suffix of a table title: the candidate generator and its options."""
    name = cell.settings["candidates"]
    return (f", {name} candidates" if name else "") + format_component_options(name, cell.settings)


def _list_differing_keys(cells: Sequence[CellResult]) -> list[str]:
    """List the settings that differ among the cells to which they apply."""
    keys = dict.fromkeys(key for cell in cells for key in cell.settings)
    return [
        key
        for key in keys
        if key not in ("seed", "q", "code", *TIEBREAK_KEYS)
        and _has_multiple_values(key, [cell for cell in cells if is_applicable(key, cell)])
    ]


def is_applicable(key: str, cell: CellResult) -> bool:
    """Return whether setting `key` affects `cell`. Some are recorded only if not the default."""
    component, dot, _ = key.partition(".")
    if not dot:
        return cell.is_neural or key in cell.settings or key in EVALUATION_KEYS
    is_used = component in map(cell.settings.get, COMPONENT_KEYS)
    return is_used or any(other.startswith(component + dot) for other in cell.settings)


def _has_multiple_values(key: str, cells: Sequence[CellResult]) -> bool:
    return len({repr(cell.settings.get(key, ...)) for cell in cells}) > 1
