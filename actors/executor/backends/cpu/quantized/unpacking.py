"""Reads a block of a panel into registers. The instructions follow from its layout; see panels.py."""

from typing import Any, NamedTuple

from llvmlite import ir

from ringmill.actors.executor.backends.cpu.quantized.dots import BYTES, SHORTS, SUMS, Dots
from ringmill.actors.executor.backends.cpu.quantized.panels import (
    BLOCK,
    STEP,
    STEP_BYTES,
    block_bytes,
    multiplier_bytes,
)
from ringmill.actors.executor.parallel.emitters import (
    F32,
    I8,
    I16,
    I32,
    I64,
    emit_concatenation,
    emit_fma,
    emit_load,
    emit_shuffle,
)
from ringmill.actors.executor.parallel.strips import STRIP, VECTOR
from ringmill.actors.model.quantized import Layout

_SCALE_TYPES = {"float16": ir.HalfType(), "bfloat16": I16, "float32": F32, "e8m0": I8}


class Group(NamedTuple):
    """One group of every column of a panel. A weight is its byte times the scale, plus the offset."""

    steps: list[Any]  # BYTES
    scales: Any  # a strip
    offsets: Any | None


class PanelReader:
    """Emits the loads from one panel, which has `blocks` blocks."""

    def __init__(self, builder: Any, layout: Layout, dots: Dots, panel: Any, blocks: Any) -> None:
        self._builder = builder
        self._layout = layout
        self._dots = dots
        self._panel = panel
        self._bias = dots.bias(layout.levels)
        self.byte_range = range(min(layout.levels) + self._bias, max(layout.levels) + self._bias + 1)
        terms = builder.mul(blocks, I64(BLOCK))
        spans = builder.udiv(builder.add(terms, I64(layout.span - 1)), I64(layout.span))
        self._first_block = builder.gep(panel, [builder.mul(spans, I64(STRIP * layout.span_bytes))])

    def group(self, block: Any, number: int) -> Group:
        """`number` is that of the group within the block."""
        builder = self._builder
        layout = self._layout
        data = builder.gep(self._first_block, [builder.mul(block, I64(block_bytes(layout)))])
        first_term = builder.add(builder.mul(block, I64(BLOCK)), I64(number * layout.group))
        span = builder.udiv(first_term, I64(layout.span))
        factors = builder.gep(self._panel, [builder.mul(span, I64(STRIP * layout.span_bytes))])
        scales = self._floats(factors, 0)
        offsets = self._floats(factors, STRIP * layout.span_bytes // 2) if layout.has_offsets else None
        if layout.multiplier_bits:
            fields = self._multipliers(data, layout.bits * STEP_BYTES + number * multiplier_bytes(layout))
            if layout.scale_multiplier_bits:
                own = self._field(fields, 0, layout.scale_multiplier_bits)
                signed = builder.sub(own, SUMS([layout.scale_multiplier_zero] * STRIP))
                scales = builder.fmul(scales, builder.sitofp(signed, VECTOR))
            if layout.offset_multiplier_bits:
                own = self._field(fields, layout.scale_multiplier_bits, layout.offset_multiplier_bits)
                offsets = builder.fmul(offsets, builder.sitofp(own, VECTOR))
        if self._bias:
            undo = VECTOR([float(-self._bias)] * STRIP)
            offsets = emit_fma(builder, scales, undo, offsets) if offsets else builder.fmul(scales, undo)
        count = layout.group // STEP
        steps = [self._step(data, step) for step in range(number * count, (number + 1) * count)]
        return Group(steps, scales, offsets)

    def _step(self, data: Any, step: int) -> Any:
        """The levels plus the bias, as BYTES."""
        builder = self._builder
        layout = self._layout
        codes = SHORTS(None)
        for plane in layout.planes:
            index, place = divmod(step, 8 // plane.bits)
            # x86 shifts no single bytes. What a shift of two brings in from a neighbour is masked away.
            packed = emit_load(builder, data, (plane.shift + index) * STEP_BYTES, SHORTS)
            distance = plane.shift - place * plane.bits
            shift = builder.shl if distance > 0 else builder.lshr
            moved = shift(packed, SHORTS([abs(distance)] * SHORTS.count))
            mask = 0x0101 * ((1 << plane.bits) - 1 << plane.shift)
            codes = builder.or_(codes, builder.and_(moved, SHORTS([mask] * SHORTS.count)))
        codes = builder.bitcast(codes, BYTES)
        if layout.table:
            table = [level + self._bias for level in layout.table] + [0] * (16 - len(layout.table))
            return self._dots.emit_look_up(builder, table, codes)
        return builder.add(codes, BYTES([self._bias - layout.zero] * BYTES.count))

    def _floats(self, data: Any, offset: int) -> Any:
        """A strip of scales or offsets."""
        builder = self._builder
        kind = self._layout.scale_type
        stored = emit_load(builder, data, offset, ir.VectorType(_SCALE_TYPES[kind], STRIP))
        if kind == "float32":
            return stored
        if kind == "float16":
            return builder.fpext(stored, VECTOR)
        shift = 16 if kind == "bfloat16" else 23
        floats = builder.bitcast(builder.shl(builder.zext(stored, SUMS), SUMS([shift] * STRIP)), VECTOR)
        return floats if kind == "bfloat16" else builder.fmul(floats, VECTOR([0.5] * STRIP))

    def _multipliers(self, data: Any, offset: int) -> Any:
        """SUMS with each column's multipliers in its low bits. The bits above them are those of the next."""
        builder = self._builder
        bits = self._layout.multiplier_bits
        if bits == 8:
            return builder.zext(emit_load(builder, data, offset, ir.VectorType(I8, STRIP)), SUMS)
        # Eight columns take `bits` bytes, so one load and one shuffle bring each its own bytes.
        eights = []
        for first in range(0, STRIP, 8):
            stream = emit_load(builder, data, offset + first * bits // 8, ir.VectorType(I8, 16))
            places = [min(column * bits // 8 + byte, 15) for column in range(8) for byte in range(4)]
            eights.append(
                builder.bitcast(emit_shuffle(builder, stream, stream, places), ir.VectorType(I32, 8))
            )
        shifts = SUMS([column * bits % 8 for column in range(STRIP)])
        return builder.lshr(emit_concatenation(builder, eights), shifts)

    def _field(self, fields: Any, shift: int, bits: int) -> Any:
        shifted = self._builder.lshr(fields, SUMS([shift] * STRIP))
        return self._builder.and_(shifted, SUMS([(1 << bits) - 1] * STRIP))
