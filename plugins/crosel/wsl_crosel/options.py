"""CroSel's options. The defaults are the paper's, and each of its ablations has an option."""

from dataclasses import dataclass
from typing import Literal

from wsl_core import option


@dataclass(frozen=True)
class CrossOptions:
    history: int = option(3, "Predictions per row in a memory bank (t).", low=1, high=100)
    threshold: float = option(0.9, "Mean confidence that a label must exceed (γ).", low=0, high=1)
    candidate: bool = option(True, "Require the label to be a candidate (β₁).")
    stable: bool = option(True, "Require all predictions in the bank to agree (β₂).")
    confident: bool = option(True, "Require the mean confidence to exceed the threshold (β₃).")
    peers: int = option(2, "Number of networks. A single one selects for itself.", low=1, high=8)
    confidence: Literal["all", "candidates"] = option(
        "all", "Normalize the confidence over all classes, or over the candidates only."
    )
    keep_unselected: bool = option(
        False, "Train on unselected rows too, with their candidate sets."
    )
    bank: Literal["pass", "steps"] = option(
        "pass",
        "Fill the banks by a forward pass over the unaugmented rows, or from the training steps.",
        identifies="if changed",
    )
    targets: Literal["sets", "soft"] = option(
        "sets",
        "With keep_unselected, an unselected row's target: its set, or the peer's predictions.",
        identifies="if changed",
    )
    probe: bool = option(
        False,
        "Initialize soft targets from a leave-one-out linear model of image patches.",
        identifies="if changed",
    )
    target_rate: float = option(
        0.5,
        "Weight of the newest prediction in soft targets, reached halfway through the run.",
        low=0,
        high=1,
        identifies="if changed",
    )
    temperature: float = option(
        0.5,
        "Final temperature of soft targets. The initial one is 1.",
        low=0.01,
        high=100,
        identifies="if changed",
    )
    balance: float = option(
        0.8,
        "Strength with which soft targets are balanced toward the estimated class proportions.",
        low=0,
        high=1,
        identifies="if changed",
    )


@dataclass(frozen=True)
class CoMixOptions:
    weight: float = option(1.0, "Weight of the consistency loss (λ_cr).", low=0, high=10**9)
    dynamic: bool = option(True, "Scale the weight by the unselected fraction, 1 − r_s.")
    temperature: float = option(0.5, "Target temperature; below 1 it sharpens (T).", low=0.001)
    mixup: bool = option(True, "Apply MixUp to the inputs and their targets.")
    alpha: float = option(0.75, "α of MixUp's Beta(α, α) distribution.", low=1e-6, high=10**6)
    scope: Literal["all", "unselected"] = option("all", "The rows that co-mix samples from.")
    batch_share: float = option(1.0, "Batch size, as a multiple of the main one.", above=0, high=16)
