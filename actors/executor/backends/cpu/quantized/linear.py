"""The linear layer, for a matrix of any mixture of layouts."""

from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.linear import (
    COUNT,
    EXPERT,
    FIRST,
    SCRATCH_SIZE,
    Addend,
    apply_epilogue,
)
from ringmill.actors.executor.backends.cpu.quantized.activations import RECORD_BYTES
from ringmill.actors.executor.backends.cpu.quantized.matrices import QuantizedMatrix
from ringmill.actors.executor.backends.cpu.quantized.products import Product, call_panel_kernel
from ringmill.actors.executor.parallel.memory import address_of
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div, splat, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Bytes, Floats, Ints, Longs


class QuantizedLinear(NamedTuple):
    """The arguments of `quantized_linear`. Those that it shares with Linear mean the same."""

    records: Bytes  # the activations; see activations.py
    rows: Longs
    x_scales: Floats  # [rows], all 1, since the records have their own
    matrix: QuantizedMatrix
    addend: Addend
    out: Floats
    row_ranges: Ints
    band: int
    epilogue: int
    slope: float
    limit: float
    scratch: Floats


def quantized_linear(jobs: Job[QuantizedLinear], piece: int, thread: int) -> None:
    """out[rows, columns] = epilogue(activations[rows, depth] @ matrix[depth, columns] + bias[columns])."""
    job = jobs[0]
    matrix = job.matrix
    parts = matrix.bias.shape[1] // (matrix.across * STRIP)
    number, band = divmod(piece, ceil_div(matrix.across, job.band))
    row_range = job.row_ranges[number]
    # Adding 0 widens an int32 to int64.
    first = row_range[FIRST] + 0
    count = row_range[COUNT] + 0
    if count == 0:
        return
    strips = range(band * job.band, min(matrix.across, (band + 1) * job.band))
    first_panel = (row_range[EXPERT] * matrix.across + strips.start) * parts
    last_panel = first_panel + len(strips) * parts - 1
    sums = thread * SCRATCH_SIZE
    for panel in range(first_panel, last_panel + 1):
        strip, part = divmod(panel - first_panel, parts)
        own_sums = sums + part * count * STRIP
        for row in range(count):
            store(job.scratch, own_sums + row * STRIP, splat(0.0))
        # After this piece, the thread is likely to take the one that is as far on as there are threads.
        following = panel + 1 if panel < last_panel else first_panel + len(job.scratch) * job.band * parts
        product = Product(
            panel=address_of(matrix.data, matrix.starts[panel]),
            blocks=matrix.blocks,
            records=address_of(job.records, first * RECORD_BYTES),
            stride=job.rows[0] * RECORD_BYTES,
            rows=count,
            sums=address_of(job.scratch, own_sums),
            ahead=address_of(matrix.data, matrix.starts[min(following, len(matrix.starts) - 1)]),
        )
        call_panel_kernel(matrix.kernels[panel], product)
        if part == parts - 1:
            apply_epilogue(job, row_range, strips.start + strip, parts, sums)
