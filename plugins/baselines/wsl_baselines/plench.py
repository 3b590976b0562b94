"""PLENCH's protocol on its nine tabular datasets. `plench.txt` holds the published accuracies."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from wsl_core import BenchmarkSpec, Cell, Published

SOURCE_TEMPLATE = (
    "Wang et al., ICLR 2025 (PLENCH), choosing among 20 trials by {}, "
    "with ± a standard error over 5 splits"
)
DEFECT_NOTE = "PLENCH's code for this loss is defective, so its accuracy is not comparable."
NOTES = {
    "rc": "PLENCH calls it PRODEN.",
    "cavl": "PLENCH's code lets a non-candidate become the label.",
    "pop": "PLENCH's code undoes the edits to the candidate sets.",
    **dict.fromkeys(("mcl_gce", "mcl_mse", "nn", "ga"), DEFECT_NOTE),
}

# Chosen by the covering rate of held-out rows. Lost's features are principal components, whose
# standard deviations reflect their importance. The other datasets' are skewed, in different units.
BINNED_SETTINGS = {"mlp.bins": 8, "mlp.masking": 0.3, "mlp.dropout": 0.3, "noise": 0}
BEST_SETTINGS = {
    "lost": {"standardise": 0.5, "mlp.noise": 0.5},
    "msrcv2": BINNED_SETTINGS,
    "birdsong": BINNED_SETTINGS,
}


def build_benchmarks() -> list[BenchmarkSpec]:
    protocol_cells = tuple(_read_protocol_cells())
    return [
        BenchmarkSpec(
            name="plench",
            summary="PLENCH's tables with real candidate sets, tuned without true labels.",
            recipe="plench",
            seeds=5,
            trials=20,
            cells=protocol_cells,
        ),
        BenchmarkSpec(
            name="plench-best",
            summary="The best known settings for three of PLENCH's tables, on its splits.",
            recipe="quick",
            seeds=5,
            cells=tuple(_build_best_cells(protocol_cells)),
        ),
    ]


def _build_best_cells(protocol_cells: tuple[Cell, ...]) -> Iterator[Cell]:
    """Yield the cells of `plench-best`: two methods for each dataset in `BEST_SETTINGS`."""
    for dataset, dataset_settings in BEST_SETTINGS.items():
        settings = {"data": dataset, "split": "plench", **dataset_settings}
        published = _find_best_published(protocol_cells, dataset)
        yield Cell(
            {"algo": "proden", "regularizer": "comix", **settings}, "proden + comix", published
        )
        yield Cell({"algo": "crosel", **settings})


def _find_best_published(protocol_cells: tuple[Cell, ...], dataset: str) -> Published:
    """Return PLENCH's highest accuracy on `dataset`, with trials selected by covering rate."""
    results = {
        cell.settings["algo"]: cell.published
        for cell in protocol_cells
        if cell.published and cell.settings["data"] == dataset
    }
    best = max(results, key=lambda algorithm: results[algorithm].accuracy)
    note = f"the accuracy is {best}'s, the best of PLENCH's 20 algorithms, and not this method's."
    return replace(results[best], note=note)


def _read_protocol_cells() -> Iterator[Cell]:
    """Yield a cell for each row of `plench.txt`, and a CroSel cell for each dataset."""
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    (_, _, *criteria), *rows = (line.split() for line in lines if not line.startswith("#"))
    for dataset, dataset_rows in groupby(rows, lambda row: row[0]):
        for _, algorithm, *scores in dataset_rows:
            results = {
                criterion: _parse_published(algorithm, criterion, score)
                for criterion, score in zip(criteria, scores, strict=True)
            }
            settings = {"algo": algorithm, "data": dataset}
            yield Cell(settings, None, results["covering-rate"], results)
        yield Cell({"algo": "crosel", "data": dataset})


def _parse_published(algorithm: str, criterion: str, score: str) -> Published:
    """Parse a `score` such as "71.33±2.45"."""
    accuracy, standard_error = map(float, score.split("±"))
    source = SOURCE_TEMPLATE.format(criterion)
    return Published(source, accuracy, standard_error, note=NOTES.get(algorithm))
