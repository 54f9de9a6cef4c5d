"""Instructions that Numba does not offer, for loops that wait on memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT = ir.IntType(32)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, array: int, kind: Any) -> Any:
    """In the argument numbered `array`, at the index that follows it."""
    data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
    return builder.bitcast(builder.gep(data, [arguments[array + 1]]), kind.as_pointer())


@intrinsic
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Start reading array[index], for one use soon. The index may lie beyond the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, 0, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(0), _INT(1)])

    return types.void(array, types.uintp), generate


@intrinsic
def add_scaled(_typing: Any, sums: Any, place: Any, values: Any, source: Any, weight: Any) -> Any:
    """sums[place] += values[source] * weight, unchecked. A complex number moves as one vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        width = 2 if isinstance(sums.dtype, types.Complex) else 1
        vector = ir.VectorType(arguments[4].type, width)
        target, origin = (_address(context, builder, signature, arguments, at, vector) for at in (0, 2))
        factor = vector(ir.Undefined)
        for lane in range(width):
            factor = builder.insert_element(factor, arguments[4], _INT(lane))
        product = builder.fmul(builder.load(origin, align=4), factor, flags=["contract"])
        total = builder.fadd(builder.load(target, align=4), product, flags=["contract"])
        builder.store(total, target, align=4)

    return types.void(sums, types.uintp, values, types.uintp, weight), generate
