"""Decoding of one image to 8-bit pixels of a given shape."""

import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin

from wsl_datasets.image_options import ResizeMode

ImageSource = bytes | str | Image.Image
"""An image file's content, its path, or an opened image."""
Shape = tuple[int, ...]
ValueRange = tuple[float, float]

Image.init()
# Photo editors write XMP chunks above the default of 1 MB. The limit per file still applies.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
IMAGE_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "WEBP")
    if name in Image.OPEN
]
"""An allowlist: Pillow detects a format by content, and runs an external program for some."""
MAX_IMAGE_SIDE = 100_000
LARGE_IMAGE_PIXELS, LARGE_IMAGE_LOCK = 30 * 10**6, threading.Lock()
"""Larger images are decoded one at a time, so that memory does not grow with the core count."""
HIGH_DEPTH_MODES = ("F", "I", "I;16", "I;16B", "I;16L", "I;16N")
GRAYSCALE_MODES = ("1", "L", "LA", *HIGH_DEPTH_MODES)
EXIF_ORIENTATION = 0x0112
FULL_RANGE: ValueRange = (0, 2**16)
PADDING_COLOR = "gray"


class ImageError(Exception):
    """An image is unusable. The message completes the sentence "The image is …"."""


@dataclass(frozen=True)
class ImageRules:
    """The preprocessing that is stored with a model. The defaults are those of 0.2.0."""

    resize: ResizeMode = "crop"
    value_range: ValueRange | None = FULL_RANGE
    """The 16-bit or 32-bit values that map to 0 and 256. None if all images had 8 bits."""

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any]) -> Self:
        if not (stored := schema.get("images")):
            return cls()
        return cls(stored["resize"], stored["value_range"] and tuple(stored["value_range"]))


class ImageInfo(NamedTuple):
    size: tuple[int, ...]
    """(width, height) after EXIF rotation."""
    has_color: bool
    is_32_bit: bool
    value_range: ValueRange | None
    """The extreme values of a 16-bit or 32-bit image, without isolated outliers."""


def read_image_info(source: ImageSource) -> ImageInfo:
    """Read an image's header and, if it has more than 8 bits, measure its value range."""
    with _open_image(source) as image:
        is_rotated, value_range = False, None
        with suppress(Exception):  # Invalid EXIF data means no rotation.
            # getexif would decode a PNG to look for EXIF data.
            if "exif" in image.info:
                is_rotated = image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8)
        size = image.size[:: -1 if is_rotated else 1]
        if image.mode in HIGH_DEPTH_MODES:
            with _limit_concurrency(image):
                value_range = _measure_value_range(np.asarray(image))
        return ImageInfo(size, image.mode not in GRAYSCALE_MODES, _is_32_bit(image), value_range)


def decode_image(source: ImageSource, shape: Shape, rules: ImageRules) -> NDArray[np.uint8]:
    """Return (H, W, C) pixels: rotated by EXIF, scaled to 8 bits, on white, and resized."""
    height, width, channel_count = shape
    with _open_image(source) as image:
        if image.format == "PNG":
            with _open_image(source) as copy:
                copy.verify()  # Decoding skips the checksums of the pixel data.
        image.draft(None, (2 * max(shape),) * 2)  # A large JPEG decodes faster at a smaller size.
        with _limit_concurrency(image):
            image.load()
            _apply_exif_rotation(image)
            converted = _convert_mode(image, "RGB" if channel_count == 3 else "L", rules)
            return np.asarray(_resize_image(converted, width, height, rules.resize)).reshape(shape)


def scale_size(size: tuple[int, ...], long_side: float) -> tuple[int, ...]:
    """Scale (width, height) so that the larger of the two is `long_side`."""
    return tuple(max(1, round(side * long_side / max(size))) for side in size)


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Yield an image that may be modified, and convert any failure to an `ImageError`."""
    if isinstance(source, str) and not os.path.isfile(source):  # noqa: PTH113 (Path.is_file can raise.)
        raise ImageError("missing")
    try:
        if isinstance(source, Image.Image):
            yield source.copy()
            return
        # Given a path, Pillow memory-maps raw pixels, and misorders those of a rotated TIFF.
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            image = Image.open(file, formats=IMAGE_FORMATS)
            if max(image.size) > MAX_IMAGE_SIDE:  # Each scanline has a fixed memory overhead.
                raise Image.DecompressionBombError
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"above 178 megapixels or {MAX_IMAGE_SIDE:,} pixels a side") from None
    except MemoryError:
        raise ImageError("too large to fit in memory") from None
    except Exception:  # Pillow raises many exception types for a corrupt file.
        raise ImageError("corrupt, unreadable or in an unsupported format") from None


def _limit_concurrency(image: Image.Image) -> Any:
    """Return a context manager that admits one large image at a time."""
    return LARGE_IMAGE_LOCK if image.width * image.height > LARGE_IMAGE_PIXELS else nullcontext()


def _is_32_bit(image: Image.Image) -> bool:
    """Return whether pixels have 32 bits. Pillow also opens a 16-bit PGM file in mode I."""
    return image.mode == "F" or (image.mode == "I" and image.format == "TIFF")


def _measure_value_range(pixels: NDArray[Any]) -> ValueRange | None:
    """Return the finite extremes without the outer 0.01%, which may be defective sensor pixels."""
    if not (values := pixels[np.isfinite(pixels)]).size:
        return None
    low, high = np.quantile(values, [1e-4, 1 - 1e-4], method="nearest")
    return float(low), float(high)


def _apply_exif_rotation(image: Image.Image) -> None:
    with suppress(Exception):  # Invalid EXIF data means no rotation.
        image.getexif()
        image.info.pop("exif", None)  # Parsed above. Serializing it again can fail.
        ImageOps.exif_transpose(image, in_place=True)


def _convert_mode(image: Image.Image, mode: str, rules: ImageRules) -> Image.Image:
    """Scale `image` to 8 bits, composite it on white, and convert it to `mode`."""
    if image.mode in HIGH_DEPTH_MODES:
        pixels = np.asarray(image, np.float64 if _is_32_bit(image) else np.float32)
        low, high = rules.value_range or FULL_RANGE
        if _is_32_bit(image) and (low, high) == FULL_RANGE:
            raise ImageError("32-bit, and the training images define no range for such values")
        if not rules.value_range and 0 < float(pixels.max()) < 2**12:
            raise ImageError("16-bit with values below 4096, and the training images are 8-bit")
        scaled = np.nan_to_num((pixels - low) * (256 / (high - low)), copy=False)
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resize_image(image: Image.Image, width: int, height: int, mode: ResizeMode) -> Image.Image:
    if image.size == (width, height):
        return image
    if mode == "crop":
        return ImageOps.fit(image, (width, height))
    if mode == "stretch" or scale_size(image.size, max(width, height)) == (width, height):
        return image.resize((width, height))
    scale = min(width / image.width, height / image.height)
    inner_width, inner_height = scale_size(image.size, scale * max(image.size))
    # ImageOps.pad fails if the short side rounds to 0 pixels.
    padded = Image.new(image.mode, (width, height), PADDING_COLOR)
    offset = ((width - inner_width) // 2, (height - inner_height) // 2)
    padded.paste(image.resize((inner_width, inner_height)), offset)
    return padded
