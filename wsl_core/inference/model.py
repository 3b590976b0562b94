"""A trained encoder and predictor, as a torch module."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor, nn

from wsl_core.data.dataset import Column, Rows, Split
from wsl_core.data.loading import is_frame, load_rows
from wsl_core.device import forward_with_autocast
from wsl_core.encoders.base import Encoder
from wsl_core.encoders.pretrained import BackboneEncoder
from wsl_core.encoders.tabular import TabularEncoder, make_default_columns
from wsl_core.errors import InputError
from wsl_core.learners.base import Predictor
from wsl_core.learners.neural.predictor import NeuralPredictor

log = logging.getLogger("wsl")


class Model(nn.Module):
    """A trained model, as `load_model` returns it.

    Attributes:
        classes: The class names, in the order of the outputs.
        shape: The shape of one input row: (H, W, C) for images, or (columns,) for a table.
        settings: The training run's settings, which include the reader's options.
        schema: The parsing rules that the reader inferred from the training data.
        temperature: The divisor of the logits, which calibrates a neural model's probabilities.
    """

    def __init__(
        self,
        encoder: Encoder,
        predictor: Predictor,
        classes: tuple[str, ...],
        shape: tuple[int, ...],
        settings: Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | None = None,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.settings, self.schema = dict(settings or {}), dict(schema or {})
        self.encoder, self.predictor, self.classes, self.shape = encoder, predictor, classes, shape
        # These two attribute names prefix the keys of model.safetensors.
        self.networks = predictor.networks if isinstance(predictor, NeuralPredictor) else None
        self.frozen = encoder.backbone if isinstance(encoder, BackboneEncoder) else None

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) images in [0, 1], or (B, d) encoded features, to (B, K) logits.

        The logits are divided by `temperature`. They are differentiable only for a neural model.
        """
        if isinstance(self.encoder, BackboneEncoder):
            x = forward_with_autocast(self.encoder.backbone, x, self.encoder.bfloat16)
        if isinstance(self.predictor, NeuralPredictor):
            return self.predictor.forward(x) / self.temperature
        inputs = (255 * x).round().byte().permute(0, 2, 3, 1) if x.ndim == 4 else x
        return (
            x.new_tensor(self.predictor.predict_logits(inputs.numpy(force=True))) / self.temperature
        )

    @property
    def columns(self) -> tuple[Column, ...] | None:
        """The input columns of a table model. An ignored column has an empty `categories`."""
        if not isinstance(self.encoder, TabularEncoder):
            return None
        encodings = self.encoder.encodings
        return tuple(Column(e.name, () if e.constant else e.categories) for e in encodings)

    def probabilities(self, inputs: Any, columns: tuple[Column, ...] | None = None) -> NDArray[Any]:
        """Predict class probabilities for raw inputs.

        Args:
            inputs: (N, H, W, C) uint8 images, or (N, d) numbers with NaN if missing. Or anything
                that `predict` reads: a path, a pandas or Polars data frame, or an Arrow table,
                whose columns are matched by name. Or a PIL image, or a list of PIL images or image
                paths, of any resolution.
            columns: For an array, the categories that the codes in categorical columns refer to.

        Returns:
            (N, K) float32 probabilities. A row that `predict` gives no label is NaN.

        Raises:
            InputError: The shape or the columns of `inputs` differ from the training data's.
        """
        rows = self._read_rows(inputs, columns)
        self.report_anomalies(rows)
        probabilities = self.compute_probabilities(rows.split.inputs[:], rows.columns)
        if rows.unusable is not None:
            probabilities[rows.unusable] = np.nan
        return probabilities

    def report_anomalies(self, rows: Rows) -> None:
        """Warn of the infinite values in `rows`, and of those far outside the training range."""
        if isinstance(self.encoder, TabularEncoder) and rows.split.inputs.shape[1:] == self.shape:
            for warning in self.encoder.describe_anomalies(rows.split.inputs, rows.columns):
                log.warning("%s", warning)

    def compute_probabilities(
        self, inputs: NDArray[Any], columns: tuple[Column, ...] | None
    ) -> NDArray[Any]:
        """Return the (N, K) probabilities of an array of raw inputs, with no warnings."""
        if inputs.shape[1:] != self.shape:
            raise InputError(f"The model takes rows of shape {self.shape}, not {inputs.shape[1:]}.")
        logits = self.predictor.predict_logits(self.encoder.encode(Split(inputs), columns))
        return (torch.as_tensor(logits, dtype=torch.float32) / self.temperature).softmax(1).numpy()

    def _read_rows(self, inputs: Any, columns: tuple[Column, ...] | None) -> Rows:
        """Pass anything but an array to the reader, with the training run's schema."""
        if isinstance(inputs, np.ndarray | Tensor):
            return Rows(Split(np.asarray(inputs)), columns)
        model_columns = self.columns
        names = [column.name for column in model_columns or ()]
        has_default_names = names == [column.name for column in make_default_columns(len(names))]
        if is_frame(inputs) and names and has_default_names and "columns" not in self.schema:
            return Rows(Split(np.asarray(inputs)))  # Trained on an array: match by position.
        if isinstance(inputs, Image | tuple):
            inputs = [inputs] if isinstance(inputs, Image) else list(inputs)
        return load_rows(inputs, self.shape, model_columns, {}, self.settings, self.schema)
