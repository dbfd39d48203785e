"""How much work to do at once, and doing less at once where the memory runs out."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_CACHED_VALUES = 2**17
_MOST_VALUES = 2**26
# More workers would wait for the interpreter, so further cores go to each one's matrix products.
_MOST_WORKERS = 8
_SHARED_BYTES = 2**31
_LIVE_TENSORS = 64  # About as many tensors of the widest size are alive at once, at the most.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_BYTES = 2**34  # Where the system does not say, as on Windows.


def usable_bytes(like: Tensor) -> int:
    """Half of the device's memory. What is free changes, and results would then not repeat."""
    if like.is_cuda:
        return torch.cuda.get_device_properties(like.device).total_memory // 2
    return _main_memory() // 2


@cache
def _main_memory() -> int:
    size = _ASSUMED_BYTES
    with suppress(AttributeError, ValueError):
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # It may hold the word "max".
            size = min(size, int(Path(path).read_text()))
    return size


def values_at_once(like: Tensor) -> int:
    """The size of a tensor that keeps the device busy: a core's cache, or a part of free memory."""
    if not like.is_cuda:
        return _CACHED_VALUES if like.is_cpu else 16 * _CACHED_VALUES
    cached = torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
    free = torch.cuda.mem_get_info(like.device)[0] + cached
    return max(_CACHED_VALUES, min(_MOST_VALUES, free // (8 * _LIVE_TENSORS)))


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )


def in_parts(work: Callable[[slice], T], count: int, size: int) -> Iterator[tuple[slice, T]]:
    """`work` on slices that cover `count` items. It halves them while the memory runs out."""
    start = 0
    while start < count:
        size = max(1, min(size, count - start))
        part = slice(start, start + size)
        try:
            result = work(part)
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2
            continue
        yield part, result
        start = part.stop


def workers_for(like: Tensor, bytes_each: int) -> int:
    """The most threads that should work at once. One keeps an accelerator busy."""
    return max(1, min(_MOST_WORKERS, _SHARED_BYTES // bytes_each)) if like.is_cpu else 1
