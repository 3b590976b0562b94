"""The component under test, and the small training runs that the checks share."""

from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import torch

from wsl_core.config.overrides import ConfigOverrides, merge_overrides
from wsl_core.data import loading
from wsl_core.errors import InputError
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.experiment.plan import RunPlan
from wsl_core.learners.neural.engine import Engine
from wsl_core.plugins.file_loader import is_file_reference, load_file_spec
from wsl_core.plugins.registry import SPEC_CATEGORIES, get_category, get_registry
from wsl_core.plugins.specs import Spec

DATASET = "digits"
HOST_ALGORITHM = "cc"
"""The algorithm that trains with a selector or regularizer under test."""
CATEGORY_KEYS = {"algorithms": "algo", "selectors": "selector", "regularizers": "regularizer"}
"""The setting that names a component of each category."""
WARMUP_EPOCHS, ACTIVE_EPOCHS = 2, 4
SMALL_RUN = {"warmup": WARMUP_EPOCHS, "batch_size": 32, "backbone": "mlp", "mlp.width": 32}
SMALL_RUN_ROW_COUNT = 96
CPU = torch.device("cpu")


class CheckFailure(Exception):
    """A failed check. The message states the symptom and the fix."""


class CheckContext:
    """Builds plans and engines that train with the component `name`."""

    def __init__(self, name: str, overrides: ConfigOverrides) -> None:
        self.category = _find_category(name)
        if self.category not in CATEGORY_KEYS:
            raise InputError(
                f"{name} is a learner. The checks apply to algorithms, selectors and regularizers."
            )
        spec = get_registry().find_spec(SPEC_CATEGORIES[self.category], name)
        assert isinstance(spec, Spec)
        self.class_name: str = spec.target.rpartition(":")[2]
        self.overrides = merge_overrides(overrides, {CATEGORY_KEYS[self.category]: name})
        self.source, self.dataset = loading.load_dataset({"data": DATASET})
        self.start_epoch = WARMUP_EPOCHS
        """The epoch by which the component is active. The `steps` check can increase it."""

    @property
    def is_hosted(self) -> bool:
        """Whether the component is a selector or regularizer, trained with `HOST_ALGORITHM`."""
        return self.category != "algorithms"

    @property
    def epoch_count(self) -> int:
        return self.start_epoch + ACTIVE_EPOCHS

    def create_plan(
        self, defaults: ConfigOverrides, row_count: int | None = None, device: torch.device = CPU
    ) -> RunPlan:
        """Plan a run on the first `row_count` rows. The user's overrides replace `defaults`."""
        dataset = self.dataset
        if row_count:
            dataset = replace(dataset, train=dataset.train.take(np.arange(row_count)))
        overrides = (
            {"algo": HOST_ALGORITHM, "q": 0.3, "calibrate": False} | defaults | self.overrides
        )
        return RunPlan.create(overrides, self.source, dataset, device)

    def create_small_plan(self, device: torch.device = CPU, **defaults: Any) -> RunPlan:
        """Plan a run with the `SMALL_RUN` settings, updated with `defaults`."""
        defaults = SMALL_RUN | {"epochs": self.epoch_count} | defaults
        return self.create_plan(defaults, SMALL_RUN_ROW_COUNT, device)

    def train_small_engine(self) -> Engine:
        return train_remaining_epochs(Pipeline(self.create_small_plan()).engine)

    @cached_property
    def reference_engine(self) -> Engine:
        """An engine after an uninterrupted small run, for comparison with other runs."""
        return self.train_small_engine()


def train_remaining_epochs(engine: Engine) -> Engine:
    while engine.epoch < engine.training.epochs:
        engine.train_epoch()
    return engine


def _find_category(name: str) -> str:
    """Return the category of `name`. For an unknown name, return that of the closest match."""
    if is_file_reference(name):
        return get_category(load_file_spec(name))
    categories = {
        spec.name: category
        for category in ("learners", *reversed(CATEGORY_KEYS))
        for spec in get_registry().list_specs(SPEC_CATEGORIES[category])
        if category in CATEGORY_KEYS or spec.name == name
    }
    matches = get_close_matches(name, categories, n=1)
    return categories[matches[0]] if matches else "algorithms"
