"""A loop whose bounds are known only when the kernel runs, which Triton can still pipeline."""

import triton
import triton.language as tl
from triton.language import tensor


def _interpreted_range(begin: tensor | int, end: tensor, step: int) -> range:
    """Triton 3.6's interpreter cannot loop between tensors with numpy 2.4 or later."""
    first = begin if isinstance(begin, int) else begin.handle.data.item()
    return range(first, end.handle.data.item(), int(step))


between = _interpreted_range if triton.knobs.runtime.interpret else tl.range
