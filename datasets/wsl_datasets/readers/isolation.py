"""Runs a native file parser in a subprocess, with memory and CPU limits.

On a corrupt file, calamine and SciPy's `.mat` reader can crash or allocate without bound.
This file is also the subprocess's script, so it imports only the standard library.
"""

import os
import pickle
import runpy
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

BASE_MEMORY_BYTES, MEMORY_BYTES_PER_FILE_BYTE = 2**31, 500
BASE_CPU_SECONDS, FILE_BYTES_PER_CPU_SECOND = 10, 30_000


class ParserCrashError(ValueError):
    """The subprocess crashed, or exceeded its memory or CPU limit."""


def parse_in_subprocess(parser_module: str, path: Path, *arguments: str) -> Any:
    """Return `parse_file(path, *arguments)` of the sibling module named `parser_module`.

    Raise `ValueError`, with the parser's message, if it raises an exception.
    """
    process = subprocess.run(
        [sys.executable, "-P", __file__, parser_module, str(path), *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves address space.
    )
    if process.returncode == 1:
        raise ValueError(process.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    if process.returncode:
        raise ParserCrashError("the file is corrupt, or too large when uncompressed")
    return pickle.loads(process.stdout)  # Written by `_run_parser`, not read from `path`.


def _set_resource_limits(path: Path) -> None:
    """Limit this process's memory and CPU time in proportion to the size of `path`."""
    file_size = path.stat().st_size
    max_bytes = BASE_MEMORY_BYTES + MEMORY_BYTES_PER_FILE_BYTE * file_size
    max_seconds = BASE_CPU_SECONDS + file_size // FILE_BYTES_PER_CPU_SECOND
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise MemoryError
    if sys.platform != "win32":
        from resource import RLIMIT_AS, RLIMIT_CORE, RLIMIT_CPU, setrlimit

        for resource, limit in {
            RLIMIT_CORE: 0,
            RLIMIT_AS: max_bytes,
            RLIMIT_CPU: max_seconds,
        }.items():
            with suppress(ValueError):  # The user's own limit is lower.
                setrlimit(resource, (limit, limit))


def _run_parser(parser_module: str, path: str, *arguments: str) -> None:
    """Pickle the result to stdout. Exit with 1 on a parser error, or with 2 if out of memory."""
    parse_file = runpy.run_path(str(Path(__file__).with_name(f"{parser_module}.py")))["parse_file"]
    try:
        _set_resource_limits(Path(path))
        pickle.dump(parse_file(Path(path), *arguments), sys.stdout.buffer, protocol=5)
    except MemoryError:
        sys.exit(2)
    except BaseException as error:  # A panic in calamine is not an Exception.
        sys.exit(" ".join(str(error).split()) or type(error).__name__)


if __name__ == "__main__":
    _run_parser(*sys.argv[1:])
