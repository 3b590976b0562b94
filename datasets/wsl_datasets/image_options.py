"""The table options that control image decoding."""

from dataclasses import dataclass
from typing import Literal

from wsl_core import option

ResizeMode = Literal["pad", "stretch", "crop"]


@dataclass(frozen=True)
class ImageOptions:
    size: int = option(
        224, "The largest side of a stored image; a larger timm.size raises it.", low=8, high=1024
    )
    # The dataset's fingerprint covers the effect of the following, so the run's hash omits them.
    resize: ResizeMode = option(
        "pad", "How images of different aspect ratios get one shape.", identifies="never"
    )
    pixel_range: Literal["auto", "full"] = option(
        "auto",
        "The range of 16-bit and 32-bit pixels: that of the training images, or 0 to 65535.",
        identifies="never",
    )
    class_level: int | None = option(
        None,
        "The depth of the class directories, not counting split directories.",
        low=1,
        identifies="never",
    )
