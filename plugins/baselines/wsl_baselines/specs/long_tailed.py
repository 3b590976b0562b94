"""Algorithms for classes of very different sizes."""

from dataclasses import dataclass

from wsl_baselines.specs.common import make_paper_preset, make_replayable_spec, prefix_keys
from wsl_core import Preset, Share, option


@dataclass(frozen=True)
class SolarOptions:
    weight: float = option(0.9, "Final weight of the selected rows' loss (η).", low=0, high=1)
    rho_start: float = option(0.2, "Initial fraction of each class to select.", low=0, high=1)
    rho_end: float = option(0.6, "Final fraction of each class to select.", low=0, high=1)
    ramp: int = option(50, "Epochs over which η and the selected fraction rise.", low=1)
    threshold: float = option(0.99, "Confidence above which a row is selected.", low=0, high=1)
    power: float = option(3.0, "Exponent of the predictions before transport.", above=0, high=3)
    queue: int = option(16384, "Queue length, capped at the row count.", low=1, high=2**20)
    estimation: int = option(100, "Initial epochs that use estimation_rate.", low=0)
    estimation_rate: float = option(0.1, "Initial update rate of the prior (g).", low=0, high=1)
    prior_rate: float = option(0.01, "Later update rate of the prior (g).", low=0, high=1)
    alpha: float = option(4.0, "α of MixUp's Beta(α, α) distribution.", low=1e-6, high=10**6)


SOLAR = make_replayable_spec(
    name="solar",
    summary="Optimal transport fits the labels to an estimated class prior.",
    setting="long-tailed classes",
    target="wsl_baselines.solar:SoLar",
    options=SolarOptions,
    presets=(
        make_paper_preset(lr=0.01, batch_size=256),
        Preset(
            prefix_keys("solar", rho_end=0.5, estimation=20, estimation_rate=0.05),
            "paper",
            dataset="cifar100",
        ),
        Preset(prefix_keys("solar", ramp=Share(0.5), estimation=Share(0.5), queue=1024), "quick"),
    ),
    # PLENCH does not include SoLar, so these ranges are this project's.
    space={"solar.weight": (0.5, 0.9), "solar.rho_end": (0.5, 0.6, 0.8)},
    citation="Wang et al., SoLar: Sinkhorn Label Refinery for Imbalanced Partial-Label Learning, "
    "NeurIPS 2022",
)

SPECS = (SOLAR,)
