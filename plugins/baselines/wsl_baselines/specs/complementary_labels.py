"""Algorithms that treat the non-candidates as complementary labels."""

from functools import partial

from wsl_baselines.specs.common import (
    PAPER_ADAM_PRESET,
    SLOW_LOSS_PRESETS,
    make_image_preset,
    make_replayable_spec,
    make_tiny_image_preset,
)
from wsl_baselines.specs.partial_labels import GceOptions

MCL_CITATION = "Feng et al., Learning with Multiple Complementary Labels, ICML 2020"
SCL_CITATION = (
    "Chou et al., Unbiased Risk Estimators Can Mislead: A Case Study of Learning with "
    "Complementary Labels, ICML 2020"
)
NON_NEGATIVE_CITATION = (
    "Ishida et al., Complementary-Label Learning for Arbitrary Losses and Models, ICML 2019"
)

_make_spec = partial(make_replayable_spec, setting="complementary labels")

SPECS = (
    _make_spec(
        name="exp",
        summary="An exponential loss on the candidates' total probability.",
        target="wsl_baselines.mcl:Exp",
        presets=SLOW_LOSS_PRESETS,
        citation=MCL_CITATION,
    ),
    _make_spec(
        name="mcl_log",
        summary="CC, weighted inversely to a row's non-candidate count.",
        target="wsl_baselines.mcl:MclLog",
        presets=(PAPER_ADAM_PRESET,),
        citation=MCL_CITATION,
    ),
    _make_spec(
        name="mcl_gce",
        summary="An unbiased estimate of generalized cross-entropy.",
        target="wsl_baselines.mcl:MclGce",
        options=GceOptions,
        presets=(PAPER_ADAM_PRESET,),
        citation=MCL_CITATION,
    ),
    _make_spec(
        name="mcl_mse",
        summary="An unbiased estimate of the squared error.",
        target="wsl_baselines.mcl:MclMse",
        presets=(PAPER_ADAM_PRESET,),
        citation=MCL_CITATION,
    ),
    _make_spec(
        name="pc",
        summary="Compares each non-candidate with every other class.",
        target="wsl_baselines.complementary:PC",
        presets=(*SLOW_LOSS_PRESETS, make_tiny_image_preset({"lr": 0.003})),
        citation="Ishida et al., Learning from Complementary Labels, NeurIPS 2017",
    ),
    _make_spec(
        name="forward",
        summary="Cross-entropy through a uniform transition matrix.",
        target="wsl_baselines.complementary:Forward",
        presets=SLOW_LOSS_PRESETS,
        citation="Yu et al., Learning with Biased Complementary Labels, ECCV 2018",
    ),
    _make_spec(
        name="scl_nl",
        summary="A logarithmic loss on each non-candidate's probability.",
        target="wsl_baselines.complementary:SclNl",
        presets=SLOW_LOSS_PRESETS,
        citation=SCL_CITATION,
    ),
    _make_spec(
        name="scl_exp",
        summary="An exponential loss on each non-candidate's probability.",
        target="wsl_baselines.complementary:SclExp",
        presets=SLOW_LOSS_PRESETS,
        citation=SCL_CITATION,
    ),
    _make_spec(
        name="l_w",
        summary="Predicts the non-candidates, with a weighted loss.",
        target="wsl_baselines.complementary:LW",
        presets=SLOW_LOSS_PRESETS,
        citation="Gao and Zhang, Discriminative Complementary-Label Learning with Weighted Loss, "
        "ICML 2021",
    ),
    _make_spec(
        name="op_w",
        summary="A weighted loss that ranks the non-candidates last.",
        target="wsl_baselines.complementary:OpW",
        presets=(PAPER_ADAM_PRESET,),
        citation="Liu et al., Consistent Complementary-Label Learning via Order-Preserving "
        "Losses, AISTATS 2023",
    ),
    _make_spec(
        name="nn",
        summary="An unbiased risk for each class, clamped at zero.",
        target="wsl_baselines.non_negative:NN",
        presets=SLOW_LOSS_PRESETS,
        citation=NON_NEGATIVE_CITATION,
    ),
    _make_spec(
        name="ga",
        summary="NN's risks, with gradient ascent on the negative ones.",
        target="wsl_baselines.non_negative:GA",
        # A class's risk is noisy in a small batch, and each negative one causes an ascent step.
        presets=(
            PAPER_ADAM_PRESET,
            make_image_preset(
                {"optimizer": "adam", "lr": 0.003, "momentum": 0.9, "batch_size": 512}
            ),
            make_tiny_image_preset({"lr": 0.003, "backbone_lr": 10, "batch_size": 256}),
        ),
        citation=NON_NEGATIVE_CITATION,
    ),
)
