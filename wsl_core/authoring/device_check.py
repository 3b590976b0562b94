"""The `device` check: no operation may combine CPU and GPU tensors."""

from wsl_core.authoring.check_context import CheckContext
from wsl_core.authoring.device_tracking import TRACKED_DEVICE, track_devices
from wsl_core.experiment.pipeline import Pipeline


def check_device_placement(context: CheckContext) -> str:
    """Train on a mock GPU, which raises DeviceMismatchError where CUDA would raise an error."""
    algorithm = Pipeline(context.create_small_plan()).engine.peers[0].algorithm
    last_start_epoch = max([0, *algorithm.late_parts().values()])
    plan = context.create_small_plan(TRACKED_DEVICE, epochs=last_start_epoch + context.epoch_count)
    with track_devices():
        engine = Pipeline(plan).engine
        # Skip ahead to the start of each late phase, which a short run would never reach.
        for start_epoch in sorted({0, *engine.peers[0].algorithm.late_parts().values()}):
            engine.epoch = max(engine.epoch, start_epoch)
            while engine.epoch < min(start_epoch + context.epoch_count, engine.training.epochs):
                engine.train_epoch()
    return "No operation would mix CPU and GPU tensors."
