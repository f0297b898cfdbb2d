"""Adds to Numba what the kernels need: vectors as wide as the CPU's, pointers, and memory on the stack.

Vectors hold float32. The operators + - * / and < > >= == work lane by lane, and a number stands for a vector of it.

A function with `@intrinsic` emits LLVM's instructions. Numba calls it with a context, which callers do not pass, and
with the types of the arguments. It returns its signature, and the function that emits the instructions.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from omni_backend.ops.grouped import FP4_VALUES
from omni_backend.ops.native.target import host_target

TARGET = host_target()
LANES = TARGET.lanes
HAS_BFLOAT16_DOT = TARGET.has_bfloat16_dot
HAS_BYTE_DOT = TARGET.has_byte_dot
CACHE_LINE = 64  # bytes

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_INT32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    pass


class _MaskType(types.Type):
    pass


_vector = _VectorType("vector")
_mask = _MaskType("mask")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLAGS))

Vector = Annotated[Any, _vector]
Vectors = Annotated[Any, types.CPointer(_vector)]  # must be aligned, as memory on the stack is

# The kernels use no Python objects, no heap and no exceptions, so their machine code runs without Numba.
OPTIONS = {"_nrt": False, "error_model": "numpy"}


def numba_type(annotation: Any) -> Any:
    """Returns Numba's type for one of the annotations that the kernels use."""
    if get_origin(annotation) is Annotated:
        _, kind = get_args(annotation)
        return types.CPointer(getattr(types, kind)) if isinstance(kind, str) else kind
    if hasattr(annotation, "_fields"):
        fields = [numba_type(field) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    return {int: types.int64, float: types.float32, bool: types.boolean}[annotation]


def jit(function: Callable[..., Any], always_inline: bool = False) -> Any:
    """Compiles a function once, for the types that its parameters are annotated with."""
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(numba_type(parameter.annotation) for parameter in parameters)
    options = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": always_inline}
    return numba.njit([signature], **options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compiles a function into each of its callers, where a loop over a constant argument is then unrolled."""
    return jit(function, always_inline=True)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == _vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first_lane = builder.insert_element(ir.Constant(_FLOATS, None), number, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, _words(0))


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _define_operator(operators: list[Any], result: Any, emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = _as_vector(context, builder, left, args[0])
            second = _as_vector(context, builder, right, args[1])
            return emit(builder, first, second)

        return result(left, right), generate

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    def choose_implementation(left: Any, right: Any) -> Any:
        return implementation if _vector in (left, right) else None

    for each in operators:
        overload(each, inline="always")(choose_implementation)


# With `contract`, a product and a sum may become one fused instruction.
_FUSE = ["contract"]
_define_operator([operator.add, operator.iadd], _vector, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define_operator([operator.sub, operator.isub], _vector, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define_operator([operator.mul, operator.imul], _vector, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_define_operator([operator.truediv], _vector, lambda builder, a, b: builder.fdiv(a, b))
_define_operator([operator.lt], _mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_operator([operator.gt], _mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define_operator([operator.ge], _mask, lambda builder, a, b: builder.fcmp_ordered(">=", a, b))
_define_operator([operator.eq], _mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Returns a vector with the number in every lane."""
    return _vector(number), lambda context, builder, signature, args: _as_vector(context, builder, number, args[0])


@intrinsic
def lane_indices(_: Any) -> Any:
    return _vector(), lambda *_: ir.Constant(_FLOATS, [float(lane) for lane in range(LANES)])


@intrinsic
def first_lane(_: Any, vector: Any) -> Any:
    return types.float32(vector), lambda context, builder, signature, args: builder.extract_element(args[0], _INT32(0))


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _as_vector(context, builder, chosen, args[1])
        second = _as_vector(context, builder, other, args[2])
        return builder.select(args[0], first, second)

    return _vector(mask, chosen, other), generate


@intrinsic
def even_and_odd(_: Any, first: Any, second: Any) -> Any:
    """Returns the even lanes and the odd lanes of two vectors that are laid end to end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        orders = [ir.Constant(_WORDS, list(range(start, 2 * LANES, 2))) for start in (0, 1)]
        halves = [builder.shuffle_vector(args[0], args[1], order) for order in orders]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_vector, 2)(first, second), generate


@intrinsic
def power_of_two(_: Any, rounded: Any) -> Any:
    """Returns 2 ** n, where the lowest bits of each lane hold the integer n."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        exponent = builder.add(builder.bitcast(args[0], _WORDS), _words(127))
        return builder.bitcast(builder.shl(exponent, _words(23)), _FLOATS)

    return _vector(rounded), generate


def _element(builder: Any, pointer: Any, index: Any, element: Any, loaded: Any) -> Any:
    """Returns a pointer to a `loaded` at an index. `pointer` may also be an address."""
    cast = builder.inttoptr if isinstance(pointer.type, ir.IntType) else builder.bitcast
    return builder.bitcast(builder.gep(cast(pointer, element.as_pointer()), [index]), loaded.as_pointer())


@intrinsic
def load(_: Any, floats: Any, index: Any) -> Any:
    """Loads the vector that starts at `floats[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_element(builder, args[0], args[1], ir.FloatType(), _FLOATS), align=4)

    return _vector(floats, types.int64), generate


@intrinsic
def store(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _element(builder, args[0], args[1], ir.FloatType(), _FLOATS), align=4)

    return types.none(floats, types.int64, vector), generate


@intrinsic
def load_bfloat16(_: Any, address: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = builder.load(_element(builder, args[0], args[1], ir.IntType(16), _HALVES), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _words(16)), _FLOATS)

    return _vector(address, types.int64), generate


def _rounded_to_bfloat16(builder: Any, vector: Any) -> Any:
    if HAS_BFLOAT16_DOT:  # such a CPU has an instruction for it, which rounds denormals to 0
        kind = ir.FunctionType(ir.VectorType(_BFloat16(), LANES), [_FLOATS])
        convert = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.cvtneps2bf16.512")
        return builder.bitcast(builder.call(convert, [vector]), _HALVES)
    bits = builder.bitcast(vector, _WORDS)
    is_odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    nearest = builder.add(builder.add(bits, _words(0x7FFF)), is_odd)
    rounded = builder.select(builder.fcmp_ordered("==", vector, vector), nearest, bits)
    return builder.trunc(builder.lshr(rounded, _words(16)), _HALVES)


@intrinsic
def store_bfloat16(_: Any, address: Any, index: Any, vector: Any) -> Any:
    """Rounds to the nearest bfloat16, with ties to even. A NaN stays one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = _rounded_to_bfloat16(builder, args[2])
        builder.store(halves, _element(builder, args[0], args[1], ir.IntType(16), _HALVES), align=2)

    return types.none(address, types.int64, vector), generate


@intrinsic
def unpack_bfloat16(_: Any, lanes: Any, index: Any) -> Any:
    """Returns the first or the second of the two bfloat16 values in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], _WORDS)
        first = builder.shl(words, _words(16))
        second = builder.and_(words, _words(-(1 << 16)))
        return builder.bitcast(builder.select(cgutils.is_null(builder, args[1]), first, second), _FLOATS)

    return _vector(lanes, types.int64), generate


@intrinsic
def unpack_int8(_: Any, lanes: Any, index: Any) -> Any:
    """Returns one of the four int8 values in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits_above = builder.sub(_INT32(24), builder.mul(args[1], _INT32(8)))
        shifts = builder.insert_element(_words(0), bits_above, _INT32(0))
        highest = builder.shl(builder.bitcast(args[0], _WORDS), builder.shuffle_vector(shifts, shifts, _words(0)))
        return builder.sitofp(builder.ashr(highest, _words(24)), _FLOATS)

    return _vector(lanes, types.int32), generate


def _shifted(builder: Any, lanes: Any, index: Any, bits: int) -> Any:
    """Returns the lanes as integers, shifted so that the field of so many bits at `index` is their lowest."""
    shifts = builder.insert_element(_words(0), builder.mul(index, _INT32(bits)), _INT32(0))
    return builder.lshr(builder.bitcast(lanes, _WORDS), builder.shuffle_vector(shifts, shifts, _words(0)))


def _look_up(builder: Any, table: Sequence[float], indices: Any) -> Any:
    """Returns the entries of a table of 16 that the lowest 4 bits of each lane name. It needs AVX-512."""
    kind = ir.FunctionType(_FLOATS, [_FLOATS, _WORDS])
    permute = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.permvar.sf.512")
    return builder.call(permute, [ir.Constant(_FLOATS, list(table)), indices])


def _unsigned_reader(bits: int) -> Any:
    @intrinsic
    def read_field(_: Any, lanes: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            shifted = _shifted(builder, args[0], args[1], bits)
            if 1 << bits == LANES:
                return _look_up(builder, [float(code) for code in range(LANES)], shifted)
            return builder.sitofp(builder.and_(shifted, _words((1 << bits) - 1)), _FLOATS)

        return _vector(lanes, types.int32), generate

    return read_field


# Each returns one of the unsigned integers of that width in each lane.
unsigned_4_bits = _unsigned_reader(4)
unsigned_8_bits = _unsigned_reader(8)


@intrinsic
def fp4_numbers(_: Any, lanes: Any, index: Any) -> Any:
    """Returns one of the eight FP4 values in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _shifted(builder, args[0], args[1], bits=4)
        if len(FP4_VALUES) == LANES:
            return _look_up(builder, FP4_VALUES, code)
        # From the code 2 on, the three low bits are the top of a float32's exponent and mantissa, counted from 0.5.
        magnitude = builder.and_(code, _words(7))
        one_half = _words(0x3F000000)
        normal = builder.add(builder.shl(magnitude, _words(22)), one_half)
        subnormal = builder.and_(builder.neg(magnitude), one_half)
        unsigned = builder.select(builder.icmp_signed(">", magnitude, _words(1)), normal, subnormal)
        sign = builder.shl(builder.and_(code, _words(8)), _words(28))
        return builder.bitcast(builder.or_(unsigned, sign), _FLOATS)

    return _vector(lanes, types.int32), generate


@intrinsic
def half_bytes(_: Any, lanes: Any, index: Any) -> Any:
    """Returns the low or the high 4 bits of each byte, as a byte."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.and_(_shifted(builder, args[0], args[1], bits=4), _words(0x0F0F0F0F)), _FLOATS)

    return _vector(lanes, types.int32), generate


@intrinsic
def unsigned_bytes(_: Any, lanes: Any) -> Any:
    """Adds 128 to each signed byte, which gives an unsigned one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.xor(builder.bitcast(args[0], _WORDS), _words(0x80808080)), _FLOATS)

    return _vector(lanes), generate


@intrinsic
def store_low_bytes(_: Any, floats: Any, vector: Any, by_parity: Any) -> Any:
    """Stores the lowest byte of each lane. With `by_parity`, the even ones of each eight come before the odd ones."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), LANES)
        low_bytes = builder.trunc(builder.bitcast(args[1], _WORDS), kind)
        order = sorted(range(LANES), key=lambda lane: (lane // 8, lane % 2))
        reordered = builder.shuffle_vector(low_bytes, low_bytes, ir.Constant(_WORDS, order))
        builder.store(builder.select(args[2], reordered, low_bytes), builder.bitcast(args[0], kind.as_pointer()), 4)

    return types.none(floats, vector, types.boolean), generate


@intrinsic
def add_byte_dot(_: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Adds to the bits of each lane the dot product of four unsigned and four signed bytes. It needs HAS_BYTE_DOT."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not HAS_BYTE_DOT:  # Numba also compiles a branch that is never taken
            return args[0]
        # Newer versions of LLVM take vectors of bytes here, and convert this older form as they read it.
        kind = ir.FunctionType(_WORDS, [_WORDS] * 3)
        dot = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}")
        return builder.bitcast(builder.call(dot, [builder.bitcast(lanes, _WORDS) for lanes in args]), _FLOATS)

    return _vector(total, unsigned, signed), generate


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_PAIRS = ir.VectorType(_BFloat16(), 2 * LANES)


@intrinsic
def add_bfloat16_dot(_: Any, total: Any, first: Any, second: Any) -> Any:
    """Adds to each lane the dot product of two pairs of bfloat16 values. Call it only if HAS_BFLOAT16_DOT."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not HAS_BFLOAT16_DOT:  # Numba also compiles a branch that is never taken
            return args[0]
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _BFLOAT16_PAIRS, _BFLOAT16_PAIRS])
        dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        pairs = [builder.bitcast(lanes, _BFLOAT16_PAIRS) for lanes in args[1:]]
        return builder.call(dot, [args[0], *pairs])

    return _vector(total, first, second), generate


@intrinsic
def bfloat16_pairs(_: Any, first: Any, second: Any) -> Any:
    """Rounds two vectors to bfloat16, and returns a value of each in every lane. Call it only if HAS_BFLOAT16_DOT."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not HAS_BFLOAT16_DOT:
            return args[0]
        kind = ir.FunctionType(_BFLOAT16_PAIRS, [_FLOATS, _FLOATS])
        convert = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.cvtne2ps2bf16.512")
        end_to_end = builder.call(convert, [args[1], args[0]])
        order = [lane + half * LANES for lane in range(LANES) for half in range(2)]
        pairs = builder.shuffle_vector(end_to_end, end_to_end, ir.Constant(ir.VectorType(_INT32, 2 * LANES), order))
        return builder.bitcast(pairs, _FLOATS)

    return _vector(first, second), generate


@intrinsic
def offset(_: Any, pointer: Any, count: Any) -> Any:
    """Returns the pointer that is so many elements further on."""
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], ir.IntType(64))


@intrinsic
def as_floats(_: Any, pointer: Any) -> Any:
    """Reads an address, or a pointer to vectors, as a pointer to single values."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _element(builder, args[0], _INT32(0), ir.FloatType(), ir.FloatType())

    return types.CPointer(types.float32)(pointer), generate


@intrinsic
def keep_in_memory(_: Any, pointer: Any) -> Any:
    """Stops LLVM from carrying the values at a pointer in registers past this point, when there are too few of them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), [args[0].type]), "", "r,~{memory}", args, side_effect=True)

    return types.none(pointer), generate


def _stack_allocator(element: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(_: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            return None

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = context.get_value_type(element)
            with builder.goto_block(builder.function.entry_basic_block):
                builder.position_at_start(builder.block)
                memory = builder.alloca(ir.ArrayType(kind, count.literal_value))
            memory.align = CACHE_LINE
            return builder.bitcast(memory, kind.as_pointer())

        return types.CPointer(element)(count), generate

    return allocate


# Each returns memory for so many elements, which lasts until its caller returns. The count must be a named constant.
stack_vectors = _stack_allocator(_vector)
stack_floats = _stack_allocator(types.float32)
stack_ints = _stack_allocator(types.int64)


def _prefetcher(for_writing: bool) -> Any:
    @intrinsic
    def fetch(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
            into_l2 = _INT32(2)
            is_data = _INT32(1)
            builder.call(function, [pointer, _INT32(int(for_writing)), into_l2, is_data])

        return types.none(types.int64), generate

    return fetch


# Each starts to fetch the cache line at an address. Any address is allowed.
prefetch = _prefetcher(for_writing=False)
prefetch_for_writing = _prefetcher(for_writing=True)
