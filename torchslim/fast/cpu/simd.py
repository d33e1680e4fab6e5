"""Gives Numba's Python a vector of floats, which lives in the processor's registers.

Vectors add, subtract and multiply, with one another and with scalars. An address is an integer that
counts floats, and 0 stands for none.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # In one register.

Vector = Any  # As kernels annotate one.
Table = Any  # Of addresses, on the stack.

jit = register_jitable(error_model="numpy")
inline = register_jitable(error_model="numpy", forceinline=True)

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_REGISTER = ir.VectorType(_FLOAT, LANES)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"vector{width}")
        self.width, self.ir = width, ir.ArrayType(_REGISTER, width // LANES)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.ir)


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _repeated(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


def _places(builder: Any, address: Any, count: Any, registers: int, is_whole: bool) -> Any:
    """Yields each register's pointer, and unless all its lanes count, the mask of those that do."""
    first = _pointer(builder, address, _REGISTER)
    for n in range(registers):
        lanes = ir.VectorType(_INT, LANES)(list(range(n * LANES, (n + 1) * LANES)))
        limit = _repeated(builder, builder.trunc(count, _INT))
        yield (
            builder.gep(first, [_INT(n)]),
            None if is_whole else builder.icmp_signed("<", lanes, limit),
        )


def _whole_or_part(builder: Any, count: Any, registers: int) -> Iterator[bool]:
    """Enters the branch for a whole vector, and then the slower one that needs masks."""
    is_whole = builder.icmp_signed(">=", count, count.type(registers * LANES))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            yield True
        with part:
            yield False


def _masked_load(builder: Any, pointer: Any, mask: Any) -> Any:
    name = f"llvm.masked.load.v{LANES}f32"
    return _call(builder, name, _REGISTER, pointer, _INT(4), mask, _REGISTER(None))


def _load(builder: Any, address: Any, count: Any, registers: int = 1) -> list[Any]:
    slots = [cgutils.alloca_once(builder, _REGISTER) for _ in range(registers)]
    for is_whole in _whole_or_part(builder, count, registers):
        places = _places(builder, address, count, registers, is_whole)
        for slot, (pointer, mask) in zip(slots, places, strict=True):
            if is_whole:
                builder.store(builder.load(pointer, align=4), slot)
            else:
                builder.store(_masked_load(builder, pointer, mask), slot)
    return [builder.load(slot) for slot in slots]


def _store(builder: Any, address: Any, values: Sequence[Any], count: Any) -> None:
    name = f"llvm.masked.store.v{LANES}f32"
    for is_whole in _whole_or_part(builder, count, len(values)):
        for value, (pointer, mask) in zip(
            values, _places(builder, address, count, len(values), is_whole), strict=True
        ):
            if is_whole:
                builder.store(value, pointer, align=4)
            else:
                _call(builder, name, ir.VoidType(), value, pointer, _INT(4), mask)


@intrinsic
def zeros(_: Any, width: Any) -> Any:
    """A vector of zeros. Its width is a constant, and may span several registers."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    kind = _VectorType(width.literal_value)
    return kind(width), lambda *_: kind.ir(None)


@intrinsic
def load(_: Any, address: Any, like: Any, count: Any) -> Any:
    """A vector as wide as `like`. At most `count` floats are read, and the rest are zero."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        return cgutils.pack_array(builder, _load(builder, given[0], given[2], like.ir.count))

    return like(types.int64, like, types.int64), emit


@intrinsic
def load_masked(_: Any, address: Any, count: Any) -> Any:
    """`load` for one register, with no branch. It is the faster in a loop that keeps `count`."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        ((pointer, mask),) = _places(builder, given[0], given[1], 1, False)
        return cgutils.pack_array(builder, [_masked_load(builder, pointer, mask)])

    return _VectorType(LANES)(types.int64, types.int64), emit


@intrinsic
def store(_: Any, address: Any, vector: Any, count: Any) -> Any:
    """Writes a vector, or its first `count` floats if those are fewer."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> None:
        _store(builder, given[0], cgutils.unpack_tuple(builder, given[1]), given[2])

    return types.void(types.int64, vector, types.int64), emit


def _indexer(element: Any, shift: int) -> Any:
    kind = types.CPointer(element)

    @intrinsic
    def from_address(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, given: Any) -> Any:
            return builder.inttoptr(
                builder.shl(given[0], given[0].type(shift)), context.get_value_type(kind)
            )

        return kind(types.int64), emit

    return from_address


# The values from an address on, to read and write by index. The address of bytes counts bytes.
floats, integers, octets = (
    _indexer(types.float32, 2),
    _indexer(types.int64, 2),
    _indexer(types.uint8, 0),
)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts to bring an address into the second-level cache. It need not be a valid one."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer = _pointer(builder, arguments[0], ir.IntType(8))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

    return types.void(types.int64), emit


@intrinsic
def table(_: Any, length: Any) -> Any:
    """Room on the stack for a constant number of addresses."""
    if not isinstance(length, types.IntegerLiteral):
        return None

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), length.literal_value)

    return types.CPointer(types.int64)(length), emit


@intrinsic
def given_or(_: Any, value: Any, default: Any) -> Any:
    """`default if value is None else value`, for integers. The compiler makes the choice."""
    is_absent = value == types.none
    signature = types.int64(value if is_absent else types.int64, types.int64)
    return signature, lambda *given: given[3][int(is_absent)]


@intrinsic
def width_of(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.width)


def _lane_by_lane(kinds: Sequence[Any], operation: Callable[..., Any]) -> Any:
    """Types and emits an operation on vectors, in which a scalar stands for a vector of itself."""
    kind = next(each for each in kinds if isinstance(each, _VectorType))

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        operands = [
            cgutils.unpack_tuple(builder, x)
            if x.type == kind.ir
            else [_repeated(builder, x)] * kind.ir.count
            for x in arguments
        ]
        return cgutils.pack_array(
            builder, [operation(builder, *each) for each in zip(*operands, strict=True)]
        )

    return kind(*(each if each == kind else types.float32 for each in kinds)), emit


def _define(symbols: Sequence[Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:  # `contract` lets a product and a sum fuse.
        return _lane_by_lane(
            (a, b), lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
        )

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        if isinstance(a, _VectorType) or isinstance(b, _VectorType):
            return lambda a, b: apply(a, b)

    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(choose)


_define([operator.add, operator.iadd], "fadd")
_define([operator.sub, operator.isub], "fsub")
_define([operator.mul, operator.imul], "fmul")


@intrinsic
def multiply_add(_: Any, total: Any, a: Any, b: Any, paired: Any) -> Any:
    """`total + a * b`. Unless `paired` is None, each float of `a` and `b` is two bf16 values."""

    def in_floats(builder: Any, total: Any, a: Any, b: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _REGISTER, a, b, total)

    def in_pairs(builder: Any, total: Any, *factors: Any) -> Any:
        pairs = (builder.bitcast(each, ir.VectorType(_INT, LANES)) for each in factors)
        return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _REGISTER, total, *pairs)

    signature, emit = _lane_by_lane((total, a, b), in_floats if paired == types.none else in_pairs)
    return total(*signature.args, paired), lambda *given: emit(*given[:3], given[3][:3])


def _where_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`torch.where(a < b, then, otherwise)`."""
    return _lane_by_lane((a, b, then, otherwise), _where_less)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """`torch.maximum`, which keeps a NaN on either side."""

    def operation(builder: Any, a: Any, b: Any) -> Any:
        return builder.select(
            builder.fcmp_unordered("uno", b, b), b, _where_less(builder, a, b, b, a)
        )

    return _lane_by_lane((a, b), operation)


def _clamp(builder: Any, x: Any, low: Any, high: Any) -> Any:
    x = _where_less(builder, x, low, low, x)
    return _where_less(builder, high, x, high, x)


@intrinsic
def clamp(_: Any, x: Any, low: Any, high: Any) -> Any:
    """`torch.clamp`, which keeps a NaN."""
    return _lane_by_lane((x, low, high), _clamp)


@inline
def copy(source: int, target: int, count: int) -> None:
    """Copies floats, or with no source writes zeros."""
    zero = zeros(LANES)
    for n in range(0, count, LANES):
        store(target + n, load(source + n, zero, count - n) if source else zero, count - n)


def linear_maps(matrices: Sequence[np.ndarray]) -> Any:
    """Makes the function that multiplies vectors in memory by one of some small matrices.

    It is `apply(number, sources, source_shift, targets, target_shift, count, bias, low, high)`. The
    tables hold an address for each column and each row. No address gives zeros, or takes nothing.
    Results are clamped if there is a bias. The matrices become code, so their zeros cost nothing.
    """

    def emit_one(builder: Any, matrix: np.ndarray, *arguments: Any) -> None:
        sources, source_shift, targets, target_shift, count, bias, *bounds = arguments
        columns = []
        for column in range(matrix.shape[1]):
            address, value = builder.load(builder.gep(sources, [_INT(column)])), _REGISTER(None)
            slot = cgutils.alloca_once_value(builder, value)
            with builder.if_then(cgutils.is_not_null(builder, address), likely=True):
                builder.store(_load(builder, builder.add(address, source_shift), count)[0], slot)
            columns.append(builder.load(slot))
        for row, weights in enumerate(matrix.astype(np.float32).tolist()):
            address = builder.load(builder.gep(targets, [_INT(row)]))
            with builder.if_then(cgutils.is_not_null(builder, address), likely=True):
                terms = [
                    builder.fmul(column, _REGISTER([weight] * LANES), flags=["contract"])
                    for column, weight in zip(columns, weights, strict=True)
                    if weight
                ]
                total = functools.reduce(functools.partial(builder.fadd, flags=["contract"]), terms)
                slot = cgutils.alloca_once_value(builder, total)
                with builder.if_then(cgutils.is_not_null(builder, bias)):
                    total = builder.fadd(total, _load(builder, bias, count)[0])
                    limits = (_repeated(builder, each) for each in bounds)
                    builder.store(_clamp(builder, total, *limits), slot)
                _store(builder, builder.add(address, target_shift), [builder.load(slot)], count)

    @intrinsic
    def apply(_: Any, *arguments: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, given: Any) -> None:
            number, *rest = cgutils.unpack_tuple(builder, given[0])
            rest[-2:] = (builder.fptrunc(each, _FLOAT) for each in rest[-2:])
            for n, matrix in enumerate(matrices):
                with builder.if_then(builder.icmp_signed("==", number, number.type(n))):
                    emit_one(builder, matrix, *rest)

        return types.void(types.StarArgTuple(arguments)), emit

    return apply
