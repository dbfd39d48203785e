"""How the search's loops are compiled. Each thing left out shortens the first call."""

from lightning_robust.jit import jit

entry = jit(no_cfunc_wrapper=True, error_model="numpy")
# For a loop that only other loops call, and that makes no array. Counting references to each
# array of a tuple would take most of its time.
inner = jit(no_cfunc_wrapper=True, no_cpython_wrapper=True, error_model="numpy", _nrt=False)
