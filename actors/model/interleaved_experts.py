"""Experts as gpt-oss stores them in safetensors.

One tensor holds a matrix of every expert. In `gate_up_proj`, gates and what they gate take turns. Floats are
[experts, depth, columns]. MXFP4 is two tensors: `_blocks` [experts, columns, depth / 32, 16] has two codes
in each byte, the earlier in its low bits, and `_scales` [experts, columns, depth / 32] has a power of two.
"""

import functools

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.gguf.blocks import MXFP4
from ringmill.actors.model.operations import MatrixRole, Weights
from ringmill.actors.model.quantized import Quantized, QuantizedTensor
from ringmill.actors.model.stored import StoredTensor, widened
from ringmill.shm.arrays import Array


def interleaved_experts(
    checkpoint: Checkpoint, role: MatrixRole, name: str, count: int, columns: list[int], depth: int
) -> list[Weights]:
    """The `count` experts in the tensor `name`. `columns` has the width of each matrix that takes turns."""
    parts = len(columns)
    total = sum(columns)
    biases = widened(checkpoint.find(f"{name}_bias", count, total).read())
    experts = []
    for expert in range(count):
        bias = _one_after_another(biases[expert], parts)
        if f"{name}_blocks" in checkpoint.tensors:
            pieces = _mxfp4_parts(checkpoint, name, (count, total, depth), expert, parts)
            read = functools.partial(_read_quantized, pieces)
            experts.append(
                Weights(total, depth, "float32", read, bias, role, tuple(columns), pieces, (name,))
            )
        else:
            whole = checkpoint.find(name, count, depth, total)
            assert isinstance(whole, StoredTensor)  # Only a matrix can be a QuantizedTensor.
            read = functools.partial(_read_floats, whole.rows(expert, expert + 1), parts)
            experts.append(
                Weights(total, depth, whole.dtype, read, bias, role, tuple(columns), names=(name,))
            )
    return experts


def _one_after_another(rows: Array, parts: int) -> Array:
    return np.concatenate([rows[part::parts] for part in range(parts)])


def _read_floats(expert: StoredTensor, parts: int) -> Array:
    return np.ascontiguousarray(_one_after_another(expert.read()[0].T, parts))


def _read_quantized(pieces: tuple[QuantizedTensor, ...]) -> Array:
    return np.concatenate([piece.read() for piece in pieces])


def _mxfp4_parts(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], expert: int, parts: int
) -> tuple[QuantizedTensor, ...]:
    count, total, depth = shape
    spans, rest = divmod(depth, MXFP4.span)
    if rest:
        raise StartupError(
            f"{name}_blocks in {checkpoint.place} is MXFP4, whose rows are multiples of {MXFP4.span}, but "
            f"the model's config implies rows of {depth}."
        )

    def experts_rows(suffix: str, *row_shape: int) -> StoredTensor:
        tensor = checkpoint.tensors.get(name + suffix)
        expected = (count, total, *row_shape)
        if not isinstance(tensor, StoredTensor) or tensor.dtype != "U8" or tensor.shape != expected:
            raise StartupError(
                f"{name}{suffix} in {checkpoint.place} must be bytes of the shape {list(expected)}, as the "
                "model's config implies."
            )
        return tensor.rows(expert, expert + 1)._replace(shape=expected[1:])

    blocks = experts_rows("_blocks", spans, MXFP4.span // 2)
    scales = experts_rows("_scales", spans)

    def decode(part: int, start: int, stop: int) -> Quantized:
        pairs = blocks.read_rows(start * parts, stop * parts)[part::parts]
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(stop - start, depth)
        return Quantized(codes, scales.read_rows(start * parts, stop * parts)[part::parts].copy())

    pieces = tuple(
        QuantizedTensor(
            f"{name}_blocks[{expert}, {part}::{parts}]",
            "MXFP4",
            (total // parts, depth),
            MXFP4,
            (blocks, scales),
            functools.partial(decode, part),
        )
        for part in range(parts)
    )
    checkpoint.used.update((piece.name, piece) for piece in pieces)
    return pieces
