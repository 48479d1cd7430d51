"""Tunes malloc for a process that takes and frees large buffers again and again."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from handing freed memory back at once: a fresh page costs more than a copy."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
