"""Detection of a text file's encoding."""

import re
from functools import partial
from pathlib import Path

from wsl_core import InputError

ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""With more candidates, chardet misreads small tables."""
BLOCK_BYTES = 2**16


def detect_encoding(path: Path) -> tuple[str, list[str]]:
    """Return the encoding of `path`, and a note that states it unless it is UTF-8."""
    import chardet  # Imported lazily: only text files need it.

    sample = _read_sample(path)
    encoding = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if encoding in ("ascii", "utf-8", None):  # None means binary, which the parser rejects.
        return "utf-8", []
    text = sample.decode(encoding, "replace")
    # Western European text has no run of several different non-ASCII characters.
    runs = (run for run in re.findall(r"[^\0-\x7f]{4,}", text) if len(set(run)) > 2)
    if encoding == "cp1252" and (garbled := next(runs, None)):
        raise InputError(
            f"{path} is not UTF-8, and as Windows-1252 it reads {garbled[:20]!r}. Pass its "
            "--encoding, such as cp1251 or shift_jis."
        )
    match = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)
    example = f", as in {match[0]!r}" if match else ""
    return encoding, [f"Read {path.name} as {encoding}{example}. --encoding overrides that."]


def _read_sample(path: Path) -> bytes:
    """Return the first block with a non-ASCII byte, or else the first block.

    chardet examines a bounded prefix, and an ASCII prefix does not distinguish UTF-8 from cp1252.
    """
    with path.open("rb") as file:
        for block in iter(partial(file.read, BLOCK_BYTES), b""):
            if not block.isascii():
                return block + file.read(4)  # Completes a character that spans two blocks.
        file.seek(0)
        return file.read(BLOCK_BYTES)
