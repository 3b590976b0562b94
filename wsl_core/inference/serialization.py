"""Converts a `Model` to and from `model.safetensors`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from wsl_core.backbones import PRETRAINED, PRETRAINED_EMPTY
from wsl_core.config.components import resolve_backbones
from wsl_core.config.run_config import Component
from wsl_core.config.schema import TrainingConfig
from wsl_core.encoders.base import Encoder, IdentityEncoder
from wsl_core.encoders.pretrained import BackboneEncoder
from wsl_core.encoders.tabular import ColumnEncoding, TabularEncoder
from wsl_core.errors import InputError
from wsl_core.inference.model import Model
from wsl_core.learners.base import Predictor
from wsl_core.learners.neural.predictor import NeuralPredictor
from wsl_core.plugins.options import parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import BackboneSpec, LearnerSpec
from wsl_core.storage.checksums import read_verified
from wsl_core.storage.run_directory import RunDirectory

PREDICTOR_PREFIX = "predictor."
PREDICTOR_METADATA_KEY = "predictor_metadata"
TEMPERATURE_KEY = "temperature"
"""In the metadata of the file's header, unless the temperature is 1."""


def serialize_model(model: Model) -> bytes:
    """Serialize the weights, the temperature, and a non-neural predictor's arrays and JSON."""
    tensors = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    if not isinstance(model.predictor, NeuralPredictor):
        arrays, metadata = model.predictor.get_state()
        arrays = {PREDICTOR_PREFIX + name: array for name, array in arrays.items()}
        arrays[PREDICTOR_METADATA_KEY] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        tensors |= {
            key: torch.from_numpy(np.array(value, order="C")) for key, value in arrays.items()
        }
    header = None if model.temperature == 1 else {TEMPERATURE_KEY: repr(model.temperature)}
    return safetensors.torch.save(tensors, header)


def load_model(run: str | PathLike[str], *, bfloat16: bool = False) -> Model:
    """Load a finished run's model, with no network access and no training data.

    A neural model needs no algorithm plugin. A learner's model needs its plugin to be installed.

    Args:
        run: The run directory, or its `Result`.
        bfloat16: Whether the backbone computes in bfloat16.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        InputError: `run` is not a finished run, or one of its files is corrupt.
    """
    directory = RunDirectory.open_finished(run)
    metadata, content = directory.read_metadata(), read_verified(directory.model_path)
    try:
        with torch.random.fork_rng([]):
            model = _build_model(metadata, safetensors.torch.load(content), bfloat16)
        model.temperature = _read_temperature(directory.model_path)
    except (KeyError, RuntimeError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{directory.model_path} is corrupt, or does not match its config.json."
        ) from error
    return model.eval()


def _read_temperature(path: Path) -> float:
    """Return the temperature in the header of the model file at `path`, or 1 if it has none."""
    with safetensors.safe_open(path, "pt") as file:
        return float((file.metadata() or {}).get(TEMPERATURE_KEY, 1))


def _build_model(metadata: Mapping[str, Any], tensors: dict[str, Tensor], bfloat16: bool) -> Model:
    """Rebuild the encoder and the predictor that `metadata` describes, and load `tensors`."""
    settings, data = metadata["settings"], metadata["data"]
    classes, shape = tuple(data["classes"]), tuple(data["shape"])
    training = parse_options(TrainingConfig, settings)
    backbone, frozen_backbone = resolve_backbones(training, settings)
    image_sample = torch.zeros(2, *shape[-1:], *shape[:-1])
    encoder: Encoder = IdentityEncoder()
    if frozen_backbone:
        build = _skip_download(frozen_backbone).spec.load()
        module = build(frozen_backbone.name, image_sample, frozen_backbone.options)
        encoder = BackboneEncoder(module, bfloat16)
    elif data["columns"]:
        encoder = TabularEncoder(msgspec.convert(data["columns"], list[ColumnEncoding]))
        feature_count = len(tensors.get("networks.0.mean", range(encoder.feature_count)))
        if (shape, feature_count) != ((len(encoder.encodings),), encoder.feature_count):
            raise RuntimeError("The columns encode other features than the weights expect.")
    if "learner" in metadata:
        predictor = _pop_predictor(metadata["learner"], tensors)
    else:
        predictor = NeuralPredictor.allocate(
            tensors,
            _skip_download(backbone),
            image_sample,
            len(classes),
            bfloat16=bfloat16,
            averages_flips=training.averages_flips,
        )
    model = Model(encoder, predictor, classes, shape, settings, data["schema"])
    model.load_state_dict(tensors)
    return model


def _pop_predictor(learner_name: str, tensors: dict[str, Tensor]) -> Predictor:
    """Remove a non-neural predictor's entries from `tensors`, and rebuild the predictor."""
    spec = get_registry().find_spec(LearnerSpec, learner_name)
    metadata = json.loads(tensors.pop(PREDICTOR_METADATA_KEY).numpy().tobytes())
    keys = [key for key in tensors if key.startswith(PREDICTOR_PREFIX)]
    arrays = {key.removeprefix(PREDICTOR_PREFIX): tensors.pop(key).numpy() for key in keys}
    predictor: Predictor = spec.import_object(spec.predictor).from_state(arrays, metadata)
    return predictor


def _skip_download(backbone: Component[BackboneSpec]) -> Component[BackboneSpec]:
    """Replace a pretrained backbone by its empty variant, since the run has its own weights."""
    return replace(backbone, spec=PRETRAINED_EMPTY) if backbone.spec is PRETRAINED else backbone
