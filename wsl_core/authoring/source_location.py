"""Finds the line of a plugin's source code in a call stack."""

import sys
from collections.abc import Iterable
from types import FrameType

LIBRARY_PACKAGES = {"wsl_core", "torch", "numpy", "scipy", "sklearn", *sys.stdlib_module_names}


def is_plugin_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "torch").partition(".")[0] not in LIBRARY_PACKAGES


def format_plugin_location(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return " (FILE, line N)" for the first of `frames` outside LIBRARY_PACKAGES, or ""."""
    for frame, line_number in frames:
        if is_plugin_frame(frame):
            return f" ({frame.f_code.co_filename}, line {line_number})"
    return ""
