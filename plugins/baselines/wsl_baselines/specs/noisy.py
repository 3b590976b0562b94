"""Algorithms for candidate sets that may lack the true label."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from wsl_baselines.specs.common import PAPER_ADAM_PRESET, make_paper_preset, make_replayable_spec
from wsl_baselines.specs.partial_labels import PicoOptions, make_pico_presets, make_pico_space
from wsl_core import Preset, Share, option

_make_spec = partial(make_replayable_spec, setting="noisy sets")


@dataclass(frozen=True)
class PicoPlusOptions(PicoOptions):
    reliable: float = option(0.6, "Fraction of the rows treated as reliable (δ).", low=0, high=1)
    reliable_weight: float = option(2.0, "Weight of the reliable rows' cross-entropy.", low=0)
    unreliable_weight: float = option(0.1, "Weight of the unreliable rows' losses (u).", low=0)
    knn_start: int = option(100, "First epoch with kNN positives for unreliable rows.", low=0)
    neighbours: int = option(16, "Number of nearest neighbors, including the row (κ).", low=1)
    alpha: float = option(4.0, "α of MixUp's Beta(α, α) distribution.", low=1e-6, high=10**6)


PICO_PLUS = _make_spec(
    name="pico_plus",
    summary="PiCO that treats rows far from their prototype as unlabeled.",
    target="wsl_baselines.pico_plus:PiCOPlus",
    options=PicoPlusOptions,
    presets=(
        *make_pico_presets("pico_plus"),
        make_paper_preset(warmup=5),
        Preset({"warmup": 50, "pico_plus.neighbours": 5}, "paper", dataset="cifar100"),
        Preset({"warmup": Share(0.3), "pico_plus.knn_start": Share(0.5)}, "quick"),
        Preset({"pico_plus.reliable": 0.9}, "quick", "features"),
        # In a longer warm-up, the head memorizes the uniform targets of the ambiguous rows, and
        # the prototypes then assign those rows at random.
        Preset({"warmup": 1}, "quick", "frozen features", max_rows_per_class=250),
    ),
    # PLENCH also varies the warm-up, the neighbor count, the pseudo-labels' temperature, and the
    # weights of reliable and unreliable rows.
    space={**make_pico_space("pico_plus"), "pico_plus.reliable": (0.6, 0.8, 0.95, 0.99, 1.0)},
    citation="Wang et al., PiCO+: Contrastive Label Disambiguation for Robust Partial Label "
    "Learning, TPAMI 2024",
)


@dataclass(frozen=True)
class AlimOptions(PicoOptions):
    noise: float = option(
        0.1, "Assumed fraction of the sets that lack the true label (η).", low=0, high=0.99
    )
    start: int = option(80, "Epoch after which non-candidates get a weight (e₀).", low=0)
    mode: Literal["scale", "onehot"] = option("scale", "Soft (scale) or one-hot pseudo-labels.")
    mixup_weight: float = option(1.0, "Weight of the MixUp loss.", low=0)
    alpha: float = option(4.0, "α of MixUp's Beta(α, α) distribution.", low=1e-6, high=10**6)


ALIM = _make_spec(
    name="alim",
    summary="PiCO that gives non-candidates a small, adaptive weight.",
    target="wsl_baselines.alim:ALIM",
    options=AlimOptions,
    presets=(*make_pico_presets("alim"), Preset({"alim.start": Share(0.5)}, "quick")),
    space={
        **make_pico_space("alim"),
        "alim.noise": (0.1, 0.2, 0.3, 0.4, 0.5, 0.7),
        "alim.start": (20, 40, 80, 100, 140),
    },
    citation="Xu et al., ALIM: Adjusting Label Importance Mechanism for Noisy Partial Label "
    "Learning, NeurIPS 2023",
)


@dataclass(frozen=True)
class FredisOptions:
    kl_weight: float = option(10.0, "Weight of the loss on candidates.", low=0)
    negative_weight: float = option(1.0, "Weight of the loss on non-candidates.", low=0)
    interval: int = option(20, "Epochs between corrections of the candidate sets.", low=1)
    theta: float = option(
        1e-6, "Initial θ: add labels within θ of the top probability.", low=0, high=1
    )
    delta: float = option(
        1.0, "Initial δ: remove labels more than δ below the top probability.", low=0, high=1
    )
    theta_step: float = option(1e-6, "Increment of θ while few labels change.", low=0, high=1)
    delta_step: float = option(1e-6, "Decrement of δ.", low=1e-7, high=1)
    changes: int = option(500, "Maximum number of labels that a correction adds.", low=1)
    times: int = option(2, "Number of labels to remove per label added.", low=1)


FREDIS_STEP_SIZES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
FREDIS = _make_spec(
    name="fredis",
    summary="Adds likely labels to the sets, and removes unlikely ones.",
    target="wsl_baselines.fredis:FREDIS",
    options=FredisOptions,
    presets=(
        PAPER_ADAM_PRESET,
        Preset({"fredis.interval": Share(0.4), "fredis.kl_weight": 1}, "quick"),
    ),
    space={
        "fredis.theta_step": FREDIS_STEP_SIZES,
        "fredis.delta_step": FREDIS_STEP_SIZES,
        "fredis.times": (1, 2, 3, 4, 5),
        "fredis.changes": (50, 100, 300, 500, 800, 1000),
        "fredis.interval": (10, 20),
        "fredis.kl_weight": (1.0, 10.0),
        "fredis.negative_weight": (1e-3, 1e-2, 1e-1, 1.0),
    },
    citation="Qiao et al., FREDIS: A Fusion Framework of Refinement and Disambiguation for "
    "Unreliable Partial Label Learning, ICML 2023",
)

SPECS = (PICO_PLUS, ALIM, FREDIS)
