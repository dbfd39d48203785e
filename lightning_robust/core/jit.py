"""Compiling hot loops with Numba."""

import ast
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.event import Event, Listener, register

from lightning_robust.core.deadline import CLOCK


class _PauseWhileCompiling(Listener):
    """Or the first call after installing would spend its whole time budget, and prove nothing.

    Numba holds its compiler's lock during these events, so they never overlap between threads.
    """

    def on_start(self, event: Event) -> None:
        CLOCK.pause()

    def on_end(self, event: Event) -> None:
        CLOCK.resume()


register("numba:compile", _PauseWhileCompiling())


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` without the GIL, and with a cache on disk wherever one can be written."""

    def compiled(function: Callable[..., Any]) -> Any:
        # Numba names the cache by this, and otherwise only notices edits to the kernel's own file.
        function.__qualname__ += f".{_sources_digest(function.__module__)}"
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:
            # Numba found no writable folder: the install and the home are both read-only.
            return numba.njit(nogil=True, **options)(function)

    return compiled


@cache
def _sources_digest(module: str) -> str:
    """Of a file and all that it imports from its package: kernels inline what they call."""
    package = module.partition(".")[0]
    seen = [module]
    digest = hashlib.sha256()
    for name in seen:
        source = _source(name)
        digest.update(source)
        seen += [each for each in _imports(source, package) if each not in seen]
    return digest.hexdigest()[:12]


def _source(module: str) -> bytes:
    """Empty if the name is not that of a file."""
    package, *parts = module.split(".")
    path = Path(sys.modules[package].__path__[0], *parts)
    files = [path / "__init__.py", path.with_suffix(".py")]
    return next((file.read_bytes() for file in files if file.is_file()), b"")


@cache
def _imports(source: bytes, package: str) -> list[str]:
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == package:
            names += [str(node.module), *(f"{node.module}.{each.name}" for each in node.names)]
    return list(dict.fromkeys(names))


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C be a KeyboardInterrupt: Numba wraps one that comes as it returns an array."""
    try:
        yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
