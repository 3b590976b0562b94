"""The `crossfit` learner, and `auto`, which chooses between it and CroSel."""

from wsl_core import DatasetStats, LearnerSpec, hookimpl
from wsl_crossfit.limits import find_size_error


@hookimpl
def wsl_learners() -> list[LearnerSpec]:
    references = {
        "target": "wsl_crossfit.learner:CrossfitLearner",
        "predictor": "wsl_crossfit.learner:CrossfitPredictor",
    }
    return [
        LearnerSpec(
            name="auto",
            summary="The default: crosel on images trained from scratch, and otherwise crossfit.",
            delegate=choose_method,
            **references,  # type: ignore[arg-type]
        ),
        LearnerSpec(
            name="crossfit",
            summary="Predicts each row out of sample, and learns how the candidate sets arise.",
            refits=True,
            **references,  # type: ignore[arg-type]
        ),
    ]


def choose_method(stats: DatasetStats, neural_key: str | None) -> tuple[str, str]:
    """Return the method for `auto`, and the reason. `neural_key` is a neural-only user setting."""
    if neural_key:
        return "crosel", f"{neural_key} applies to neural algorithms only"
    if stats.inputs in ("images", "fine-tuned images"):
        return "crosel", "these images need a trained network"
    if error := find_size_error(stats.row_count, stats.class_count):
        return "crosel", error
    inputs = "the pixels of tiny images" if stats.inputs == "tiny images" else stats.inputs
    return "crossfit", f"it can predict every row out of sample from {inputs}"
