"""Asking for the answer of the model that is deployed, where a module is only a copy of it.

A network from an ONNX file runs in torch for gradients and proofs, and in onnxruntime for the
answers that check those proofs and confirm witnesses. Any other module ignores this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ASKED = ContextVar("deployed", default=False)


@contextmanager
def deployed() -> Iterator[None]:
    """Calls in this block need no gradients, and are not recorded."""
    token = _ASKED.set(True)
    try:
        yield
    finally:
        _ASKED.reset(token)


def is_deployed() -> bool:
    return _ASKED.get()
