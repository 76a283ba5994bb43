"""SIMD vectors and raw memory access for Numba kernels. Addresses are integers, in bytes.

Numba's auto-vectorizer fails on indexed rows and on multi-array loops, which include all hot loops of this package.
A lane count is passed to a kernel as the length of a tuple, which is part of its type and so a compile-time constant.
A parameter named `like` or `zero` is a vector that supplies the element type and the lane count.

Each `@intrinsic` function receives the Numba types of its arguments, and returns a signature and an IR generator.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .jit import jit_inline
from .numba_compat import declare_llvm_function

CACHE_LINE_BYTES = 64
REGISTER_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
_PREFETCH_DISTANCE_BYTES = 4096  # the offset between a sequential read and its prefetch


def make_lane_tuple(lane_count: int) -> tuple[int, ...]:
    """Return a tuple of length `lane_count`, which passes that count to a kernel as a compile-time constant."""
    return (0,) * lane_count


def make_register_lanes(dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return the lane tuple of this processor's widest vector of `dtype`."""
    return make_lane_tuple(REGISTER_BYTES // dtype.itemsize)


class _VectorType(types.Type):
    """The Numba type of a SIMD vector with `lane_count` elements of `dtype`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(name=f"Vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that represents a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def _make_shuffle_mask(lanes: list[int]) -> Any:
    """Return the LLVM constant that makes `shuffle_vector` select `lanes`."""
    return ir.VectorType(ir.IntType(32), len(lanes))(lanes)


@intrinsic
def zero_vector(_: Any, array: Any, lane_tuple: Any) -> Any:
    """Return a vector of `len(lane_tuple)` zeros with the dtype of `array`."""
    vector_type = _VectorType(array.dtype, lane_tuple.count)
    return vector_type(array, lane_tuple), lambda context, *_: ir.Constant(context.get_value_type(vector_type), None)


@intrinsic
def sizeof_vector(_: Any, vector: Any) -> Any:
    """Return the size of `vector` in bytes, as a compile-time constant."""
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.lane_count * vector.dtype.bitwidth // 8)


@intrinsic
def splat(_: Any, scalar: Any, like: Any) -> Any:
    """Return a vector of the type of `like` with `scalar` in every lane."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = context.cast(builder, arguments[0], scalar, like.dtype)
        result = arguments[1]
        for lane in range(like.lane_count):
            result = builder.insert_element(result, value, ir.IntType(32)(lane))
        return result

    return like(scalar, like), generate_ir


@intrinsic
def _blend_lanes(_: Any, even_source: Any, odd_source: Any) -> Any:
    """Return a vector with the even lanes of `even_source` and the odd lanes of `odd_source`."""
    lane_count = even_source.lane_count
    mask = _make_shuffle_mask([lane + lane % 2 * lane_count for lane in range(lane_count)])

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.shuffle_vector(arguments[0], arguments[1], mask)

    return even_source(even_source, odd_source), generate_ir


@jit_inline
def splat_pair(even_value: Any, odd_value: Any, like: Any) -> Any:
    """Return a vector of the type of `like` whose lanes alternate between `even_value` and `odd_value`."""
    return _blend_lanes(splat(even_value, like), splat(odd_value, like))


@intrinsic
def swap_pairs(_: Any, vector: Any) -> Any:
    """Return `vector` with each even lane swapped with the next lane."""
    mask = _make_shuffle_mask([lane ^ 1 for lane in range(vector.lane_count)])

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.shuffle_vector(arguments[0], arguments[0], mask)

    return vector(vector), generate_ir


@intrinsic
def load(_: Any, address: Any, like: Any) -> Any:
    """Load a vector of the type of `like` from `address`, which need not be aligned."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[1].type.as_pointer()), align=1)

    return like(types.int64, like), generate_ir


@intrinsic
def load_byte(_: Any, address: Any) -> Any:
    """Load a uint8 from `address`."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()))

    return types.uint8(types.int64), generate_ir


@intrinsic
def _load_word(_: Any, address: Any) -> Any:
    """Load a uint64 from `address`, which need not be aligned."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.int64), generate_ir


@jit_inline
def load_bytes(address: int, byte_count: int) -> np.uint64:
    """Load `min(byte_count, 8)` bytes from `address` as a little-endian uint64."""
    if byte_count >= 8:
        return _load_word(address)
    # An aligned word never crosses a page boundary, so loading the words that contain the bytes cannot fault.
    low_word = _load_word(address & -8)
    high_word = _load_word((address + byte_count - 1) & -8)
    shift = np.uint64(8 * (address & 7))
    # The left shift has two steps because a shift by 64 is undefined.
    word = low_word >> shift | high_word << np.uint64(1) << (np.uint64(63) - shift)
    return word & np.uint64((1 << 8 * byte_count) - 1)


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the number of trailing zero bits of the uint64 `word`, which is 64 if `word` is 0."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        is_zero_undefined = ir.IntType(1)(0)
        return builder.cttz(arguments[0], is_zero_undefined)

    return types.int64(types.uint64), generate_ir


@intrinsic
def load_flags(_: Any, address: Any, like: Any) -> Any:
    """Load one boolean for each lane of `like` from `address`, converted to 0.0 or 1.0."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.VectorType(ir.IntType(8), like.lane_count).as_pointer())
        return builder.uitofp(builder.load(pointer, align=1), arguments[1].type)

    return like(types.int64, like), generate_ir


@intrinsic
def load_spread(_: Any, address: Any, like: Any, repeat_lanes: Any) -> Any:
    """Load elements from `address` into a vector of the type of `like`, repeating each `len(repeat_lanes)` times."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source_type = ir.VectorType(arguments[1].type.element, like.lane_count // repeat_lanes.count)
        value = builder.load(builder.inttoptr(arguments[0], source_type.as_pointer()), align=1)
        mask = _make_shuffle_mask([lane // repeat_lanes.count for lane in range(like.lane_count)])
        return builder.shuffle_vector(value, value, mask)

    return like(types.int64, like, repeat_lanes), generate_ir


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    """Store `vector` at `address`, which need not be aligned."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], arguments[1].type.as_pointer()), align=1)

    return types.void(types.int64, vector), generate_ir


@intrinsic
def store_nontemporal(_: Any, address: Any, vector: Any) -> Any:
    """Store `vector` at `address`, bypassing the cache.

    `address` must be aligned to the size of `vector`. There is no fence, so only the same thread may read the value.
    """

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        byte_count = vector.lane_count * vector.dtype.bitwidth // 8
        value = builder.bitcast(arguments[1], ir.IntType(8 * byte_count)) if byte_count <= 8 else arguments[1]
        pointer = builder.inttoptr(arguments[0], value.type.as_pointer())
        instruction = builder.store(value, pointer, min(byte_count, CACHE_LINE_BYTES))
        instruction.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, vector), generate_ir


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left` × `right` + `addend`, as a fused multiply-add if the processor has one."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return addend(left, right, addend), generate_ir


@jit_inline
def add_scaled_vector(target_address: int, weight: Any, source_address: int, zero: Any) -> None:
    """Add `weight` times the vector at `source_address` to the vector at `target_address`."""
    store(target_address, fma(splat(weight, zero), load(source_address, zero), load(target_address, zero)))


@intrinsic
def divide(_: Any, dividend: Any, divisor: Any) -> Any:
    """Return `dividend` / `divisor` for each lane."""
    return dividend(dividend, divisor), lambda context, builder, _, arguments: builder.fdiv(*arguments)


@intrinsic
def update_max_magnitude(_: Any, maxima: Any, values: Any) -> Any:
    """Return max(`maxima`, abs(`values`)) for each lane, ignoring NaN in `values`."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        maximum, value = arguments
        negated = builder.fneg(value)
        magnitude = builder.select(builder.fcmp_ordered(">", value, negated), value, negated)
        return builder.select(builder.fcmp_ordered(">", magnitude, maximum), magnitude, maximum)

    return maxima(maxima, values), generate_ir


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, computed pairwise in float64."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = arguments[0]
        lane_count = vector.lane_count
        if vector.dtype != types.float64:
            value = builder.fpext(value, ir.VectorType(ir.DoubleType(), lane_count))
        while lane_count > 1:
            lane_count //= 2
            low_half = builder.shuffle_vector(value, value, _make_shuffle_mask([*range(lane_count)]))
            high_half = builder.shuffle_vector(value, value, _make_shuffle_mask([*range(lane_count, 2 * lane_count)]))
            value = builder.fadd(low_half, high_half)
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float64(vector), generate_ir


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Prefetch the cache line that contains `address`. An invalid address does not fault."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        pointer_type = ir.IntType(8).as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        function = declare_llvm_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants select a read, the highest temporal locality, and the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], pointer_type), int32(0), int32(3), int32(1)])

    return types.void(types.int64), generate_ir


@jit_inline
def prefetch_sequential(array: Any, index: int) -> None:
    """Prefetch the address `_PREFETCH_DISTANCE_BYTES` after `array[index]`, for a sequential loop over `array`.

    The hardware prefetcher does not detect a sequential stream that is interleaved with random accesses.
    """
    prefetch(np.int64(array.ctypes.data) + index * array.itemsize + _PREFETCH_DISTANCE_BYTES)
