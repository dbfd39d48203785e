"""A short name for a dataset's content."""

import hashlib

import numpy as np
import torch
from torch import Tensor


def fingerprint(*arrays: Tensor | np.ndarray) -> str:
    """Hash the types, shapes and values of some arrays, in order, to 16 hex digits.

    A tensor and a NumPy array that hold the same numbers in the same type hash alike, whatever
    their device or layout in memory.

    >>> fingerprint(torch.arange(3)) == fingerprint(np.arange(3))
    True
    """
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, Tensor):
            # NumPy has no bfloat16.
            array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
        array = np.ascontiguousarray(array)
        if array.dtype.hasobject:  # Its bytes are addresses.
            array = array.astype(str)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
