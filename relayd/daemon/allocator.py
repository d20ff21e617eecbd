"""Setting glibc's allocator for a process that makes and frees the same few megabytes over and over."""

import ctypes
import platform

_MALLOPT = (
    (1, 0),  # M_MXFAST: without fast bins freed neighbours merge, so the next records again lie side by side
    (-1, 32 << 20),  # M_TRIM_THRESHOLD: memory that goes back to the kernel returns one page fault at a time
    (-3, 2 << 20),  # M_MMAP_THRESHOLD: likewise, for a large record or a request to Kafka
)


def tune_allocator() -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOPT:
            ctypes.CDLL(None).mallopt(parameter, value)
