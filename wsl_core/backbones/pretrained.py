"""A timm model with its pretrained weights and its own preprocessing."""

import json
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from wsl_core.backbones import timm_names
from wsl_core.backbones.options import PretrainedOptions
from wsl_core.backbones.timm_models import validate_image_sample
from wsl_core.errors import InputError
from wsl_core.state_keys import pin_state_keys


def build_pretrained(name: str, sample: Tensor, options: PretrainedOptions) -> nn.Module:
    """Build the timm model `name` with its weights from the Hugging Face Hub."""
    return PretrainedBackbone(name, sample, options, download=True)


def build_without_weights(name: str, sample: Tensor, options: PretrainedOptions) -> nn.Module:
    """Build the architecture only, for weights that are loaded from a run directory."""
    return PretrainedBackbone(name, sample, options, download=False)


class PretrainedBackbone(nn.Module):
    """Maps (B, C, H, W) images in [0, 1], of any resolution, to (B, d) features."""

    def __init__(self, name: str, sample: Tensor, options: PretrainedOptions, download: bool):
        super().__init__()
        definition = json.loads(options.definition) if options.definition else None
        timm_names.validate_registry_name(definition["architecture"] if definition else name)
        validate_image_sample(name, sample)
        config = timm_names.get_pretrained_config(name, options.definition)
        if config is None or not (definition or config.has_weights):
            alternatives = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")[:5])
            hint = f" Try {alternatives}." if alternatives else ""
            raise InputError(f"timm has no pretrained weights for backbone={name}.{hint}")
        self.crop_size = options.size
        self.resize_size = max(options.size, int(options.size / config.crop_pct))
        self.crop_mode = options.crop_mode
        if self.crop_mode == "auto":
            self.crop_mode = "border" if config.crop_mode == "border" else "squash"
        self.interpolation = "bilinear" if config.interpolation == "bilinear" else "bicubic"
        self.mean = nn.Buffer(torch.tensor(config.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(config.std).view(-1, 1, 1))
        pin_state_keys(self, std="deviation")
        kwargs: dict[str, Any] = {"num_classes": 0}
        if config.fixed_input_size:
            kwargs["img_size"] = options.size
        source = name
        if definition and not download:
            source, kwargs = definition["architecture"], definition["arguments"] | kwargs
        try:
            if download and config.hf_hub_id:
                timm_names.check_hub_connection(config.hf_hub_id)
            # The explicit checkpoint_path keeps a stored definition from naming a file to load.
            self.model: Any = timm.create_model(source, download, checkpoint_path=None, **kwargs)
        except SafetensorError as error:
            if name.startswith(timm_names.LOCAL_PREFIX):
                raise InputError(f"The weights of {name} are corrupt.") from error
            repo_id = config.hf_hub_id or name.removeprefix(timm_names.HUB_PREFIX)
            raise InputError(
                f"The cached weights of {name} are corrupt. Delete "
                f"{timm_names.get_cache_directory(repo_id)} to download them again."
            ) from error
        except Exception as error:  # huggingface_hub propagates its HTTP client's exceptions.
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            origin = "" if definition else " from the Hugging Face Hub"
            raise InputError(
                f"Cannot load {name} with its weights{origin}: {cause}. "
                "--backbone convnet trains without pretrained weights."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        """Return pooled features, with a transformer's max-pooled patch tokens appended."""
        features = self.model.forward_features(self.preprocess_images(images))
        pooled: Tensor = self.model.forward_head(features, pre_logits=True)
        if not isinstance(features, Tensor) or features.ndim != 3:  # Some models return a list.
            return pooled
        # A transformer's class token can miss a small object that its patch tokens capture.
        patch_tokens = features[:, getattr(self.model, "num_prefix_tokens", 0) :]
        return torch.cat([pooled, patch_tokens.amax(1)], 1)

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Resize `images` to a square by `crop_mode`, and normalize them.

        A square image, and any image in the mode "center", gets timm's evaluation transform.
        """
        sides, size = images.shape[2:], self.crop_size
        if self.crop_mode == "center" or sides[0] == sides[1]:
            shape = [round(side * (self.resize_size / min(sides))) for side in sides]
        elif self.crop_mode == "border":
            shape = [max(1, round(side * size / max(sides))) for side in sides]
        else:
            shape = [size, size]
        if shape != list(sides):
            images = F.interpolate(images, shape, mode=self.interpolation, antialias=True)
            images = images.clamp(0, 1)
        top, left = (max(0, round((side - size) / 2)) for side in shape)
        # Broadcasting expands a grayscale image to three channels.
        images = (images[..., top : top + size, left : left + size] - self.mean) / self.std
        if min(shape) >= size:
            return images
        rows, columns = size - shape[0], size - shape[1]
        return F.pad(images, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
