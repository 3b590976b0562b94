"""Reads a dict of NumPy integer vectors written by `torch.save`, without executing its pickle.

`torch.load` accepts NumPy arrays only if it may call NumPy with the file's arguments, which needs
a subprocess and a second import of torch. Here each allowed global is replaced by a recorder.
"""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from wsl_datasets.readers.archives import open_zip

MAX_PICKLE_BYTES, MAX_OPCODE_COUNT = 2**26, 10_000
ALLOWED_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
}


class RecordedCall:
    """The arguments and state of a call that the pickle requests. The call is never made."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class RestrictedUnpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> type[RecordedCall]:
        if (module, name) not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays are read")
        return RecordedCall


def load_integer_vectors(path: Path) -> dict[str, NDArray[Any]]:
    with open_zip(path) as archive:
        members = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not members:
            raise ValueError("it was not written by torch.save")
        with archive.open(members[0]) as file:
            data = file.read(MAX_PICKLE_BYTES)  # In one read, so its checksum is verified first.
    # The unpickler allocates a memo as long as the highest index of a PUT opcode.
    for index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if max(index, int(argument or 0) if opcode.name.endswith("PUT") else 0) > MAX_OPCODE_COUNT:
            raise ValueError(
                f"its pickle exceeds the limit of {MAX_OPCODE_COUNT:,} opcodes or objects"
            )
    calls = RestrictedUnpickler(io.BytesIO(data)).load()
    if not isinstance(calls, dict) or not all(isinstance(v, RecordedCall) for v in calls.values()):
        raise ValueError("it is not a dict of arrays")
    return {key: _build_vector(key, call) for key, call in calls.items()}


def _build_vector(key: str, call: RecordedCall) -> NDArray[Any]:
    _, shape, dtype_call, _, data = call.state
    dtype = np.dtype(f"{dtype_call.state[1]}{dtype_call.arguments[0]}")
    if dtype.kind not in "iu" or len(shape) != 1:
        raise ValueError(f"{key} is not a vector of integers")
    # Pickle protocol 2 has no bytes type, and stores bytes as Latin-1 text.
    buffer = data if isinstance(data, bytes) else data.arguments[0].encode("latin1")
    return np.frombuffer(buffer, dtype)
