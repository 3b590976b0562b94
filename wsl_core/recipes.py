"""The built-in recipes: training settings that all algorithms share, for fair comparisons."""

from wsl_core.plugins.hooks import hookimpl
from wsl_core.plugins.options import Share
from wsl_core.plugins.specs import DatasetStats, InputType, RecipeSpec


@hookimpl
def wsl_recipes() -> list[RecipeSpec]:
    return [
        RecipeSpec(
            name="quick",
            summary="The best accuracy in minutes on a CPU.",
            target=f"{__name__}:build_quick_settings",
        ),
        RecipeSpec(
            name="fast",
            summary="A larger network and more epochs than quick, for minutes on a GPU.",
            target=f"{__name__}:build_fast_settings",
            extends="quick",
        ),
        RecipeSpec(
            name="paper",
            summary="The CroSel paper's settings: WRN-34-10 and 200 epochs of SGD.",
            target=f"{__name__}:build_paper_settings",
        ),
    ]


def build_paper_settings(stats: DatasetStats, options: object) -> dict[str, object]:
    """Return the few settings that the defaults of `TrainingConfig` do not already give."""
    backbone = {"backbone": "mlp", "preprocessing": "plain"} if stats.inputs == "features" else {}
    return {"warmup": Share(0.05), "mirror_test": False, **backbone}


def build_quick_settings(stats: DatasetStats, options: object) -> dict[str, object]:
    def count_epochs(example_count: int, minimum: int, maximum: int) -> int:
        """Return the epochs that process `example_count` examples, clamped to the bounds."""
        return min(max(round(example_count / stats.row_count), minimum), maximum)

    is_large = stats.row_count >= 5000
    adam = {"optimizer": "adam", "lr": 3e-3}
    muon = {"backbone": "convnet", "optimizer": "muon", "lr": 0.1, "momentum": 0.6}
    views = {"shift": 0.0625, "strong_view": "light"}
    settings: dict[InputType, dict[str, object]] = {
        "images": {
            **muon,
            **views,
            "epochs": max(count_epochs(160_000, 12, 40), count_epochs(1_300_000, 12, 26)),
            "bias_lr": 50,
            "average_flips": True,
            "score_every": Share(0.15),
            "batch_size": 256 if is_large else 64,
        },
        "tiny images": {
            **muon,
            "epochs": count_epochs(43_000, 12, 30),
            "lr": 0.6,  # A 1×1 feature map gives small activations, so the head needs a high lr.
            "backbone_lr": 0.3,
            "shift": 0,
            "strong_view": "wobble",
        },
        "fine-tuned images": {**adam, **views, "epochs": 5, "batch_size": 32, "backbone_lr": 0.03},
        "frozen features": {
            **adam,
            "epochs": count_epochs(100_000, 10, 25),
            "lr": 1e-3,
            "batch_size": 256 if is_large else 64,
        },
        "features": {
            **adam,
            "backbone": "mlp",
            "mlp.dropout": 0.5,
            "epochs": count_epochs(400_000, 10, 150),
            "batch_size": 1024 if stats.row_count >= 100_000 else 128,
        },
    }
    return {"warmup": Share(0.4), "schedule": "linear", "batch_size": 128} | settings[stats.inputs]


def build_fast_settings(stats: DatasetStats, options: object) -> dict[str, object]:
    """Scale `quick` up for images trained from scratch; other inputs gain nothing from it."""
    if stats.inputs != "images":
        return build_quick_settings(stats, options)
    return build_quick_settings(stats, options) | {
        "convnet.width": 128,
        "convnet.depth": 3,
        "convnet.top": 4,
        "epochs": 120,
        "warmup": Share(0.2),
        "batch_size": 512 if stats.row_count >= 5000 else 64,
        "backbone_lr": 0.5,
        "shift": 0.125,
        "main_view": "cutout",
        "strong_view": "randaugment",
        "score_every": Share(0.05),
    }
