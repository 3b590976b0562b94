"""Built-in datasets, readers of user files, and generators of candidate sets."""

import os

from wsl_core import CandidatesSpec, DatasetSpec, Preset, as_path, hookimpl
from wsl_datasets.catalog import CIFAR10N_URL, IMAGE_DATASETS, REAL_WORLD_DATASETS
from wsl_datasets.options import (
    CoarseOptions,
    ComplementaryOptions,
    LongTailOptions,
    NoisyOptions,
    SemiOptions,
    TableOptions,
)


def _is_path_or_hub_name(name: str) -> bool:
    return name.startswith("hf:") or os.path.exists(as_path(name))  # noqa: PTH110 (Path.exists can raise.)


@hookimpl
def wsl_datasets() -> list[DatasetSpec]:
    return [
        DatasetSpec(
            name="digits",
            summary="1,797 handwritten digits, 8×8 grayscale. Needs no download.",
            target="wsl_datasets.digits:load_dataset",
            citation="Alpaydin and Kaynak 1998, as shipped with scikit-learn",
        ),
        *(
            DatasetSpec(
                name=name,
                summary=entry.summary,
                target="wsl_datasets.benchmark_datasets:load_image_dataset",
                citation=f"{entry.authors}; Hugging Face Hub: {entry.repository}",
            )
            for name, entry in IMAGE_DATASETS.items()
        ),
        DatasetSpec(
            name="cifar10n",
            summary="CIFAR-10 with real candidate sets: the union of three annotators' labels.",
            target="wsl_datasets.cifar10n:load_dataset",
            citation=f"Wei et al. 2022; CC BY-NC 4.0, from {CIFAR10N_URL}",
        ),
        *(
            DatasetSpec(
                name=name,
                summary=entry.summary,
                target="wsl_datasets.benchmark_datasets:load_real_world_dataset",
                presets=(Preset({"test": 0.1, "validation": 0.1}),),  # PLENCH's 81 / 9 / 10.
                citation=f"{entry.file}, for academic use, from {entry.url}",
            )
            for name, entry in REAL_WORLD_DATASETS.items()
        ),
        DatasetSpec(
            name="table",
            summary="Your own data, by path: a table, directory, .mat, .npz, or hf:owner/name.",
            target="wsl_datasets.files:load_dataset",
            rows="wsl_datasets.files:load_rows",
            records="wsl_datasets.review:read_records",
            verified="wsl_datasets.review:add_verified_labels",
            options=TableOptions,
            remembered=("id", "image", "decimal", "types"),
            accepts=_is_path_or_hub_name,
        ),
    ]


@hookimpl
def wsl_candidates() -> list[CandidatesSpec]:
    return [
        CandidatesSpec(
            name="flip",
            summary="Each wrong label becomes a candidate with probability q.",
            target="wsl_datasets.generators:generate_flip_sets",
        ),
        CandidatesSpec(
            name="hierarchical",
            summary="As flip, but only within the true label's superclass.",
            target="wsl_datasets.generators:generate_hierarchical_sets",
            q_means="the probability that each wrong label of the same superclass is a candidate",
        ),
        CandidatesSpec(
            name="instance",
            summary="As flip, but favoring the labels that a model confuses for that row.",
            target="wsl_datasets.instance:generate_instance_dependent_sets",
            q_means="the mean probability of a wrong label, before each is capped at 1",
            takes_rows=True,
            citation="Xu et al. 2021",
        ),
        CandidatesSpec(
            name="noisy",
            summary="As flip, but some sets lack the true label.",
            target="wsl_datasets.generators:generate_noisy_sets",
            options=NoisyOptions,
        ),
        CandidatesSpec(
            name="longtail",
            summary="As flip, with training rows dropped so that class sizes fall exponentially.",
            target="wsl_datasets.generators:generate_longtail_sets",
            options=LongTailOptions,
            takes_rows=True,
            citation="Wang et al. 2022 (SoLar)",
        ),
        CandidatesSpec(
            name="uniform",
            summary="Any set with the true label, all equally likely, but never the full one.",
            target="wsl_datasets.generators:generate_uniform_sets",
            takes_q=False,
            citation="Feng et al. 2020",
        ),
        CandidatesSpec(
            name="complementary",
            summary="Complementary labels: every class except a wrong one.",
            target="wsl_datasets.generators:generate_complementary_sets",
            options=ComplementaryOptions,
            takes_q=False,
            citation="Ishida et al. 2017",
        ),
        CandidatesSpec(
            name="semi",
            summary="Semi-supervised: a few rows have their true label, the rest every class.",
            target="wsl_datasets.generators:generate_semi_sets",
            options=SemiOptions,
            takes_q=False,
            takes_rows=True,
        ),
        CandidatesSpec(
            name="coarse",
            summary="Coarse labels only: every class of the true label's superclass.",
            target="wsl_datasets.generators:generate_coarse_sets",
            options=CoarseOptions,
            takes_q=False,
        ),
        CandidatesSpec(
            name="annotators",
            summary="The union of the columns named by --set 'table.annotators=ann|bob|cy'.",
            target="wsl_datasets.generators:generate_annotators_sets",
            takes_q=False,
            starts_from="sets",
        ),
        CandidatesSpec(
            name="singleton",
            summary="The true label alone: ordinary supervised learning.",
            target="wsl_datasets.generators:generate_singleton_sets",
            takes_q=False,
        ),
    ]
