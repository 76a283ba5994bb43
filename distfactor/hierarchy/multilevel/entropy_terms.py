"""Sums of x ln x for Numba kernels, with all logarithms in one SIMD vector.

Evaluating a move under the map equation takes eight, and calls of the C library's `log` would take most of its time.
Only IEEE operations are used, without contraction, so workers on different processors get identical values.
"""

import math
import struct
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_MANTISSA_BITS = 52
_SERIES_LENGTH = 10  # the terms of the series of artanh, after which the relative error is below 2⁻⁵³


def _to_bits(value: float) -> int:
    return struct.unpack("<q", struct.pack("<d", value))[0]


@intrinsic
def sum_xlogx(_: Any, values: Any, coefficients: Any) -> Any:
    """Return Σ coefficient × value × ln(value), where a value that is not positive adds 0.

    Both are tuples of float64, whose length is a power of two. Adjacent terms are added first, so they may cancel.
    """
    lane_count = values.count
    floats = ir.VectorType(ir.DoubleType(), lane_count)
    integers = ir.VectorType(ir.IntType(64), lane_count)

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def to_vector(items: Any) -> Any:
            vector = floats(0.0)
            for lane in range(lane_count):
                vector = builder.insert_element(vector, builder.extract_value(items, lane), ir.IntType(32)(lane))
            return vector

        x, factors = map(to_vector, arguments)
        x = builder.select(builder.fcmp_ordered(">", x, floats(0.0)), x, floats(1.0))
        # x = 2^exponent × mantissa, with √½ ≤ mantissa < √2.
        min_mantissa_bits = _to_bits(math.sqrt(0.5))
        bits = builder.add(builder.bitcast(x, integers), integers(_to_bits(1.0) - min_mantissa_bits))
        mantissa_bits = builder.add(builder.and_(bits, integers(2**_MANTISSA_BITS - 1)), integers(min_mantissa_bits))
        mantissa = builder.bitcast(mantissa_bits, floats)
        # The biased exponent becomes the low bits of 2⁵², because AVX2 cannot convert 64-bit integers.
        offset = 2.0**_MANTISSA_BITS
        exponent_bits = builder.or_(builder.lshr(bits, integers(_MANTISSA_BITS)), integers(_to_bits(offset)))
        exponent = builder.fsub(builder.bitcast(exponent_bits, floats), floats(offset + 1023))

        # ln(mantissa) = 2 artanh(ratio), summed by Estrin's scheme.
        ratio = builder.fdiv(builder.fsub(mantissa, floats(1.0)), builder.fadd(mantissa, floats(1.0)))
        terms = [floats(2 / (2 * index + 1)) for index in range(_SERIES_LENGTH)]
        power = ratio
        while len(terms) > 1:
            power = builder.fmul(power, power)
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired_terms = terms[len(terms) // 2 * 2 :]
            terms = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs] + unpaired_terms
        logarithms = builder.fadd(builder.fmul(exponent, floats(math.log(2))), builder.fmul(ratio, terms[0]))

        products = builder.fmul(builder.fmul(x, factors), logarithms)
        sums = [builder.extract_element(products, ir.IntType(32)(lane)) for lane in range(lane_count)]
        while len(sums) > 1:
            sums = [*map(builder.fadd, sums[::2], sums[1::2], strict=True)]
        return sums[0]

    float_tuple = types.UniTuple(types.float64, lane_count)
    return types.float64(float_tuple, float_tuple), generate_ir
