"""Algorithms for candidate sets whose wrong labels depend on the input."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from wsl_baselines.specs.common import (
    AUTOAUGMENT_PRESETS,
    EMBEDDING_SIZES,
    PAPER_ADAM_PRESET,
    QUEUE_LENGTHS,
    make_image_preset,
    make_paper_preset,
    make_replayable_spec,
    make_tiny_image_preset,
    prefix_keys,
)
from wsl_core import LogUniform, Preset, Share, option

TEMPERATURES = (0.03, 0.05, 0.07, 0.09)

_make_spec = partial(make_replayable_spec, setting="instance-dependent sets")


@dataclass(frozen=True)
class PopOptions:
    views: int = option(3, "Number of views per row. All but the first are strong.", low=1, high=8)
    first_view: Literal["weak", "plain"] = option("weak", "The first view. The authors use plain.")
    window: int = option(5, "Epochs averaged for, and between, purifications (R).", low=1, high=100)
    theta: float = option(
        1e-3, "Remove labels below this fraction of the top label's weight (θ).", low=0, high=0.4
    )
    growth: float = option(1e-3, "Growth rate of θ while few labels are removed.", low=0, high=1)


POP = _make_spec(
    name="pop",
    summary="PRODEN on three views; periodically removes unlikely candidates.",
    target="wsl_baselines.pop:POP",
    options=PopOptions,
    presets=(
        *AUTOAUGMENT_PRESETS,
        make_paper_preset(lr=0.05, batch_size=256, warmup=Share(0.1)),
        make_tiny_image_preset({"pop.window": Share(1 / 6)}),
        Preset({"pop.window": Share(1 / 6)}, "quick", "fine-tuned images"),
        make_image_preset({"lr": 0.6, "backbone_lr": 0.2}),
        make_image_preset({"pop.window": 2, "pop.theta": 0.1, "warmup": Share(0.15)}),
        Preset({"warmup": 20}, "plench"),
        Preset({"pop.views": 1}, inputs="features"),
        Preset({"pop.views": 1}, inputs="frozen features"),
    ),
    # PLENCH also varies the purification interval.
    space={
        "pop.window": (3, 4, 5, 6, 7),
        "pop.theta": LogUniform(10**-4.5, 10**-2.5),
        "pop.growth": LogUniform(10**-4.5, 10**-2.5),
        "warmup": (10, 15, 20),
    },
    citation="Xu et al., Progressive Purification for Instance-Dependent Partial Label Learning, "
    "ICML 2023",
)

IDGP = _make_spec(
    name="idgp",
    summary="A second network models how labels become candidates.",
    target="wsl_baselines.idgp:IDGP",
    presets=(PAPER_ADAM_PRESET, make_paper_preset(warmup=10)),
    space={"warmup": (5, 10, 15, 20)},
    citation="Qiao, Xu and Geng, Decompositional Generation Process for Instance-Dependent "
    "Partial Label Learning, ICLR 2023",
)


@dataclass(frozen=True)
class AbleOptions:
    weight: float = option(1.0, "Weight of the contrastive loss (λ).", low=0)
    temperature: float = option(0.1, "Temperature of the contrastive loss (τ).", low=0.001)
    embedding: int = option(128, "Embedding dimension.", low=1, high=8192)


ABLE = _make_spec(
    name="able",
    summary="Contrastive, with positives from each of a row's candidates.",
    target="wsl_baselines.able:ABLE",
    options=AbleOptions,
    presets=(
        make_paper_preset(lr=0.01, batch_size=64, schedule="cosine", strong_view="resized"),
        Preset({"able.temperature": 0.07}, "plench"),
        Preset({"able.weight": 0.1}, "quick"),
    ),
    space={
        "able.embedding": EMBEDDING_SIZES,
        "able.weight": (0.5, 1.0, 2.0),
        "able.temperature": TEMPERATURES,
    },
    citation="Xia et al., Ambiguity-Induced Contrastive Learning for Instance-Dependent Partial "
    "Label Learning, IJCAI 2022",
)


@dataclass(frozen=True)
class DirkOptions:
    weight: float = option(1.0, "Contrastive loss weight (λ): 0 is DIRK, 1 is DIRK-REF.", low=0)
    temperature: float = option(0.07, "Temperature of the contrastive loss (τ).", low=0.001)
    target_temperature: float = option(0.4, "Temperature of the targets' similarity.", low=0.001)
    embedding: int = option(128, "Embedding dimension.", low=1, high=8192)
    queue: int = option(4096, "Queue length, capped at the row count (Q).", low=1, high=2**20)
    momentum: float = option(0.99, "EMA momentum of the teacher.", low=0, high=1)


DIRK = _make_spec(
    name="dirk",
    summary="Distills an EMA teacher, rectified to rank candidates first.",
    target="wsl_baselines.dirk:DIRK",
    options=DirkOptions,
    presets=(
        Preset({"warmup": 1}),
        make_paper_preset(lr=0.01, batch_size=64, schedule="cosine", strong_view="resized"),
        Preset(prefix_keys("dirk", momentum=0.5, weight=0.1, queue=1024), "quick"),
        Preset({"dirk.queue": 8192}, "plench"),
    ),
    space={
        "dirk.embedding": EMBEDDING_SIZES,
        "dirk.queue": QUEUE_LENGTHS,
        "dirk.temperature": TEMPERATURES,
        "dirk.momentum": (0.5, 0.9, 0.99),
        "dirk.weight": (0.1, 0.3, 0.5, 0.7, 0.9, 1.0),
        "dirk.target_temperature": (0.2, 0.4, 0.6),
    },
    citation="Wu, Wang and Zhang, Distilling Reliable Knowledge for Instance-Dependent Partial "
    "Label Learning, AAAI 2024",
)

SPECS = (POP, IDGP, ABLE, DIRK)
