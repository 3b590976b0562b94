"""Decoding of an image column: into a cached array for training, and lazily for prediction."""

import hashlib
import json
import logging
import math
import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from wsl_core import InputError, cached, count, listing
from wsl_datasets.tables.image_decoding import (
    FULL_RANGE,
    ImageError,
    ImageInfo,
    ImageRules,
    ImageSource,
    Shape,
    ValueRange,
    decode_image,
    read_image_info,
    scale_size,
)
from wsl_datasets.tables.table import SPLIT_ALIASES, Table, normalize_name

log = logging.getLogger("wsl")

MAX_DECODED_BYTES = 2**40
MIN_STORED_SIDE = 8
DECODER_VERSION = 3
"""Increment it when any file decodes differently. Cached downloads stay valid."""
BATCH_SIZE = 512


def decode_images(
    images_or_paths: Iterable[Any], shape: Shape, schema: Mapping[str, Any]
) -> NDArray[np.uint8]:
    """Apply the preprocessing of `wsl predict` to PIL images, paths or file contents.

    Args:
        images_or_paths: The images, of any size and mode. They are not modified.
        shape: The model's (H, W, C).
        schema: The model's `Dataset.schema`, which is empty for a model of 0.2.0.

    Returns:
        (N, H, W, C) pixels.

    Raises:
        InputError: An image is missing or cannot be decoded.
    """
    sources = list(map(_convert_to_source, images_or_paths))
    pixels = np.empty((len(sources), *shape), np.uint8)
    decode = partial(decode_image, shape=shape, rules=ImageRules.from_schema(schema))
    for index, result in enumerate(_map_in_threads(decode, sources)):
        if isinstance(result, ImageError):
            raise InputError(
                f"The image at index {index}{_format_path(sources[index])} is {result}."
            )
        pixels[index] = result
    return pixels


def read_images(table: Table, column: str, row_indices: NDArray[Any]) -> NDArray[np.uint8]:
    """Return (N, H, W, C) pixels for `row_indices`, and store the inferred rules in the schema."""
    images, options = ImageColumn(table, column), table.options
    is_training = _find_training_rows(table)[row_indices]

    def write_cache(path: Path) -> None:
        """Write a .npy array, followed by the rules and the notes as JSON."""
        image_count = len(row_indices)
        log.info("Decoding %s images. They are cached until a file changes.", f"{image_count:,}")
        infos = list(images.map_rows(read_image_info, row_indices))
        shape = _infer_shape({info.size for info in infos}, options.size, options.resize == "crop")
        shape = (*shape, 3 if any(info.has_color for info in infos) else 1)
        if image_count * math.prod(shape) > MAX_DECODED_BYTES:
            raise InputError(
                f"{table.source} exceeds the limit of 1 TiB decoded. Lower table.size."
            )
        is_full = options.pixel_range == "full"
        value_range = FULL_RANGE if is_full else _infer_value_range(infos, is_training)
        rules = ImageRules(options.resize, value_range)
        header = {"descr": "|u1", "fortran_order": False, "shape": (image_count, *shape)}
        summary = {"rules": asdict(rules), "notes": _describe_preprocessing(infos, shape, rules)}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for pixels in images.map_rows(
                partial(decode_image, shape=shape, rules=rules), row_indices
            ):
                file.write(pixels.tobytes())
            file.write(json.dumps(summary).encode())

    def read_cache(path: Path) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        pixels = np.load(path, "r")
        with path.open("rb") as file:
            file.seek(pixels.offset + pixels.nbytes)
            return pixels, json.load(file)

    key = ("images", (os.path.realpath(table.source), column))
    digests = (images.compute_digest(row_indices), hashlib.sha256(is_training).hexdigest())
    version = (DECODER_VERSION, digests, options.size, options.resize, options.pixel_range)
    pixels, summary = cached(key, version, write_cache, read_cache)
    table.schema["images"] = summary["rules"]
    table.notes.extend(summary["notes"])
    return pixels


class LazyImages:
    """An (N, H, W, C) uint8 array-like of a table's images, which decodes each slice on access.

    Attributes:
        unusable: (N,) bool mask of the images that failed so far, and were returned as zeros.
    """

    ndim, dtype = 4, np.dtype(np.uint8)

    def __init__(self, table: Table, column: str, shape: Shape) -> None:
        self.shape = (len(table.data), *shape)
        self.size = math.prod(self.shape)
        self.unusable = np.zeros(len(table.data), bool)
        self._images, self._rules = ImageColumn(table, column), ImageRules.from_schema(table.schema)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[np.uint8]:
        row_indices = np.arange(*rows.indices(len(self)))
        pixels = np.zeros((len(row_indices), *self.shape[1:]), np.uint8)
        decode = partial(decode_image, shape=self.shape[1:], rules=self._rules)
        results = _map_in_threads(decode, self._images.iterate_sources(row_indices))
        for index, (row, result) in enumerate(zip(row_indices.tolist(), results, strict=True)):
            if not isinstance(result, ImageError):
                pixels[index] = result
            elif not self.unusable[row]:
                self.unusable[row] = True
                log.warning(
                    "No label for %s: the image is %s.", self._images.describe_row(row), result
                )
        return pixels


class ImageColumn:
    """A table's column of image paths or of embedded files."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.cells = table, table.data[column]
        self._list_directory = lru_cache(64)(_list_names_by_nfc)

    def iterate_sources(self, row_indices: NDArray[Any]) -> Iterator[bytes | str]:
        """Yield each row's source lazily, so that embedded files are never all in memory."""
        return map(self._resolve_source, row_indices.tolist())

    def compute_digest(self, row_indices: NDArray[Any]) -> str:
        """Hash each embedded image's bytes or each file's signature. Reject missing files."""
        digest, missing = hashlib.sha256(), []
        for row, source in zip(row_indices, self.iterate_sources(row_indices), strict=True):
            if isinstance(source, bytes):
                digest.update(source)
            elif os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises for too long a name.)
                digest.update(repr((source, get_file_signature(Path(source)))).encode())
            else:
                missing.append(row)
        if missing:
            raise self._make_error({"missing": missing})
        return digest.hexdigest()

    def map_rows[T](
        self, function: Callable[[ImageSource], T], row_indices: NDArray[Any]
    ) -> Iterator[T]:
        """Yield `function` of each image, then raise one error for all images that failed."""
        failed_rows = defaultdict(list)
        results = _map_in_threads(function, self.iterate_sources(row_indices))
        for row, result in zip(row_indices, results, strict=True):
            if isinstance(result, ImageError):
                failed_rows[str(result)].append(row)
            else:
                yield result
        if failed_rows:
            raise self._make_error(failed_rows)

    def describe_row(self, row: int) -> str:
        return f"data row {row + 1}{_format_path(self._resolve_source(int(row)))}"

    def _resolve_source(self, row: int) -> bytes | str:
        cell = self.cells[row].as_py()
        if isinstance(cell, dict):  # Hugging Face's image type.
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        name = str(cell or "").strip().replace("\\", "/")
        if name and name != cell and os.path.lexists(Path(self.table.image_directory, str(cell))):
            name = str(cell)  # The space or the backslash is part of the file name.
        path = os.path.join(self.table.image_directory, name) if name else ""  # noqa: PTH118
        return path if path.isascii() or os.path.lexists(path) else self._match_unicode_form(path)

    def _match_unicode_form(self, path: str) -> str:
        """Respell each component of `path` in the Unicode form that it has on disk."""
        matched = Path()
        for name in Path(path).parts:
            if not name.isascii() and not os.path.lexists(matched / name):
                matched /= self._list_directory(matched).get(
                    unicodedata.normalize("NFC", name), name
                )
            else:
                matched /= name
        return str(matched) if os.path.lexists(matched) else path

    def _make_error(self, rows_by_reason: Mapping[str, Sequence[int]]) -> InputError:
        clauses = [
            f"these images are {reason}: {listing(list(map(self.describe_row, sorted(rows))))}"
            for reason, rows in rows_by_reason.items()
        ]
        return InputError(f"In {self.table.source}, {'; '.join(clauses)}.")


def get_file_signature(path: Path) -> tuple[int, ...]:
    """Return (size, mtime, ctime), which changes with the file even if its mtime is restored."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def is_embedded(column: pa.ChunkedArray) -> bool:
    """Return whether an image column holds file contents rather than paths."""
    return bool(pa.types.is_struct(column.type) or pa.types.is_binary(column.type))


def _convert_to_source(image: Any) -> ImageSource:
    if isinstance(image, str | os.PathLike):
        return os.fsdecode(image)
    if not isinstance(image, bytes | Image.Image):
        raise InputError(f"Expected a PIL image or a path; got {type(image).__name__}.")
    # An image that is not loaded yet equals its file, from which a JPEG decodes at a reduced size.
    path = getattr(image, "filename", "")
    is_unloaded = (
        isinstance(image, Image.Image) and getattr(image, "tile", None) and not image.tell()
    )
    return os.fsdecode(path) if is_unloaded and os.path.isfile(path) else image  # noqa: PTH113


def _format_path(source: ImageSource) -> str:
    return f" ({source[-200:]})" if isinstance(source, str) and source else ""


def _list_names_by_nfc(directory: Path) -> dict[str, str]:
    """Map the NFC form of each name in `directory` to the name. Empty if it cannot be listed."""
    try:
        return {unicodedata.normalize("NFC", path.name): path.name for path in directory.iterdir()}
    except (OSError, ValueError):
        return {}


def _map_in_threads[T](
    function: Callable[[ImageSource], T], sources: Iterable[ImageSource]
) -> Iterator[T | ImageError]:
    """Yield `function` of each source, or the `ImageError` that it raised."""

    def apply_to_source(source: ImageSource) -> T | ImageError:
        try:
            return function(source)
        except ImageError as error:
            return ImageError(*error.args)  # The traceback would keep the pixels in memory.

    def apply_to_chunk(chunk: Sequence[ImageSource]) -> list[T | ImageError]:
        return list(map(apply_to_source, chunk))

    thread_count = min(16, os.cpu_count() or 1)  # Pillow releases the GIL.
    with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as pool:
        warnings.filterwarnings("ignore", module="PIL")  # Invalid metadata, and large photos.
        for batch in batched(sources, BATCH_SIZE):
            chunks = batched(batch, math.ceil(len(batch) / thread_count))
            yield from chain.from_iterable(pool.map(apply_to_chunk, chunks))


def _find_training_rows(table: Table) -> NDArray[np.bool_]:
    """Return the (N,) mask of the rows that are in neither the validation nor the test split."""
    if not (column := table.find_role_column("split")):
        return np.ones(len(table.data), bool)
    cells, codes = table.factorize_column(column)
    is_training = [SPLIT_ALIASES.get(normalize_name(cell), "train") == "train" for cell in cells]
    mask: NDArray[np.bool_] = np.array(is_training)[codes]
    return mask


def _infer_shape(sizes: set[tuple[int, ...]], max_side: int, crops: bool) -> Shape:
    """Return the smallest (H, W) that holds every (width, height), scaled down to `max_side`."""
    if len(sizes) == 1 and max(size := next(iter(sizes))) <= max_side:
        return size[::-1]
    if crops:
        return (min(max_side, max(map(min, sizes))),) * 2
    scaled = [scale_size(size, min(max_side, max(size))) for size in sizes]
    return tuple(max(MIN_STORED_SIDE, *sides) for sides in zip(*scaled, strict=True))[::-1]


def _infer_value_range(
    infos: Sequence[ImageInfo], is_training: NDArray[np.bool_]
) -> ValueRange | None:
    """Return the range of the 16-bit and 32-bit training images, or None if there are none."""
    infos = [info for info, is_used in zip(infos, is_training, strict=True) if is_used]
    if not (ranges := [info.value_range for info in infos if info.value_range]):
        return None
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if any(info.is_32_bit for info in infos):
        return low, high if high > low else low + max(1, abs(low))
    if high - low >= 2**15:
        return FULL_RANGE
    return (0, 256) if high < 256 else (low, high + 1)


def _describe_preprocessing(
    infos: Sequence[ImageInfo], shape: Shape, rules: ImageRules
) -> list[str]:
    """Return notes on a rescaled value range, and on images that are padded or mostly cropped."""
    notes, (height, width, _) = [], shape
    if rules.value_range and rules.value_range != FULL_RANGE:
        low, high = rules.value_range
        notes.append(f"Pixel values from {low:g} to {high:g} are scaled to 8 bits.")
    ratios = np.array([info.size[0] / info.size[1] for info in infos]) * height / width
    overlaps = np.minimum(ratios, 1 / ratios)
    if rules.resize == "crop" and (image_count := int((overlaps < 0.5).sum())):
        notes.append(
            f"Cropping discards over half of {count(image_count, 'image')}. "
            "table.resize=pad keeps the content."
        )
    if rules.resize == "pad" and (image_count := int((overlaps < 0.9).sum())):
        notes.append(
            f"Padded {count(image_count, 'image')} to {width}×{height}. "
            "table.resize=crop or stretch avoids padding."
        )
    return notes
