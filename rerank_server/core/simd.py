"""Fixed-width vectors for kernels, on LLVM's portable vector types.

LLVM turns the same kernel into AVX-512, AVX2 or NEON code. Operators work lane by lane, and a scalar
or a shorter vector is repeated to fill the lanes. Lane counts are constant powers of two. Indexes are flat,
and nothing is bounds-checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    """Emit a pointer to a `pointee` that starts at an array's flat `index`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _as_vector(context: Any, builder: Any, value: Any, source: Any, vector: Vector) -> Any:
    if isinstance(source, Vector):
        return _join(builder, [value] * (vector.lanes // source.lanes))
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, source, vector.dtype), _I32(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def _common(left: Any, right: Any) -> Vector | None:
    """Return the type in which two operands meet, if one is a vector and the other fits it."""
    vector, other = sorted((left, right), key=lambda operand: -getattr(operand, "lanes", 0))
    if not isinstance(vector, Vector):
        return None
    fits = (
        other.dtype == vector.dtype
        if isinstance(other, Vector)
        else isinstance(other, types.Number | types.Boolean)
    )
    return vector if fits else None


def _define(function: Any, emit: Any, *, compares: bool = False) -> None:
    @type_callable(function)
    def result_type(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Vector | None:
            vector = _common(left, right)
            return Vector(types.boolean, vector.lanes) if vector and compares else vector

        return typer

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _common(*signature.args)
        assert vector is not None
        operands = [
            _as_vector(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)
        ]
        return emit(builder, isinstance(vector.dtype, types.Float), *operands)

    for scalar in (Vector, types.Number, types.Boolean):
        lower_builtin(function, Vector, scalar)(lower)
        if scalar is not Vector:
            lower_builtin(function, scalar, Vector)(lower)


def _arithmetic(on_integers: str, on_floats: str = "") -> Any:
    return lambda builder, is_float, a, b: getattr(builder, on_floats if is_float else on_integers)(a, b)


def _comparison(symbol: str) -> Any:
    """Integers compare as signed, and NaN compares false."""
    return lambda builder, is_float, a, b: (builder.fcmp_ordered if is_float else builder.icmp_signed)(
        symbol, a, b
    )


for _name, _instructions in {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("sdiv", "fdiv"),
    "and": ("and_",),
    "or": ("or_",),
    "xor": ("xor",),
    "lshift": ("shl",),
    "rshift": ("ashr",),
}.items():
    _define(getattr(operator, f"__{_name}__"), _arithmetic(*_instructions))
    _define(getattr(operator, f"__i{_name}__"), _arithmetic(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), compares=True)


def maximum(left: Any, right: Any) -> Any:
    """The larger of each pair of lanes; `right` where either is NaN."""


def minimum(left: Any, right: Any) -> Any:
    """The smaller of each pair of lanes; `right` where either is NaN."""


_define(
    maximum, lambda builder, is_float, a, b: builder.select(_comparison(">")(builder, is_float, a, b), a, b)
)
_define(
    minimum, lambda builder, is_float, a, b: builder.select(_comparison("<")(builder, is_float, a, b), a, b)
)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1], context.get_value_type(vector))
        return builder.load(pointer, align=1)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    assert vector.dtype == array.dtype, f"cannot store {vector} in {array}"

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], args[2].type), align=1)

    return types.none(array, types.intp, vector), emit


def emit_prefetch(builder: Any, pointer: Any) -> None:
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load an element into the cache. Any index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, address(context, builder, array, args[0], args[1], ir.IntType(8)))

    return types.none(array, types.intp), emit


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    """A vector of the value's own type."""
    vector = Vector(types.unliteral(value), lanes.literal_value)
    return vector(vector.dtype, lanes), lambda context, builder, _, args: _as_vector(
        context, builder, args[0], vector.dtype, vector
    )


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    vector = _common(if_true, if_false)
    assert vector is not None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = [_as_vector(context, builder, args[i], signature.args[i], vector) for i in (1, 2)]
        return builder.select(args[0], *chosen)

    return vector(mask, if_true, if_false), emit


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert by value. Floats are cut toward zero, and integers wrap."""
    source, result = vector.dtype, Vector(dtype.dtype, vector.lanes)
    if isinstance(source, types.Float):
        instruction = "fpext" if isinstance(result.dtype, types.Float) else "fptosi"
    elif isinstance(result.dtype, types.Float):
        instruction = "sitofp"
    elif result.dtype.bitwidth < source.bitwidth:
        instruction = "trunc"
    else:
        instruction = "sext" if source.signed else "zext"
    return result(vector, dtype), lambda context, builder, _, args: getattr(builder, instruction)(
        args[0], context.get_value_type(result)
    )


@intrinsic
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    result = Vector(dtype.dtype, vector.lanes)
    return result(vector, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def count(_: Any, mask: Any) -> Any:
    """How many lanes are true."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.intp)))

    return types.intp(mask), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, added in halves, so that floats give the same result on every CPU."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, add = args[0], builder.fadd if isinstance(vector.dtype, types.Float) else builder.add
        while (half := value.type.count // 2) > 0:
            value = add(*(_shuffle(builder, value, value, list(range(at, at + half))) for at in (0, half)))
        return builder.extract_element(value, _I32(0))

    return vector.dtype(vector), emit


@intrinsic(prefer_literal=True)
def load_each(_: Any, array: Any, starts: Any, at: Any, pieces: Any, lanes: Any) -> Any:
    """Join runs of `lanes` elements that begin at `starts[at]`, `starts[at + 1]`, and so on."""
    piece = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        runs = []
        for offset in range(pieces.literal_value):
            index = builder.add(args[2], args[2].type(offset))
            start = builder.load(
                address(context, builder, starts, args[1], index, context.get_value_type(starts.dtype))
            )
            start = context.cast(builder, start, starts.dtype, types.intp)
            pointer = address(context, builder, array, args[0], start, context.get_value_type(piece))
            runs.append(builder.load(pointer, align=1))
        return _join(builder, runs)

    return Vector(array.dtype, pieces.literal_value * piece.lanes)(
        array, starts, types.intp, pieces, lanes
    ), emit


@intrinsic(prefer_literal=True)
def load_repeated(_: Any, array: Any, at: Any, pieces: Any, lanes: Any) -> Any:
    """Join `lanes` copies of `array[at]`, then of `array[at + 1]`, and so on."""
    piece = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element, n_pieces = context.get_value_type(array.dtype), pieces.literal_value
        if piece.lanes < 64:  # several pieces share a register, which one byte shuffle fills
            values = builder.load(
                address(context, builder, array, args[0], args[1], ir.VectorType(element, n_pieces)), align=1
            )
            return _shuffle(builder, values, values, [i for i in range(n_pieces) for _ in range(piece.lanes)])
        indexes = [builder.add(args[1], args[1].type(offset)) for offset in range(n_pieces)]
        values = [
            builder.load(address(context, builder, array, args[0], index, element)) for index in indexes
        ]
        return _join(builder, [_as_vector(context, builder, value, array.dtype, piece) for value in values])

    return Vector(array.dtype, pieces.literal_value * piece.lanes)(array, types.intp, pieces, lanes), emit


def _join(builder: Any, runs: list[Any]) -> Any:
    while len(runs) > 1:
        pairs = zip(runs[::2], runs[1::2], strict=True)
        runs = [_shuffle(builder, a, b, list(range(2 * a.type.count))) for a, b in pairs]
    return runs[0]


def _has_avx512(context: Any) -> bool:
    return "+avx512bw" in context.codegen().magic_tuple()[2].split(",")


@intrinsic
def has_wide_registers(_: Any) -> Any:
    """A constant: whether the CPU that the kernel is compiled for has 64-byte vectors."""
    return types.boolean(), lambda context, *_: context.get_constant(types.boolean, _has_avx512(context))


@intrinsic(prefer_literal=True)
def look_up(_: Any, table: Any, start: Any, size: Any, positions: Any, at: Any) -> Any:
    """Return `table[start + positions[at + lane]]` in 16 lanes: float32 values for bytes below `size`."""
    result = Vector(types.float32, 16)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, byte = context.get_value_type(result), ir.IntType(8)

        def read(array: int, offset: Any, pointee: Any) -> Any:
            index = builder.add(args[array + 1], args[1].type(offset) if isinstance(offset, int) else offset)
            return builder.load(
                address(context, builder, signature.args[array], args[array], index, pointee), align=1
            )

        if not _has_avx512(context):  # plain loads beat the gather instructions and 8-lane permutes
            values = ir.Constant(floats, ir.Undefined)
            for lane in range(16):
                value = read(0, builder.zext(read(3, lane, byte), args[1].type), floats.element)
                values = builder.insert_element(values, value, _I32(lane))
            return values
        picks = builder.zext(read(3, 0, ir.VectorType(byte, 16)), ir.VectorType(_I32, 16))
        parts = [
            _call(
                builder,
                "llvm.x86.avx512.vpermi2var.ps.512",
                floats,
                read(0, first, floats),
                picks,
                read(0, first + 16, floats),
            )
            for first in range(0, size.literal_value, 32)
        ]
        bit = 32
        while len(parts) > 1:
            upper = builder.icmp_unsigned("!=", builder.and_(picks, picks.type([bit] * 16)), picks.type(None))
            parts, bit = (
                [builder.select(upper, b, a) for a, b in zip(parts[::2], parts[1::2], strict=True)],
                2 * bit,
            )
        return parts[0]

    return result(table, types.intp, size, positions, types.intp), emit
