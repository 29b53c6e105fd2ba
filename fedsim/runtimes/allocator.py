"""Asking glibc to reuse a step's memory instead of mapping new pages for the next. Other systems are left alone."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_THREAD_HEAP = 64 * 1024**2


def keep_freed_blocks() -> None:
    """Once it has freed a block this large, it keeps smaller ones."""
    torch.empty(31 * 1024**2, dtype=torch.uint8)


def keep_thread_heaps() -> None:
    """A thread that has trained a large network would give back all its pages, and fault them in for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, _THREAD_HEAP)
        # Any setting stops these two from adapting, so they get the values that `keep_freed_blocks` leads to.
        mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP // 2)
        mallopt(_M_TRIM_THRESHOLD, _THREAD_HEAP)
