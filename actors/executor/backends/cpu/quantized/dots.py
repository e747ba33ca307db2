"""Each CPU's way to multiply bytes, and add four products into each 32-bit lane.

All give the same exact sums. They differ in whether the weights that they take are signed.
"""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

from ringmill.actors.executor.backends.cpu.quantized.activations import LARGEST_LEVEL
from ringmill.actors.executor.backends.cpu.quantized.panels import STEP
from ringmill.actors.executor.parallel.emitters import (
    I8,
    I16,
    I32,
    emit_broadcast,
    emit_by_register,
    emit_call,
    emit_opaque,
    emit_shuffle,
)
from ringmill.actors.executor.parallel.strips import CPU_NAME, FEATURES, STRIP

BYTES = ir.VectorType(I8, STEP * STRIP)
SHORTS = ir.VectorType(I16, 2 * STRIP)
SUMS = ir.VectorType(I32, STRIP)

# Emits the load of a row's four activations for a step, as one word.
LoadWord = Callable[[int, int], Any]


@dataclass(frozen=True)
class Dots:
    """The way that works on any CPU: widen the bytes, multiply, and add."""

    register_bytes: int = 16

    def bias(self, levels: Sequence[int]) -> int:
        """What the kernel adds to the levels, to make the bytes that are multiplied.

        Codes are unsigned, so it is cheapest to leave them so wherever they also fit a signed byte.
        Levels that span more than that become signed bytes.
        """
        if max(levels) - min(levels) < 128:
            return -min(levels)
        return 0 if max(levels) < 128 else -128

    def emit_sums(
        self, builder: Any, steps: list[Any], byte_range: range, rows: int, load: LoadWord
    ) -> list[Any]:
        """For each row, SUMS of its activations times the weights in `steps`, which all lie in the range."""
        sums = [SUMS(None)] * rows
        for number, weights in enumerate(steps):
            for row in range(rows):
                activations = _emit_repeated(builder, load(row, number))
                sums[row] = self._emit_add(builder, sums[row], weights, activations)
        return sums

    def emit_look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        """BYTES of table[codes]. The table has 16 entries."""
        found = BYTES(None)
        for code, entry in enumerate(table):
            is_this = builder.icmp_unsigned("==", codes, BYTES([code] * BYTES.count))
            found = builder.select(is_this, BYTES([entry] * BYTES.count), found)
        return found

    def _emit_add(self, builder: Any, sums: Any, weights: Any, activations: Any) -> Any:
        wide = ir.VectorType(I32, BYTES.count)
        products = builder.mul(builder.sext(weights, wide), builder.sext(activations, wide))
        for term in range(STEP):
            sums = builder.add(
                sums, emit_shuffle(builder, products, products, range(term, BYTES.count, STEP))
            )
        return sums

    def _emit_each(self, builder: Any, instruction: str, result: Any, *operands: Any) -> Any:
        """Apply an instruction to each register's worth of the operands."""
        registers = BYTES.count // self.register_bytes
        part = ir.VectorType(result.element, result.count // registers)
        return emit_by_register(
            builder, registers, lambda *parts: emit_call(builder, instruction, part, *parts), *operands
        )


@dataclass(frozen=True)
class NeonDots(Dots):
    """Arm's dot product, of signed bytes by signed bytes."""

    def emit_look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        tables = BYTES(list(table) * (BYTES.count // 16))
        return self._emit_each(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, tables, codes)

    def _emit_add(self, builder: Any, sums: Any, weights: Any, activations: Any) -> Any:
        return self._emit_each(
            builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", SUMS, sums, weights, activations
        )


@dataclass(frozen=True)
class AvxDots(Dots):
    """AVX2, or AVX-512 without VNNI: unsigned bytes by signed bytes, with pairs of products added as int16.

    Small weights make such small products that several steps add up in int16 before they must be widened.
    """

    register_bytes: int = 32

    def emit_sums(
        self, builder: Any, steps: list[Any], byte_range: range, rows: int, load: LoadWord
    ) -> list[Any]:
        is_signed = byte_range.start < 0
        at_once = 1 if is_signed else 0x7FFF // (2 * LARGEST_LEVEL * byte_range[-1])
        sums = [SUMS(None)] * rows
        for first in range(0, len(steps), at_once):
            pairs = [SHORTS(None)] * rows
            for number in range(first, min(len(steps), first + at_once)):
                for row in range(rows):
                    activations = _emit_repeated(builder, load(row, number))
                    products = self._emit_pairs(builder, steps[number], activations, is_signed)
                    # Left to itself, LLVM would add the products in another order, and run out of registers.
                    pairs[row] = emit_opaque(builder, builder.add(pairs[row], products))
            for row in range(rows):
                ones = SHORTS([1] * SHORTS.count)
                widened = self._emit_each(builder, self._name("pmadd.wd", "pmaddw.d"), SUMS, pairs[row], ones)
                sums[row] = emit_opaque(builder, builder.add(sums[row], widened))
        return sums

    def emit_look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        tables = BYTES(list(table) * (BYTES.count // 16))
        return self._emit_each(builder, self._name("pshuf.b", "pshuf.b"), BYTES, tables, codes)

    def _emit_pairs(self, builder: Any, weights: Any, activations: Any, is_signed: bool) -> Any:
        if is_signed:
            # A weight's sign moves to its activation. Only AVX2 has an instruction for that.
            is_negative = builder.icmp_signed("<", weights, BYTES(None))
            if self.register_bytes == 32:
                activations = self._emit_each(builder, "llvm.x86.avx2.psign.b", BYTES, activations, weights)
            else:
                activations = builder.select(is_negative, builder.sub(BYTES(None), activations), activations)
            weights = builder.select(is_negative, builder.sub(BYTES(None), weights), weights)
        return self._emit_each(builder, self._name("pmadd.ub.sw", "pmaddubs.w"), SHORTS, weights, activations)

    def _name(self, in_avx2: str, in_avx512: str) -> str:
        return f"llvm.x86.avx2.{in_avx2}" if self.register_bytes == 32 else f"llvm.x86.avx512.{in_avx512}.512"


@dataclass(frozen=True)
class VnniDots(AvxDots):
    """VNNI, which adds four products of unsigned bytes by signed bytes straight into an int32."""

    def bias(self, levels: Sequence[int]) -> int:
        return -min(levels)

    def emit_sums(
        self, builder: Any, steps: list[Any], byte_range: range, rows: int, load: LoadWord
    ) -> list[Any]:
        return Dots.emit_sums(self, builder, steps, byte_range, rows, load)

    def _emit_add(self, builder: Any, sums: Any, weights: Any, activations: Any) -> Any:
        # Newer versions of LLVM declare these operands as bytes, and still accept them as words.
        words = [builder.bitcast(each, SUMS) for each in (weights, activations)]
        return self._emit_each(
            builder, f"llvm.x86.avx512.vpdpbusd.{8 * self.register_bytes}", SUMS, sums, *words
        )


def host_dots() -> Dots:
    features = FEATURES.split(",")
    if "+avx512bw" in features:
        return VnniDots(64) if "+avx512vnni" in features else AvxDots(64)
    if "+avx2" in features:
        return VnniDots() if "+avxvnni" in features else AvxDots()
    if platform.machine() in ("aarch64", "arm64") and has_sdot(
        binding.get_process_triple(), CPU_NAME, FEATURES
    ):
        return NeonDots()
    return Dots()


def has_sdot(triple: str, cpu: str, features: str) -> bool:
    """On Arm, a CPU's name implies features that are not listed. So see what LLVM makes of a dot product."""
    module = ir.Module()
    narrow = ir.VectorType(I8, 16)
    function = ir.Function(module, ir.FunctionType(I32, [narrow, narrow]), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    products = builder.mul(*(builder.sext(side, ir.VectorType(I32, 16)) for side in function.args))
    builder.ret(emit_call(builder, "llvm.vector.reduce.add.v16i32", I32, products))
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(str(module)))


def _emit_repeated(builder: Any, word: Any) -> Any:
    return builder.bitcast(emit_broadcast(builder, word, STRIP), BYTES)
