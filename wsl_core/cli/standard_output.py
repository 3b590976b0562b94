"""A standard output that writes every byte, or raises one `InputError`."""

import errno
import io
import os
import sys
from typing import Any, override

from wsl_core.errors import InputError


class _CheckedOutput(io.RawIOBase):
    """Converts the first write error of a raw stream to an `InputError`, and discards later data.

    Otherwise the interpreter would retry the buffered data at exit, and exit with code 120.
    """

    def __init__(self, raw: Any) -> None:
        self._raw, self._has_failed = raw, False

    @override
    def writable(self) -> bool:
        return True

    @override
    def fileno(self) -> int:
        return int(self._raw.fileno())

    @override
    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    @override
    def write(self, data: Any, /) -> int:
        if self._has_failed:
            return len(data)
        try:
            if (byte_count := self._raw.write(data)) is None:  # A full non-blocking pipe.
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        except OSError as error:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):  # Raised by `| head`; click exits silently.
                raise
            cause = "it is closed" if error.errno == errno.EBADF else error.strerror
            raise InputError(f"Cannot write to standard output: {cause}.") from None
        return int(byte_count)


def install_checked_stdout() -> None:
    """Replace `sys.stdout` by a line-buffered UTF-8 stream that reports write errors.

    The buffer retries short writes, which the raw stream under PYTHONUNBUFFERED does not.
    """
    stream: Any = sys.stdout
    if stream is None:  # The descriptor is closed. Writing to a read-only one fails likewise.
        raw = io.FileIO(os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    else:
        raw = getattr(stream.buffer, "raw", stream.buffer)
    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(_CheckedOutput(raw)),
        encoding="utf-8",
        errors=stream and stream.errors,
        line_buffering=True,
    )
