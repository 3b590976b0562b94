"""Algorithms for partial labels in general, and the fully supervised upper bound."""

from dataclasses import dataclass

from wsl_baselines.specs.common import (
    AUTOAUGMENT_PRESETS,
    EMBEDDING_SIZES,
    PAPER_ADAM_PRESET,
    QUEUE_LENGTHS,
    SLOW_LOSS_PRESETS,
    make_image_preset,
    make_paper_preset,
    make_replayable_spec,
    make_tiny_image_preset,
    prefix_keys,
)
from wsl_core import Preset, Share, Space, option

CC = make_replayable_spec(
    name="cc",
    summary="Maximizes the total probability of the candidates.",
    target="wsl_baselines.cc:CC",
    presets=(make_image_preset({"batch_size": 128}), Preset({"batch_size": 256}, "fast", "images")),
    citation="Feng et al., Provably Consistent Partial-Label Learning, NeurIPS 2020",
)

RC = make_replayable_spec(
    name="rc",
    summary="PRODEN, with weights from a forward pass after the step.",
    target="wsl_baselines.rc:RC",
    presets=(PAPER_ADAM_PRESET, make_image_preset({"lr": 0.6, "backbone_lr": 0.2})),
    citation=CC.citation,
)

PRODEN = make_replayable_spec(
    name="proden",
    summary="Weights the candidates by the network's previous prediction.",
    target="wsl_baselines.proden:Proden",
    presets=(
        make_paper_preset(lr=0.05, batch_size=256, schedule="constant"),
        make_image_preset({"lr": 0.6, "backbone_lr": 0.2}),
    ),
    citation="Lv et al., Progressive Identification of True Labels for Partial-Label Learning, "
    "ICML 2020",
)

CAVL = make_replayable_spec(
    name="cavl",
    summary="Trains on the candidate with the highest activation value.",
    target="wsl_baselines.rc:CAVL",
    presets=(*SLOW_LOSS_PRESETS, make_paper_preset(batch_size=64)),
    citation="Zhang et al., Exploiting Class Activation Value for Partial-Label Learning, "
    "ICLR 2022",
)


@dataclass(frozen=True)
class LwsOptions:
    beta: float = option(1.0, "Weight of the loss on non-candidates (β).", low=0)


LWS = make_replayable_spec(
    name="lws",
    summary="A weighted sigmoid loss on candidates and non-candidates.",
    target="wsl_baselines.lws:LWS",
    options=LwsOptions,
    presets=(
        make_paper_preset(lr=0.05, batch_size=256, schedule="exponential"),
        make_tiny_image_preset({"lr": 3, "backbone_lr": 0.1}),
        Preset({"lws.beta": 2}, "plench"),
    ),
    space={"lws.beta": (1.0, 2.0)},
    citation="Wen et al., Leveraged Weighted Loss for Partial Label Learning, ICML 2021",
)

LWC = make_replayable_spec(
    name="lwc",
    summary="LWS with cross-entropy instead of the sigmoid loss.",
    target="wsl_baselines.lws:LWC",
    options=LwsOptions,
    presets=(
        make_paper_preset(lr=0.01, batch_size=256, schedule="exponential"),
        make_image_preset({"lr": 0.2}),
        make_tiny_image_preset({"lr": 1, "backbone_lr": 0.2, "lwc.beta": 2}),
    ),
    space={"lwc.beta": (1.0, 2.0)},
    citation=LWS.citation,
)

ABS_MAE = make_replayable_spec(
    name="abs_mae",
    summary="The absolute error, averaged over the candidates.",
    target="wsl_baselines.average:AbsMae",
    presets=SLOW_LOSS_PRESETS,
    citation="Lv et al., On the Robustness of Average Losses for Partial-Label Learning, "
    "TPAMI 2024",
)


@dataclass(frozen=True)
class GceOptions:
    exponent: float = option(0.7, "Near 0 gives cross-entropy; 1 gives MAE (a).", low=0.001, high=1)


ABS_GCE = make_replayable_spec(
    name="abs_gce",
    summary="Generalized cross-entropy, averaged over the candidates.",
    target="wsl_baselines.average:AbsGce",
    options=GceOptions,
    presets=(PAPER_ADAM_PRESET,),
    citation=ABS_MAE.citation,
)


@dataclass(frozen=True)
class PicoOptions:
    weight: float = option(0.5, "Weight of the contrastive loss (λ).", low=0)
    temperature: float = option(0.07, "Temperature of the contrastive loss (τ).", low=0.001)
    embedding: int = option(128, "Embedding dimension.", low=1, high=8192)
    queue: int = option(8192, "Queue length, capped at the row count (Q).", low=1, high=2**20)
    key_momentum: float = option(0.999, "EMA momentum of the key network (m).", low=0, high=1)
    prototype_momentum: float = option(0.99, "EMA momentum of the prototypes (γ).", low=0, high=1)
    phi_start: float = option(0.95, "Initial EMA momentum of the targets (φ).", low=0, high=1)
    phi_end: float = option(0.8, "Final EMA momentum of the targets (φ).", low=0, high=1)


def make_pico_presets(algorithm: str) -> tuple[Preset, ...]:
    """Return the presets of PiCO, or of the `algorithm` that extends it."""
    return (
        Preset({"warmup": 1}),
        make_paper_preset(lr=0.01, batch_size=256, schedule="cosine", strong_view="resized"),
        # The authors' momenta suit runs of hundreds of epochs.
        Preset(prefix_keys(algorithm, phi_start=0.8, phi_end=0.5, weight=0.1), "quick"),
        Preset(
            prefix_keys(algorithm, key_momentum=0.9, prototype_momentum=0.9, queue=2048), "quick"
        ),
        make_image_preset({"lr": 0.4, "backbone_lr": 0.3}),
        make_image_preset(prefix_keys(algorithm, key_momentum=0.99, prototype_momentum=0.99)),
    )


def make_pico_space(algorithm: str) -> Space:
    """Return the search space of PiCO, or of the `algorithm` that extends it."""
    return {
        f"{algorithm}.embedding": EMBEDDING_SIZES,
        f"{algorithm}.queue": QUEUE_LENGTHS,
        f"{algorithm}.key_momentum": (0.9, 0.999),
        f"{algorithm}.prototype_momentum": (0.9, 0.99),
        f"{algorithm}.weight": (0.5, 1.0),
    }


PICO = make_replayable_spec(
    name="pico",
    summary="Contrastive embeddings, with pseudo-labels from prototypes.",
    target="wsl_baselines.pico:PiCO",
    options=PicoOptions,
    presets=make_pico_presets("pico"),
    space=make_pico_space("pico"),
    citation="Wang et al., PiCO: Contrastive Label Disambiguation for Partial Label Learning, "
    "ICLR 2022",
)


@dataclass(frozen=True)
class PapiOptions:
    weight: float = option(1.0, "Final weight of the alignment loss.", low=0, high=10**9)
    ramp: int = option(10, "Epochs over which the alignment loss's weight rises.", low=1)
    temperature: float = option(0.3, "Temperature of the prototype scores (τ).", low=0.001)
    embedding: int = option(128, "Embedding dimension.", low=1, high=8192)
    alpha: float = option(8.0, "α of MixUp's Beta(α, α) distribution.", low=1e-6, high=10**6)
    phi_start: float = option(0.95, "Initial EMA momentum of the targets (φ).", low=0, high=1)
    phi_end: float = option(0.8, "Final EMA momentum of the targets (φ).", low=0, high=1)
    gamma_start: float = option(0.9, "Initial EMA momentum of the prototypes (γ).", low=0, high=1)
    gamma_end: float = option(0.5, "Final EMA momentum of the prototypes (γ).", low=0, high=1)


PAPI = make_replayable_spec(
    name="papi",
    summary="Aligns prototype scores with the classifier, on mixed views.",
    target="wsl_baselines.papi:PaPi",
    options=PapiOptions,
    presets=(
        *AUTOAUGMENT_PRESETS,
        make_paper_preset(lr=0.05, batch_size=256, schedule="cosine"),
        Preset({"lr": 0.1}, "paper", dataset="cifar100"),
        Preset(prefix_keys("papi", phi_start=0.5, phi_end=0.2, ramp=Share(0.3)), "quick"),
    ),
    # PLENCH does not include PaPi, so these ranges are this project's.
    space={
        "papi.embedding": EMBEDDING_SIZES,
        "papi.weight": (0.5, 1.0, 2.0),
        "papi.temperature": (0.1, 0.3, 0.5),
    },
    citation="Xia et al., Towards Effective Visual Representations for Partial-Label Learning, "
    "CVPR 2023",
)


@dataclass(frozen=True)
class CrdpllOptions:
    weight: float = option(1.0, "Final weight of the consistency loss (λ).", low=0, high=10**9)
    ramp: float = option(0.5, "Fraction of the run over which that weight rises.", above=0, high=1)


CRDPLL = make_replayable_spec(
    name="crdpll",
    summary="Consistency among three views, and a loss on non-candidates.",
    target="wsl_baselines.crdpll:CRDPLL",
    options=CrdpllOptions,
    presets=(*AUTOAUGMENT_PRESETS, make_image_preset({"crdpll.weight": 0.3})),
    citation="Wu, Wang and Zhang, Revisiting Consistency Regularization for Deep Partial Label "
    "Learning, ICML 2022",
)

SUPERVISED = make_replayable_spec(
    name="supervised",
    summary="The upper bound: CC on sets that contain only the true label.",
    target=CC.target,
    presets=CC.presets,
    candidates="singleton",
)

SPECS = (CC, RC, PRODEN, CAVL, LWS, LWC, ABS_MAE, ABS_GCE, PICO, PAPI, CRDPLL, SUPERVISED)
