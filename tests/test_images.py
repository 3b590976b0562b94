"""Image files and directories: unusual formats, corruption, symlinks and modification."""

import csv
import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import EpsImagePlugin, Image

from fuzzing import iterate_corruptions
from utils import save_images
from wsl_core import InputError
from wsl_core.data import loading
from wsl_datasets.tables.images import decode_images

RUN = "run --algo cc --backbone mlp --q 0.1 --set validation=0 --data"
UPRIGHT = np.kron([[0, 250], [200, 50], [100, 150]], np.ones((8, 8))).astype(np.uint8)
"""A (24, 16) image that every rotation and flip changes."""


def load_dataset(name="photos"):
    return loading.load_dataset({"data": name})[1]


def load_pixels(name):
    return decode_images([name], (*UPRIGHT.shape, 1), {})[0, ..., 0]


def get_error_message(result):
    assert result.exit_code == 2
    return result.stderr


def save_every_format(directory, grayscale):
    Path(directory).mkdir(parents=True)
    image, exif = Image.fromarray(grayscale), Image.Exif()
    exif[0x0112] = 6
    for mode, suffix in [("L", "png"), ("RGB", "bmp"), ("P", "gif"), ("CMYK", "jpg")]:
        image.convert(mode).save(f"{directory}/{mode}.{suffix}")
    black = Image.new("RGBA", image.size)
    black.putalpha(Image.fromarray(255 - grayscale))
    black.save(f"{directory}/clear.png")
    Image.fromarray(grayscale.astype(np.uint16) * 257).save(f"{directory}/deep.png")
    image.resize((64, 96), Image.NEAREST).save(f"{directory}/large.webp")
    for suffix in ("jpg", "png", "tif", "webp"):
        image.transpose(Image.ROTATE_90).save(f"{directory}/rotated.{suffix}", exif=exif)


def test_every_image_format_decodes_correctly_in_run_and_predict(wsl, monkeypatch):
    save_every_format("photos/a", UPRIGHT)
    save_every_format("photos/b", UPRIGHT[::-1, ::-1])
    Path("photos/a/._L.png").write_bytes(b"\0\5\26\7")
    assert (
        wsl(RUN, "photos", "--epochs", 30, "--out", "run", "--set", "table.size=16").exit_code == 0
    )
    rows = list(csv.DictReader(io.StringIO(wsl("predict run photos").stdout)))
    assert [row["label"] for row in rows] == ["a"] * 11 + ["b"] * 11
    for row in rows[:11]:
        assert np.abs(load_pixels(f"photos/{row['id']}") - UPRIGHT.astype(int)).mean() < 12, row[
            "id"
        ]
    Path("photos/b/L.png").write_bytes(Path("photos/b/L.png").read_bytes()[:60])
    monkeypatch.setenv("WSL_CACHE_DIR", "photos/a/L.png/unwritable")
    result = wsl("predict run photos")
    labels = {row["id"]: row["label"] for row in csv.DictReader(io.StringIO(result.stdout))}
    assert labels == {row["id"]: row["label"] for row in rows} | {"b/L.png": ""}
    assert result.stderr.count("(photos/b/L.png): the image is corrupt") == 1
    Path("new.csv").write_text("image\nphotos/a/L.png\ngone.png\n" + "x" * 300)
    result = wsl("predict run new.csv")
    assert [row["label"] for row in csv.DictReader(io.StringIO(result.stdout))] == ["a", "", ""]
    assert "data row 2 (./gone.png): the image is missing" in result.stderr


def test_local_directory_with_registered_dataset_name(wsl):
    save_images("cifar10", "train/1.png", "train/2.png", "test/3.png")
    Path("cifar10/sets.csv").write_text(
        "image,candidates,label\ntest/3.png,a,a\ntrain/1.png,a|b,\ntrain/2.png,b,"
    )
    command = "run --algo cc --backbone mlp --epochs 1 --out run --data"
    assert "--data ./cifar10" in get_error_message(wsl(command, "cifar10"))
    assert wsl(command, "./cifar10").exit_code == 0
    rows = list(csv.DictReader(io.StringIO(wsl("labels run").stdout)))
    assert [row["id"] for row in rows] == ["train/1.png", "train/2.png"]


def test_image_with_unchanged_size_and_mtime_is_decoded_again():
    save_images("photos", "ant/1.bmp", "bee/2.bmp")
    load_dataset()
    before = (path := Path("photos/bee/2.bmp")).stat()
    Image.new("RGB", (20, 20), "white").save(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns or path.stat().st_mtime > before.st_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert load_dataset().train.inputs[1].min() == 255


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "tif", "bmp"])
def test_corrupt_image_is_rejected_or_decoded(suffix):
    exif, path = Image.Exif(), Path(f"image.{suffix}")
    exif[0x0112], exif[0x011A] = 3, 72.0
    Image.fromarray(UPRIGHT).save(path, exif=exif)
    original, expected, messages = path.read_bytes(), load_pixels(path.name).copy(), []
    for content in iterate_corruptions(original, 30):
        path.write_bytes(content)
        try:
            actual = load_pixels(path.name)
        except InputError as error:
            messages.append(str(error))
        else:  # Only PNG has checksums.
            if suffix == "png" or original.startswith(content):
                assert np.array_equal(actual, expected)
    assert messages
    assert all(path.name in message for message in messages)


def test_exif_rotation_applies_despite_invalid_tag_type():
    # Orientation 3, then a resolution that is text.
    tags = struct.pack("<H2HI2H2HI4sI", 2, 0x0112, 3, 1, 3, 0, 0x011A, 2, 4, b"abc", 0)
    Image.fromarray(UPRIGHT[::-1, ::-1]).save("a.jpg", exif=b"Exif\0\0II*\0\10\0\0\0" + tags)
    assert np.abs(load_pixels("a.jpg") - UPRIGHT.astype(int)).max() < 8


def test_png_with_invalid_checksum_is_rejected():
    Image.fromarray(UPRIGHT).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[-13] ^= 1
    Path("a.png").write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        load_pixels("a.png")


def test_postscript_with_jpg_suffix_starts_no_subprocess(wsl, monkeypatch):
    save_images("photos", "ant/1.png", "bee/2.png")
    Image.fromarray(UPRIGHT).save("photos/bee/3.jpg", "EPS")
    (program := Path("gs").resolve()).write_text("#!/bin/sh\ntouch started\n")
    program.chmod(0o755)
    monkeypatch.setattr(EpsImagePlugin, "gs_binary", str(program))
    assert "3.jpg" in get_error_message(wsl(RUN, "photos"))
    assert not Path("started").exists()


@pytest.mark.parametrize("size", [(20_000, 20_000), (1, 10**8), (100_001, 1)])
def test_oversized_image_is_rejected_from_header(size, monkeypatch):
    Image.new("1", (8, 8)).save("a.png")
    content = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", *size) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    Path("a.png").write_bytes(content[:12] + header + checksum + content[33:])
    decoded = []
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda image: decoded.append(image))
    with pytest.raises(InputError, match="178 megapixels or 100,000 pixels a side"):
        load_pixels("a.png")
    assert not decoded


def test_symlink_cycles_and_pipes_are_skipped_and_unusual_names_are_kept():
    save_images(".", "photos/ant/1.png", "photos/ bee/a\\b.png", "elsewhere/3.png")
    for link, target in [("self", "."), ("top", ".."), ("above", "../.."), ("old.zip", "gone")]:
        Path("photos/ant", link).symlink_to(target)
    os.mkfifo("photos/pipe")
    assert load_dataset().train.names == [" bee/a\\b.png", "ant/1.png"]


@pytest.mark.parametrize(
    ("create_entry", "message"),
    [
        (
            lambda: Path("photos/ant/more").symlink_to("../bee"),
            "ant/more and bee are the same directory",
        ),
        (lambda: Path("photos/cow").symlink_to("unmounted"), "cow is a broken link"),
        (lambda: Path("photos/ant/5.png").symlink_to("5.png"), "missing: data row 2"),
        (lambda: os.mkfifo("photos/ant/5.png"), "missing: data row 2"),
        (lambda: os.mkfifo("photos/sets.csv"), "not a regular file"),
        (lambda: save_images("photos", os.fsdecode(b"ant/caf\xe9.png")), "not UTF-8: ant/caf"),
    ],
)
def test_invalid_directory_entry_is_rejected(wsl, create_entry, message):
    save_images("photos", "ant/1.png", "bee/2.png", "doe/3.png")
    create_entry()
    assert message in get_error_message(wsl(RUN, "photos"))


def test_unreadable_class_directory_is_rejected(wsl, monkeypatch):
    save_images("photos", "ant/1.png", "bee/2.png", "cow/3.png")
    scandir = os.scandir

    def scandir_or_deny(path):  # File modes would not stop root.
        if str(path).endswith("cow"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    assert "Cannot read photos/cow: Permission denied" in get_error_message(wsl(RUN, "photos"))


def test_pipe_or_invalid_path_as_data_is_rejected(wsl):
    os.mkfifo("pipe.npz")
    assert "neither a regular file nor a directory" in get_error_message(wsl(RUN, "pipe.npz"))
    Path("loop.csv").symlink_to("loop.csv")
    assert "Cannot read loop.csv" in get_error_message(wsl(RUN, "loop.csv"))
    assert "Cannot read xxx" in get_error_message(wsl(RUN, "x" * 300 + ".csv"))
    assert "no such file" in get_error_message(wsl(RUN, "~no-such-user/a.csv"))
    save_images(directory := os.fsdecode(b"caf\xe9"), "ant/1.png", "bee/2.png")
    assert "is not UTF-8" in get_error_message(wsl(RUN, directory))
