"""Expansion of a named benchmark, or of lists of settings, into jobs. Does not import torch."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from wsl_core.config.overrides import ConfigOverrides, flatten_overrides
from wsl_core.config.schema import ComponentConfig, HoldoutConfig
from wsl_core.errors import InputError
from wsl_core.plugins.options import option, parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import BenchmarkSpec, CandidatesSpec, Cell, MethodSpec

MAX_RUNS = 100_000
MAIN_AXES = ("data", "q", "algo")
LAUNCH_KEYS = ("out", "data_dir", "device", "workers", "slurm", "seeds", "trials")
"""The arguments of `bench` that are not run settings, and so cannot be axes."""

Axes = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class GridSize:
    seeds: int = option(1, "Number of runs per cell.", low=1)
    trials: int | None = option(None, "Number of configurations per cell and seed.", low=1)
    workers: int | None = option(None, "Number of concurrent runs.", low=1, high=1024)


@dataclass(frozen=True)
class Job:
    """One cell under one seed: a single run, or a search of `trial_count` runs."""

    cell: Cell
    seed: int
    trial_count: int | None = None

    @property
    def overrides(self) -> ConfigOverrides:
        return {**self.cell.settings, "seed": self.seed}


def expand_grid(
    benchmark: str | None, settings: Mapping[str, Any], seeds: object = None, trials: object = None
) -> list[Job]:
    """Return one job per cell and seed. Each list in `settings` is an axis of the grid.

    Seeds count up from `settings["seed"]`. If the cells of `benchmark` define `algo`, `data` or
    `q`, those settings filter the cells. An algorithm that the benchmark does not list is added
    to each of its problems.
    """
    axes = {
        key: list(value) if isinstance(value, list | tuple) else [value]
        for key, value in flatten_overrides(settings).items()
    }
    if empty_keys := [key for key, values in axes.items() if not values]:
        raise InputError(f"{empty_keys[0]} is an empty list; give at least one value.")
    for key in axes.keys() & {"q", "seed"}:
        axes[key] = [getattr(parse_options(ComponentConfig, {key: v}), key) for v in axes[key]]
    first_seeds = axes.pop("seed", [0])
    cells, default_size = _select_cells(benchmark, axes)
    requested_size = flatten_overrides({"seeds": seeds, "trials": trials})
    size = parse_options(GridSize, default_size | requested_size)
    cell_count = len(cells) * math.prod(map(len, axes.values()))
    run_count = cell_count * size.seeds * len(first_seeds) * (size.trials or 1)
    if run_count > MAX_RUNS:
        raise InputError(f"The grid has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
    cells = [
        _apply_selection_metric(expanded, size.trials)
        for cell in cells
        for expanded in _expand_cell(cell, axes)
    ]
    # Ordered by seed, so that an interrupted benchmark has a complete table as early as possible.
    return [
        Job(cell, seed, None if cell.settings.get("select") == "last" else size.trials)
        for first_seed in first_seeds
        for seed in range(first_seed, first_seed + size.seeds)
        for cell in cells
    ]


def parse_axis(key: str, text: str) -> list[str]:
    """Split `text` into the comma-separated values of the axis `key`."""
    if key.partition(".")[0] in LAUNCH_KEYS:
        raise InputError(f"{key} cannot be varied: it is not a setting of a run.")
    return [value.strip() for value in text.split(",") if value.strip()]


def reject_unused_options(unused_keys: Collection[str]) -> None:
    if unused_keys:
        raise InputError(f"No run of this grid has the option {', '.join(sorted(unused_keys))}.")


def _select_cells(benchmark: str | None, axes: Axes) -> tuple[list[Cell], ConfigOverrides]:
    """Return the cells of `benchmark` that match `axes`, and its default `seeds` and `trials`."""
    if benchmark is None:
        if "algo" not in axes:
            raise InputError(
                "Name a benchmark (see `wsl list benchmarks`), or give a grid such as "
                "--algo crosel,proden --data digits --q 0.3,0.5."
            )
        return [Cell({})], {}
    spec = get_registry().find_spec(BenchmarkSpec, benchmark)
    cells = [
        replace(cell, settings={"recipe": spec.recipe, **flatten_overrides(cell.settings)})
        for cell in spec.cells
    ]
    if listed_algorithms := {cell.settings.get("algo") for cell in cells} - {None}:
        extra_algorithms = [algo for algo in axes.get("algo", ()) if algo not in listed_algorithms]
        problems = _list_problem_settings(cells)
        cells += [Cell(each | {"algo": algo}) for each in problems for algo in extra_algorithms]
    for key, values in axes.items():
        pinned = list(dict.fromkeys(cell.settings[key] for cell in cells if key in cell.settings))
        if pinned and key in MAIN_AXES and all(value in pinned for value in values):
            cells = [cell for cell in cells if cell.settings.get(key, values[0]) in values]
        elif pinned and [str(v).lower() for v in values] != [str(v).lower() for v in pinned]:
            raise InputError(
                f"{benchmark} pins {key} to {', '.join(map(str, pinned))}; got "
                f"{', '.join(map(str, values))}. For other settings, give a grid: "
                "--algo … --data … --q …"
            )
    return cells, {"seeds": spec.seeds, "trials": spec.trials}


def _list_problem_settings(cells: Sequence[Cell]) -> list[ConfigOverrides]:
    """Return, for each dataset, q and generator, the settings that all its cells share."""
    shared: dict[object, ConfigOverrides] = {}
    for settings in (cell.settings for cell in cells):
        key = tuple(settings.get(name) for name in ("data", "q", "candidates"))
        previous = shared.get(key, settings)
        shared[key] = {k: v for k, v in previous.items() if k in settings and settings[k] == v}
    return list(shared.values())


def _apply_selection_metric(cell: Cell, trial_count: int | None) -> Cell:
    """Set the cell's default `select`, and attach the results published for its criterion."""
    settings = dict(cell.settings)
    if trial_count:
        settings.setdefault("select", "covering-rate")
    select = parse_options(HoldoutConfig, {"select": settings.get("select", "last")}).select
    if select == "last" and trial_count and trial_count > 1:
        raise InputError(
            f"--select last cannot choose among {trial_count} trials. Give --trials 1, or "
            "--select covering-rate, approximated-accuracy or oracle."
        )
    by_criterion = cell.published_by_criterion
    published = by_criterion.get(select) if by_criterion else cell.published
    return replace(cell, settings=settings, published=published)


def _expand_cell(cell: Cell, axes: Axes) -> Iterator[Cell]:
    """Yield a copy of `cell` for each combination of the axes that it does not set."""
    find_spec = get_registry().find_spec
    free_keys = [key for key in dict.fromkeys((*MAIN_AXES, *axes)) if key in axes]
    free_keys = [key for key in free_keys if key not in cell.settings]
    takes_q = {g: find_spec(CandidatesSpec, str(g)).takes_q for g in axes.get("candidates", ())}
    for values in product(*(axes[key] for key in free_keys)):
        settings = {**cell.settings, **dict(zip(free_keys, values, strict=True))}
        if find_spec(MethodSpec, str(settings.get("algo", ComponentConfig.algo))).candidates:
            settings.pop("q", None)  # The algorithm defines the candidate sets, independent of q.
        if any(takes_q.values()) and not takes_q.get(settings.get("candidates"), True):
            settings.pop("q", None)  # q applies only to the grid's other generators.
        yield replace(cell, settings=settings)
