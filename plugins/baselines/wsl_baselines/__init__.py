"""Published algorithms to compare with, and the fully supervised upper bound."""

from wsl_baselines import plench, plench_recipe
from wsl_baselines.specs import (
    complementary_labels,
    instance_dependent,
    long_tailed,
    noisy,
    partial_labels,
)
from wsl_core import AlgorithmSpec, BenchmarkSpec, RecipeSpec, hookimpl


@hookimpl
def wsl_algorithms() -> list[AlgorithmSpec]:
    modules = (partial_labels, instance_dependent, complementary_labels, noisy, long_tailed)
    return [spec for module in modules for spec in module.SPECS]


@hookimpl
def wsl_recipes() -> list[RecipeSpec]:
    return [plench_recipe.SPEC]


@hookimpl
def wsl_benchmarks() -> list[BenchmarkSpec]:
    return plench.build_benchmarks()
