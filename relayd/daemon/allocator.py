"""Setting glibc's allocator for a process that makes and frees several small blocks for each record."""

import ctypes
import platform

_M_MXFAST = 1


def tune_allocator() -> None:
    """Without fast bins, freed neighbours merge at once, so the next records again lie side by side in memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MXFAST, 0)
