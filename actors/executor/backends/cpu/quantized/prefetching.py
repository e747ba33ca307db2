"""What a panel's kernel prefetches while it multiplies each block. With few rows, this sets its speed."""

from typing import Any

from ringmill.actors.executor.backends.cpu.quantized.panels import BLOCK, block_bytes
from ringmill.actors.executor.parallel.emitters import I64, emit_prefetch_bytes
from ringmill.actors.executor.parallel.strips import CPU_NAME, STRIP, ceil_div
from ringmill.actors.model.quantized import WIDEST_PANEL, Layout

# Narrow panels are tuned on Zen 3, which reads faster from several places at once than from one.
_STREAMS = 4
# Wide panels are tuned on Zen 5, which reads fastest from one place. Its prefetches run this far ahead.
_LEAD_BYTES = 4608
# Zen 5 is about 5% faster if lines come straight to its first-level cache. Other CPUs are untried.
_CACHE_LEVEL = 1 if CPU_NAME == "znver5" else 2


def emit_prefetches(
    builder: Any, layout: Layout, panel: Any, following: Any, block: Any, blocks: Any
) -> None:
    """Prefetch as many bytes as one block takes, with its share of the scales."""
    scale_bytes = ceil_div(BLOCK * STRIP * layout.span_bytes, layout.span)
    size = block_bytes(layout) + scale_bytes
    if STRIP < WIDEST_PANEL:
        # A narrow panel is short, so the whole of the following one is fetched, in several streams.
        share = ceil_div(size, _STREAMS)
        for stream in range(_STREAMS):
            place = builder.add(builder.mul(blocks, I64(stream)), block)
            first = builder.gep(following, [builder.mul(place, I64(share))])
            emit_prefetch_bytes(builder, first, share, _CACHE_LEVEL)
        return
    # One stream stays a little ahead of the blocks, which lie after all the scales. When it passes the end
    # of this panel, it goes on into the following one, and reaches that one's first blocks in time.
    lead = builder.add(builder.mul(blocks, I64(scale_bytes)), I64(_LEAD_BYTES))
    place = builder.add(builder.mul(block, I64(size)), lead)
    past_the_end = builder.sub(place, builder.mul(blocks, I64(size)))
    is_inside = builder.icmp_signed("<", past_the_end, I64(0))
    first = builder.select(is_inside, builder.gep(panel, [place]), builder.gep(following, [past_the_end]))
    emit_prefetch_bytes(builder, first, size, _CACHE_LEVEL)
