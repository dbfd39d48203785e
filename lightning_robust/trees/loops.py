"""How the search's loops are compiled. Each thing left out shortens the first call.

No loop makes an array: callers hand in the room. So Numba need not count references, which for
a tuple of arrays would take most of the time.
"""

from lightning_robust.core.jit import jit

_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
entry = jit(**_OPTIONS)
inner = jit(**_OPTIONS, no_cpython_wrapper=True)  # Python cannot call these.
