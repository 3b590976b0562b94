"""The resolved, typed configuration of one run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from wsl_core.config.schema import BackboneConfig, HoldoutConfig, TrainingConfig
from wsl_core.plugins import specs
from wsl_core.plugins.options import get_unhashed_keys, parse_options


@dataclass(frozen=True)
class Component[S: specs.Spec]:
    """A spec with its parsed options. `name` differs from the spec's for a family or a file."""

    name: str
    spec: S
    options: Any

    @classmethod
    def from_settings(cls, spec: S, settings: Mapping[str, Any], name: str | None = None) -> Self:
        """Parse the options of `spec` from the dotted keys in `settings`."""
        options: object = parse_options(spec.options, settings, spec.option_prefix)
        return cls(name or spec.name, spec, options)


@dataclass(frozen=True)
class NeuralConfig:
    """The components and hyperparameters of the neural learner."""

    algorithm: Component[specs.AlgorithmSpec]
    backbone: Component[specs.BackboneSpec]
    selector: Component[specs.SelectorSpec] | None
    regularizer: Component[specs.RegularizerSpec] | None
    seed: int
    training: TrainingConfig


@dataclass(frozen=True)
class RunConfig:
    algorithm: Component[specs.MethodSpec]
    dataset: Component[specs.DatasetSpec]
    candidates: Component[specs.CandidatesSpec] | None
    recipe: Component[specs.RecipeSpec]
    q: float | None
    seed: int
    holdout: HoldoutConfig
    backbone_config: BackboneConfig | None
    """The neural learner's `TrainingConfig`, or another learner's frozen backbone settings."""
    frozen_backbone: Component[specs.BackboneSpec] | None
    neural: NeuralConfig | None
    """None if `algorithm` is a non-neural learner."""
    notes: tuple[str, ...] = ()
    """Sentences on automatic choices, for the run summary."""
    has_plain_labels: bool = False
    """Whether the data's labels are trained on as single candidates, which may be wrong."""

    @property
    def precision(self) -> str:
        return self.backbone_config.precision if self.backbone_config else "float32"

    @property
    def learning_components(self) -> dict[str, Component[Any]]:
        """The components that determine the model, under the keys that name them."""
        components: dict[str, Component[Any] | None] = {"algo": self.algorithm}
        if neural := self.neural:
            components |= {"backbone": neural.backbone, "selector": neural.selector}
            components |= {"regularizer": neural.regularizer}
        return {key: component for key, component in components.items() if component}

    @property
    def components(self) -> list[Component[Any]]:
        others: list[Component[Any] | None] = [self.dataset, self.candidates, self.recipe]
        others += [self.frozen_backbone, *self.learning_components.values()]
        return [component for component in others if component]

    def replace_mirror(self, mirror: bool) -> Self:
        """Return a copy of a neural run's configuration with another value of `mirror`."""
        assert self.neural
        training = replace(self.neural.training, mirror=mirror)
        neural = replace(self.neural, training=training)
        return replace(self, backbone_config=training, neural=neural)

    def get_unhashed_keys(self) -> list[str]:
        """Return the keys of `to_flat_dict` that stay out of the run's hash."""
        groups = self._list_option_groups()
        keys = [key for prefix, options in groups for key in get_unhashed_keys(options, prefix)]
        # The test's outcome follows from hashed values, and may differ between a cell's seeds.
        return [*keys, "mirror"] if self.neural and self.neural.training.mirror_test else keys

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting under its `--set` key, as `config.json` stores it."""
        named: dict[str, Component[Any] | None] = {"algo": self.algorithm, "data": self.dataset}
        named |= {"candidates": self.candidates, "recipe": self.recipe}
        if self.neural:
            named |= {"selector": self.neural.selector, "regularizer": self.neural.regularizer}
        settings: dict[str, Any] = {key: value and value.name for key, value in named.items()}
        settings |= {"q": self.q, "seed": self.seed}
        for prefix, options in self._list_option_groups():
            settings |= {prefix + key: value for key, value in asdict(options).items()}
        return settings

    def _list_option_groups(self) -> list[tuple[str, Any]]:
        """List each options dataclass instance, with the prefix of its keys."""
        shared = [("", options) for options in (self.backbone_config, self.holdout) if options]
        return shared + [(item.spec.option_prefix, item.options) for item in self.components]
