"""The settings that do not belong to a component. Field names are the keys of `--set`."""

from dataclasses import dataclass
from typing import Literal

from wsl_core.plugins.options import option

Criterion = Literal["last", "covering-rate", "approximated-accuracy", "oracle"]
CRITERION_METRICS = {
    "covering-rate": "covering_rate",
    "approximated-accuracy": "approximated_accuracy",
    "oracle": "oracle_accuracy",
}
"""The metric that each criterion maximizes."""
OPTIMISTIC_SCORES_NOTE = (
    "The scores are optimistic: they were measured on the rows that selected the model."
)
OptimizerName = Literal["sgd", "adam", "muon"]
ScheduleName = Literal["step", "linear", "cosine", "exponential", "constant"]
StrongView = Literal["randaugment", "autoaugment", "autoaugment-svhn", "resized", "light", "wobble"]


@dataclass(frozen=True)
class ComponentConfig:
    """The components of a run. Recipes and presets depend on these and cannot change them."""

    algo: str = option("auto", "The algorithm or learner: a name, or file.py:Class.")
    data: str = option("digits", "A registered dataset, a file, a directory or hf:owner/name.")
    q: float | None = option(
        None,
        "For data with true labels only: the probability that each wrong label is a candidate.",
        low=0,
        high=1,
    )
    candidates: str | None = option(None, "Generator of candidate sets (default: flip).")
    selector: str | None = option(
        None, "Replaces the algorithm's selector: a name, file.py:Class or none."
    )
    regularizer: str | None = option(
        None, "Replaces the algorithm's regularizer: a name, file.py:Class or none."
    )
    recipe: str | None = option(None, "Shared training settings: see `wsl list recipes`.")
    seed: int = option(0, "Seeds the candidate sets, the weights and the batches.", low=0)
    defaults: Literal["current", "0.2"] = option(
        "current", "The release whose defaults apply. 0.2 is implied if --out has a run of it."
    )


@dataclass(frozen=True)
class HoldoutConfig:
    """The held-out rows, the preprocessing fitted on the others, and the selection criterion."""

    preprocessing: Literal["plain", "robust"] = option(
        "plain",
        "For tables: robust also clips outliers and adds missing-value indicators.",
        identifies="if changed",
    )
    validation: float = option(0.0, "Fraction of the training rows to hold out.", low=0, high=0.9)
    test: float = option(0.0, "Fraction to test on, for data with no test rows.", low=0, high=0.9)
    split: Literal["random", "hashed", "plench"] = option(
        "random",
        "How rows are held out: hashed keeps duplicates together; plench reproduces PLENCH.",
        identifies="if changed",
    )
    select: Criterion = option(
        "last", "The validation criterion that selects the epoch to keep.", identifies="if changed"
    )


@dataclass(frozen=True)
class BackboneConfig:
    """The backbone. A non-neural learner can use one as a frozen encoder."""

    backbone: str = option("wrn_34_10", "The network: see `wsl list backbones`.")
    pretrained: bool = option(False, "Start from timm's pretrained weights.")
    freeze: bool = option(False, "Compute the pretrained features once, and train on them.")
    precision: Literal["auto", "bfloat16", "float32"] = option(
        "auto", "Precision of the backbone; auto is bfloat16 where the hardware supports it."
    )


@dataclass(frozen=True)
class TrainingConfig(BackboneConfig):
    """The neural learner's hyperparameters. The defaults are those of the `paper` recipe."""

    epochs: int = option(200, "Passes over the data, warm-up included.", low=1, high=1_000_000)
    steps: int | None = option(
        None, "Train for this many steps, rounded up to complete epochs.", low=1, identifies="never"
    )
    warmup: int = option(10, "Epochs before selection and regularization begin.", low=0)
    batch_size: int = option(64, "Rows in a step.", low=2)
    optimizer: OptimizerName = option("sgd", "The optimizer.")
    lr: float = option(0.1, "Initial learning rate.", above=0, high=10**9)
    backbone_lr: float = option(1.0, "Multiplier of lr for the backbone.", low=0, high=100)
    bias_lr: float = option(
        1.0,
        "With Muon, a further multiplier for biases.",
        low=0,
        high=10**4,
        identifies="if changed",
    )
    momentum: float = option(0.9, "Momentum, or Adam's first beta.", low=0, high=0.999)
    weight_decay: float = option(1e-4, "L2 penalty.", low=0)
    schedule: ScheduleName = option("step", "The learning rate schedule.")
    mirror: bool = option(True, "Augment images with horizontal flips.")
    mirror_test: bool = option(
        False,
        "Set mirror by a test on the candidate sets. The default for your own images.",
        identifies="if changed",
    )
    shift: float = option(0.125, "Largest crop offset, as a fraction of the side.", low=0, high=0.5)
    main_view: Literal["weak", "cutout", "light", "randaugment"] = option(
        "weak", "Replaces an algorithm's first view, if that is weak.", identifies="if changed"
    )
    strong_view: StrongView = option("randaugment", "The strong augmentation of images.")
    noise: float = option(
        0.2, "The strong augmentation of features: noise, in standard deviations.", low=0
    )
    standardise: float = option(
        1.0,
        "1 scales each feature to unit variance; 0 keeps their relative scales.",
        low=0,
        high=1,
        identifies="if changed",
    )
    augment_warmup: bool = option(True, "Augment during the warm-up too.")
    average_flips: bool = option(
        False, "Average predictions over horizontal flips, if mirror=true.", identifies="if changed"
    )
    score_every: int = option(1, "Epochs between evaluations; 0 evaluates the last only.", low=0)
    calibrate: bool = option(
        True,
        "Calibrate the confidence after training. Benchmarks default to false.",
        identifies="never",
    )
    compile: bool = option(False, "Compile the backbone with torch.compile.", identifies="never")
    replay: bool = option(False, "Replay steps as CUDA graphs.", identifies="never")

    @property
    def averages_flips(self) -> bool:
        return self.average_flips and self.mirror and not self.freeze


SETTINGS_CLASSES = (ComponentConfig, HoldoutConfig, TrainingConfig)
