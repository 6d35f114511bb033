"""Python expressions that write LLVM's vector code, and its compiler for this CPU.

A kernel's Python runs once, so its loops unroll and its offsets become constants. An automatic
vectorizer gives up on loops as short as a quantized block, at up to ten times the cost.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
FEATURES = llvm.get_host_cpu_features()
HAS_AVX2 = bool(FEATURES.get("avx2"))
# The floats in a register. Narrower CPUs have twice as many registers, and use them in pairs.
WIDTH = 16 if FEATURES.get("avx512f") else 8
_engines: list[Any] = []  # they own the code


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        name = on_floats if self.element == F32 else on_ints
        return self._new(getattr(self.builder, name)(self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or a vector. Beside a vector, a scalar is repeated and a list is a constant."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes = getattr(value.type, "count", 0)
        self.element = value.type.element if self.lanes else value.type

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __floordiv__ = __truediv__ = _operator("udiv", "fdiv")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def _new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other if other.lanes == self.lanes else other.repeated(self.lanes)
        return self._new(self.ir.type(other))

    def _type(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def repeated(self, lanes: int) -> "Value":
        vector = ir.VectorType(self.element, 1)(None)
        return self._new(self.builder.insert_element(vector, self.ir, I32(0))).take([0] * lanes)

    def take(self, lanes: Iterable[int]) -> "Value":
        order = list(lanes)
        constant = ir.VectorType(I32, len(order))(order)
        return self._new(self.builder.shuffle_vector(self.ir, self.ir, constant))

    def joined(self, other: "Value") -> "Value":
        order = ir.VectorType(I32, 2 * self.lanes)(list(range(2 * self.lanes)))
        return self._new(self.builder.shuffle_vector(self.ir, other.ir, order))

    def registers(self) -> list["Value"]:
        return [self.take(range(at, at + WIDTH)) for at in range(0, self.lanes, WIDTH)]

    def wide(self, element: Any = I32) -> "Value":
        return self._new(self.builder.zext(self.ir, self._type(element)))

    def low_bytes(self) -> "Value":
        return self._new(self.builder.trunc(self.ir, self._type(I8)))

    def seen_as(self, element: Any) -> "Value":
        """The same bits."""
        bits = [getattr(each, "width", 32) for each in (self.element, element)]
        kind = ir.VectorType(element, self.lanes * bits[0] // bits[1]) if self.lanes else element
        return self._new(self.builder.bitcast(self.ir, kind))

    def floats(self) -> "Value":
        """Of signed integers."""
        return self._new(self.builder.sitofp(self.ir, self._type(F32)))

    def if_any(self, value: Any) -> "Value":
        """`value` where this is not zero, and zero elsewhere."""
        condition = self.builder.icmp_unsigned("!=", self.ir, self.like(0).ir)
        return self._new(self.builder.select(condition, self.like(value).ir, self.like(0).ir))

    def at_most(self, other: "Value") -> "Value":
        less = self.builder.icmp_signed("<", self.ir, other.ir)
        return self._new(self.builder.select(less, self.ir, other.ir))

    def times_plus(self, factor: "Value | float", term: "Value") -> "Value":
        product = self.builder.fmul(self.ir, self.like(factor).ir, flags=("contract",))
        return self._new(self.builder.fadd(product, self.like(term).ir, flags=("contract",)))

    def now(self) -> "Value":
        """This register, computed here. LLVM would put off a chain of sums, and spill its terms."""
        if not HAS_AVX2:  # other CPUs name their registers in other ways
            return self
        kind = ir.FunctionType(self.ir.type, [self.ir.type])
        return self._new(self.builder.asm(kind, "", "=v,0", [self.ir], True))

    def at_least(self, other: Any) -> "Value":
        more = self.builder.icmp_signed(">", self.ir, bound := self.like(other).ir)
        return self._new(self.builder.select(more, self.ir, bound))

    def total(self, combine: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        value = self
        while (half := value.lanes // 2) > 0:
            value = combine(value.take(range(half)), value.take(range(half, 2 * half)))
        return self._new(self.builder.extract_element(value.ir, I32(0)))

    def dots_of_four(self, signed: "Value") -> "Value":
        """32 unsigned bytes of up to 7 bits times 32 signed ones, in eight sums. It needs AVX2."""
        pairs = self.intrinsic("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), signed.ir)
        return pairs.intrinsic("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs.like(1).ir)

    def intrinsic(self, name: str, result: Any, *more: Any) -> "Value":
        kind = ir.FunctionType(result, [each.type for each in (self.ir, *more)])
        function = self.builder.module.declare_intrinsic(name, fnty=kind)
        return self._new(self.builder.call(function, [self.ir, *more]))

    def among(self, sixteen: Sequence[int]) -> "Value":
        """Each lane's entry of a table of bytes. LLVM makes one byte shuffle of this."""
        table, found = ir.VectorType(I8, 16)(list(sixteen)), self.ir
        for lane in map(I32, range(self.lanes)):
            entry = self.builder.extract_element(table, self.builder.extract_element(self.ir, lane))
            found = self.builder.insert_element(found, entry, lane)
        return self._new(found)

    def entry_of(self, table: np.ndarray) -> "Value":
        """The table, of floats, must outlive the code."""
        return (self.wide(I64) * 4 + table.ctypes.data).load(F32)

    def in_memory(self) -> Callable[[int], "Value"]:
        """Reads a lane of these floats. Repeating one from memory is free; from a register, not."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(self.ir.type)
        self.builder.store(self.ir, slot)
        # An empty instruction that might change the slot, so that LLVM keeps the loads.
        self.builder.asm(
            ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], True
        )
        address = self._new(self.builder.ptrtoint(slot, I64))
        return lambda lane: (address + 4 * lane).load(F32)

    def scratch(self) -> "Value":
        """The address of this many bytes of the stack."""
        slot = self.builder.alloca(I8, self.ir)
        slot.align = 64
        return self._new(self.builder.ptrtoint(slot, I64))

    # The rest take this value for an address.

    def _pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.ir, kind.as_pointer())

    def load(self, element: Any, lanes: int = 0) -> "Value":
        kind = ir.VectorType(element, lanes) if lanes else element
        return self._new(self.builder.load(self._pointer(kind), align=1, typ=kind))

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self._pointer(value.ir.type), align=1)

    def prefetch(self) -> None:
        """The address need not exist."""
        to_read_into_l2 = I32(0), I32(2), I32(1)
        self._new(self._pointer(I8)).intrinsic("llvm.prefetch.p0", ir.VoidType(), *to_read_into_l2)


def zeros(near: Value, lanes: int, count: int) -> list[Value]:
    return [Value(near.builder, ir.VectorType(F32, lanes)(None))] * count


@contextlib.contextmanager
def loop(stop: Value, step: int, sums: list[Value]) -> Iterator[Value]:
    """Counts from 0, at least once. The body may replace `sums`, which are `zeros`."""
    builder = stop.builder
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index, *carried = (builder.phi(each.ir.type) for each in (stop, *sums))
    sums[:] = [Value(builder, phi) for phi in carried]
    yield Value(builder, index)
    following = Value(builder, index) + step
    for phi, value in zip((index, *carried), (following, *sums), strict=True):
        phi.add_incoming(phi.type(None), before)
        phi.add_incoming(value.ir, builder.block)
    builder.cbranch(builder.icmp_signed("<", following.ir, stop.ir), body, after)
    builder.position_at_end(after)


@functools.cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(llvm.get_process_triple())


@global_compiler_lock
def compiled(write: Callable[..., None], arguments: int) -> int:
    """The address of the function that `write` writes, given that many 64-bit integers."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    write(*(Value(builder, argument) for argument in function.args))
    builder.ret_void()
    cpu, features = llvm.get_host_cpu_name(), FEATURES.flatten()
    machine = _target().create_target_machine(cpu, features, opt=3, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")
