"""A small language for SIMD kernels: Python expressions that emit LLVM IR, compiled for this CPU.

A kernel's Python code runs once, so its loops are unrolled and its offsets become constants. LLVM's
auto-vectorizer gives up on loops as short as a quantized block, which is up to ten times slower.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
FEATURES = llvm.get_host_cpu_features()
HAS_AVX2 = bool(FEATURES.get("avx2"))
# The number of floats in a register. A CPU with 4 has twice the registers, and uses them in pairs.
WIDTH = 16 if FEATURES.get("avx512f") else 8
_engines: list[llvm.ExecutionEngine] = []  # compiled code lives only as long as its engine
# Beside a vector, a scalar is broadcast, and a list is a vector of constants.
Operand: TypeAlias = "Value | float | list[int]"


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        name = on_floats if self.element == F32 else on_ints
        return self._new(getattr(self.builder, name)(self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or a vector in the kernel that is being emitted."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes = getattr(value.type, "count", 0)
        self.element = value.type.element if self.lanes else value.type

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __floordiv__ = __truediv__ = _operator("udiv", "fdiv")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def _new(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other if other.lanes == self.lanes else other.broadcast(self.lanes)
        return self._new(self.ir.type(other))

    def _type(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def broadcast(self, lanes: int) -> "Value":
        vector = ir.VectorType(self.element, 1)(None)
        return self._new(self.builder.insert_element(vector, self.ir, I32(0))).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Pick these lanes. The lanes of `second` are numbered after this vector's."""
        order = list(lanes)
        constant = ir.VectorType(I32, len(order))(order)
        return self._new(self.builder.shuffle_vector(self.ir, (second or self).ir, constant))

    def registers(self) -> list["Value"]:
        return [self.shuffle(range(at, at + WIDTH)) for at in range(0, self.lanes, WIDTH)]

    def widen(self, element: ir.Type = I32) -> "Value":
        return self._new(self.builder.zext(self.ir, self._type(element)))

    def truncate(self) -> "Value":
        return self._new(self.builder.trunc(self.ir, self._type(I8)))

    def bitcast(self, element: ir.Type) -> "Value":
        bits = [getattr(kind, "width", 32) for kind in (self.element, element)]
        kind = ir.VectorType(element, self.lanes * bits[0] // bits[1]) if self.lanes else element
        return self._new(self.builder.bitcast(self.ir, kind))

    def to_float(self) -> "Value":
        """Convert signed integers to floats."""
        return self._new(self.builder.sitofp(self.ir, self._type(F32)))

    def where_nonzero(self, value: Operand) -> "Value":
        """Give `value` in the lanes that are not zero, and zero in the others."""
        condition = self.builder.icmp_unsigned("!=", self.ir, self.like(0).ir)
        return self._new(self.builder.select(condition, self.like(value).ir, self.like(0).ir))

    def _pick(self, comparison: str, other: Operand) -> "Value":
        keep = self.builder.icmp_signed(comparison, self.ir, bound := self.like(other).ir)
        return self._new(self.builder.select(keep, self.ir, bound))

    def minimum(self, other: Operand) -> "Value":
        return self._pick("<", other)

    def maximum(self, other: Operand) -> "Value":
        return self._pick(">", other)

    def fma(self, factor: Operand, term: "Value") -> "Value":
        product = self.builder.fmul(self.ir, self.like(factor).ir, flags=("contract",))
        return self._new(self.builder.fadd(product, self.like(term).ir, flags=("contract",)))

    def pinned(self) -> "Value":
        """Compute this register now. LLVM would defer a chain of sums, and spill its terms."""
        if not HAS_AVX2:  # other CPUs name their registers in other ways
            return self
        kind = ir.FunctionType(self.ir.type, [self.ir.type])
        return self._new(self.builder.asm(kind, "", "=v,0", [self.ir], True))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        value = self
        while (half := value.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return self._new(self.builder.extract_element(value.ir, I32(0)))

    def dots_of_four(self, signed: "Value") -> "Value":
        """Multiply 32 unsigned 7-bit bytes by 32 signed bytes, into eight sums. This needs AVX2."""
        pairs = self.intrinsic("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), signed.ir)
        return pairs.intrinsic("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs.like(1).ir)

    def intrinsic(self, name: str, result: ir.Type, *more: ir.Value) -> "Value":
        kind = ir.FunctionType(result, [operand.type for operand in (self.ir, *more)])
        function = self.builder.module.declare_intrinsic(name, fnty=kind)
        return self._new(self.builder.call(function, [self.ir, *more]))

    def lookup_bytes(self, entries: Sequence[int]) -> "Value":
        """Look up each lane in a table of 16 bytes. LLVM turns this into one byte shuffle."""
        table, result = ir.VectorType(I8, 16)(list(entries)), self.ir
        for lane in map(I32, range(self.lanes)):
            entry = self.builder.extract_element(table, self.builder.extract_element(self.ir, lane))
            result = self.builder.insert_element(result, entry, lane)
        return self._new(result)

    def lookup(self, table: np.ndarray) -> "Value":
        """Look up this scalar in a table of floats, which must outlive the compiled code."""
        return (self.widen(I64) * 4 + table.ctypes.data).load(F32)

    def spill(self) -> Callable[[int], "Value"]:
        """Store the floats, and return a loader of one lane. A broadcast from memory is free."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(self.ir.type)
        self.builder.store(self.ir, slot)
        # LLVM must assume that this empty instruction changes the slot, so it keeps the loads.
        self.builder.asm(
            ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], True
        )
        address = self._new(self.builder.ptrtoint(slot, I64))
        return lambda lane: (address + 4 * lane).load(F32)

    def allocate(self) -> "Value":
        """Reserve this many bytes on the stack, and return their address."""
        slot = self.builder.alloca(I8, self.ir)
        slot.align = 64
        return self._new(self.builder.ptrtoint(slot, I64))

    # The remaining methods treat this value as an address.

    def _pointer(self, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.ir, kind.as_pointer())

    def load(self, element: ir.Type, lanes: int = 0) -> "Value":
        kind = ir.VectorType(element, lanes) if lanes else element
        return self._new(self.builder.load(self._pointer(kind), align=1, typ=kind))

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self._pointer(value.ir.type), align=1)

    def prefetch(self) -> None:
        """Prefetch the address, which need not be mapped."""
        to_read_into_l2 = I32(0), I32(2), I32(1)
        self._new(self._pointer(I8)).intrinsic("llvm.prefetch.p0", ir.VoidType(), *to_read_into_l2)


def zeros(near: Value, lanes: int, count: int) -> list[Value]:
    return [Value(near.builder, ir.VectorType(F32, lanes)(None))] * count


@contextlib.contextmanager
def loop(stop: Value, step: int, sums: list[Value]) -> Iterator[Value]:
    """Emit a do-while loop from 0. `sums` start at zero, and the body may replace their items."""
    builder = stop.builder
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index, *carried = (builder.phi(value.ir.type) for value in (stop, *sums))
    sums[:] = [Value(builder, phi) for phi in carried]
    yield Value(builder, index)
    next_index = Value(builder, index) + step
    for phi, value in zip((index, *carried), (next_index, *sums), strict=True):
        phi.add_incoming(phi.type(None), before)
        phi.add_incoming(value.ir, builder.block)
    builder.cbranch(builder.icmp_signed("<", next_index.ir, stop.ir), body, after)
    builder.position_at_end(after)


@functools.cache
@global_compiler_lock
def compiled(emit: Callable[..., None], *constants: object) -> int:
    """Compile a function of six integers, which `emit` gets after `constants`. Give its address."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(*constants, *(Value(builder, argument) for argument in function.args))
    builder.ret_void()
    cpu, features = llvm.get_host_cpu_name(), FEATURES.flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=3, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")
