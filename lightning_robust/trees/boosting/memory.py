"""Asking for memory early. A leaf's rows lie far apart, and waiting for each is most of a fit."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LINE = 64  # bytes that a processor fetches together


# Numba's stubs want callers to pass an intrinsic's typing context, which Numba itself supplies.
@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start to fetch the line this many bytes into an array. No address can make it fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = ir.IntType(8).as_pointer()
        number = ir.IntType(32)
        data = context.make_array(array)(context, builder, arguments[0]).data
        kind = ir.FunctionType(ir.VoidType(), [address, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address], kind)
        wanted = builder.gep(builder.bitcast(data, address), [arguments[1]])
        # For reading, into every cache, as data.
        builder.call(function, [wanted, number(0), number(3), number(1)])

    return types.void(array, types.int64), generate
