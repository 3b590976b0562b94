"""The paper's experiments, with the accuracies that it reports (in %, ± over 3 seeds)."""

from collections.abc import Iterator, Mapping

from wsl_core import BenchmarkSpec, Cell, Published

SOURCE = "Tian et al., CVPR 2024, with WRN-34-10 on the full dataset"
ALGORITHMS = ("crosel", "pop", "crdpll", "pico", "proden", "lws", "cc")

# Columns: dataset, q, the accuracy of each of ALGORITHMS, CroSel's selection ratio and accuracy.
MAIN_TABLE = """
cifar10  0.1  97.31±.04 97.17±.01 97.41±.06 96.10±.06 95.66±.08 91.20±.07 90.73±.10 99.09 99.79
cifar10  0.3  97.50±.05 97.08±.01 97.38±.04 95.74±.10 95.21±.07 89.20±.09 88.04±.06 98.10 99.55
cifar10  0.5  97.34±.05 96.66±.03 96.76±.05 95.32±.12 94.55±.13 80.23±.21 81.01±.38 96.25 99.44
svhn     0.1  97.71±.05 97.55±.06 97.63±.06 96.58±.04 96.20±.07 96.42±.09 96.99±.17 97.25 99.84
svhn     0.3  97.96±.05 97.50±.03 97.65±.07 96.32±.09 96.11±.05 96.15±.08 96.67±.20 76.42 99.77
svhn     0.5  97.86±.06 97.31±.01 97.70±.05 95.78±.05 95.97±.03 95.79±.05 95.83±.23 73.21 99.34
cifar100 0.01 84.24±.09 83.03±.04 82.95±.10 74.89±.11 72.24±.12 62.03±.21 66.91±.24 96.58 99.71
cifar100 0.05 83.92±.24 82.79±.02 82.38±.09 73.26±.09 70.03±.18 57.10±.17 64.51±.37 95.45 98.29
cifar100 0.1  84.07±.16 82.39±.04 82.15±.20 70.03±.10 69.82±.11 52.60±.54 61.50±.36 93.61 97.93
"""
HIERARCHICAL_ACCURACIES = (83.34, 82.04, 81.53, 73.38, 71.16, 54.08, 64.91)

CRITERION_1 = {"cross.stable": False, "cross.confident": False}
CRITERIA_1_AND_2 = {"cross.confident": False}
NO_COMIX = {"regularizer": "none"}
COMIX_ON_UNSELECTED = {"comix.scope": "unselected"}

# Fields: label, settings, test accuracy, selection ratio, selection accuracy.
Ablation = tuple[str, Mapping[str, object], float, float, float]
CRITERIA_ABLATIONS: list[Ablation] = [
    ("β₁, no co-mix", {**CRITERION_1, **NO_COMIX}, 73.12, 90.32, 95.15),
    ("β₁ β₂, no co-mix", {**CRITERIA_1_AND_2, **NO_COMIX}, 72.00, 85.09, 93.51),
    ("no co-mix", NO_COMIX, 70.68, 78.65, 96.22),
    ("β₁", CRITERION_1, 77.04, 97.27, 91.02),
    ("β₁ β₂", CRITERIA_1_AND_2, 79.90, 95.51, 94.66),
    ("co-mix on unselected", COMIX_ON_UNSELECTED, 77.61, 90.12, 97.63),
    ("crosel", {}, 84.07, 93.61, 97.93),
]
SCOPE_ABLATIONS: list[Ablation] = [
    ("crosel", {}, 97.34, 96.25, 99.44),
    ("co-mix on unselected", COMIX_ON_UNSELECTED, 90.32, 93.27, 95.72),
    ("no co-mix", NO_COMIX, 81.01, 90.23, 89.72),
]
EXTRA_ABLATIONS: dict[str, dict[str, object]] = {
    "T = 1": {"comix.temperature": 1},
    "no MixUp": {"comix.mixup": False},
    "fixed λ": {"comix.dynamic": False},
    "one network": {"cross.peers": 1},
}


def build_benchmarks() -> list[BenchmarkSpec]:
    hierarchical = {"data": "cifar100", "candidates": "hierarchical", "q": 0.5}
    variants = {
        label: settings for label, settings, *_ in reversed(CRITERIA_ABLATIONS)
    } | EXTRA_ABLATIONS
    return [
        BenchmarkSpec(
            name="smoke",
            summary="CroSel and its paper's baselines on digits, to check an installation.",
            recipe="quick",
            cells=tuple(
                Cell({"algo": algorithm, "data": "digits", "q": 0.3}) for algorithm in ALGORITHMS
            ),
        ),
        _make_paper_benchmark("crosel-main", "The CroSel paper's main table.", _parse_main_table()),
        _make_paper_benchmark(
            "crosel-hierarchical",
            "Wrong labels only from the true label's superclass.",
            (
                Cell({"algo": algorithm, **hierarchical}, published=Published(SOURCE, accuracy))
                for algorithm, accuracy in zip(ALGORITHMS, HIERARCHICAL_ACCURACIES, strict=True)
            ),
        ),
        _make_paper_benchmark(
            "crosel-criteria",
            "The three selection criteria, with and without co-mix.",
            _build_ablation_cells(CRITERIA_ABLATIONS, "cifar100", 0.1),
        ),
        _make_paper_benchmark(
            "crosel-comix",
            "Co-mix on all rows, on unselected ones, or off.",
            _build_ablation_cells(SCOPE_ABLATIONS, "cifar10", 0.5),
        ),
        BenchmarkSpec(
            name="crosel-ablations",
            summary="Each component of CroSel removed in turn, on the given --data and --q.",
            recipe="quick",
            seeds=3,
            cells=tuple(
                Cell({"algo": "crosel", **settings}, label) for label, settings in variants.items()
            ),
        ),
    ]


def _make_paper_benchmark(name: str, summary: str, cells: Iterator[Cell]) -> BenchmarkSpec:
    return BenchmarkSpec(name=name, summary=summary, recipe="paper", seeds=3, cells=tuple(cells))


def _parse_main_table() -> Iterator[Cell]:
    for line in MAIN_TABLE.strip().splitlines():
        dataset, q, *scores, ratio, selection_accuracy = line.split()
        for algorithm, score in zip(ALGORITHMS, scores, strict=True):
            accuracy, std = map(float, score.split("±"))
            selection = (
                (float(ratio), float(selection_accuracy)) if algorithm == "crosel" else (None, None)
            )
            published = Published(SOURCE, accuracy, std, *selection)
            yield Cell({"algo": algorithm, "data": dataset, "q": float(q)}, published=published)


def _build_ablation_cells(rows: list[Ablation], dataset: str, q: float) -> Iterator[Cell]:
    for label, settings, accuracy, ratio, selection_accuracy in rows:
        published = Published(SOURCE, accuracy, None, ratio, selection_accuracy)
        yield Cell({"algo": "crosel", "data": dataset, "q": q, **settings}, label, published)
