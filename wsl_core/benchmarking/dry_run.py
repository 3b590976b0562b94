"""`--dry-run`: validation of names, keys and values, without reading data or importing torch."""

from collections.abc import Iterator, Sequence

from wsl_core.backbones import PRETRAINED
from wsl_core.benchmarking.grid import (
    LAUNCH_KEYS,
    GridSize,
    Job,
    expand_grid,
    reject_unused_options,
)
from wsl_core.benchmarking.slurm.options import parse_slurm_options
from wsl_core.config.components import find_method_specs
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.schema import ComponentConfig
from wsl_core.config.validation import validate_keys, validate_overrides
from wsl_core.data import loading
from wsl_core.formatting import format_assignment
from wsl_core.plugins.options import list_option_keys, parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import BackboneSpec, CandidatesSpec, DatasetSpec, RecipeSpec, Spec


def list_planned_runs(benchmark: str | None, arguments: ConfigOverrides) -> dict[str, int]:
    """Validate the keyword `arguments` of `bench`, and list the distinct jobs.

    Returns:
        The number of runs of each job, keyed by the job's settings as `KEY=VALUE` pairs.
    """
    settings = {key: value for key, value in arguments.items() if key not in LAUNCH_KEYS}
    jobs = expand_grid(benchmark, settings, arguments.get("seeds"), arguments.get("trials"))
    _validate_jobs(jobs)
    parse_options(GridSize, arguments)
    parse_slurm_options(arguments.get("slurm", {}))
    run_counts = {}
    for job in jobs:
        values = job.overrides | ({"trials": job.trial_count} if job.trial_count else {})
        description = " ".join(format_assignment(*pair) for pair in values.items())
        run_counts[description] = job.trial_count or 1
    return run_counts


def _validate_jobs(jobs: Sequence[Job]) -> None:
    """Reject invalid values, and keys that no component of any job defines."""
    keys: set[str] = set()
    known_keys: set[str] = set()
    for overrides in {id(job.cell): job.overrides for job in jobs}.values():
        loading.get_dataset_key(overrides)  # Rejects an unknown dataset name or a missing file.
        validate_overrides(overrides)
        specs = list(_iterate_possible_specs(overrides))
        validate_keys(overrides, specs, optional=overrides)
        keys.update(key for key in overrides if "." in key)
        for spec in specs:
            parse_options(spec.options, overrides, spec.option_prefix)
            known_keys.update(list_option_keys(spec.options, spec.option_prefix))
    reject_unused_options(keys - known_keys)


def _iterate_possible_specs(overrides: ConfigOverrides) -> Iterator[Spec]:
    """Yield the components that a run may use: all backbones, as the default depends on data."""
    names, find_spec = parse_options(ComponentConfig, overrides), get_registry().find_spec
    method = find_method_specs(names)
    yield from (spec for spec in (method.algorithm, method.selector, method.regularizer) if spec)
    yield find_spec(DatasetSpec, names.data)
    yield find_spec(CandidatesSpec, method.algorithm.candidates or names.candidates or "flip")
    if names.recipe:
        yield find_spec(RecipeSpec, names.recipe)
    yield from get_registry().list_specs(BackboneSpec)
    yield PRETRAINED
