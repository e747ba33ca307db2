"""Lets a kernel start before the one ahead of it has ended. CUDA calls this programmatic dependent launch.

A step of a few rows is hundreds of short kernels, so much of its time would go to starting them. With
OVERLAP, a kernel starts early, loads what no kernel writes (weights and the plan), and then waits for its
inputs. It must write nothing before it has waited. One of its programs must always wait, so that its end also
means the end of every kernel before it.
"""

import triton
import triton.language as tl
from triton.language import constexpr


def launch_options() -> dict[str, bool]:
    """What to give each launch of a kernel that takes OVERLAP. It needs sm_90 or later."""
    overlaps = (
        not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch >= 90
    )
    return {"OVERLAP": overlaps, "launch_pdl": overlaps}


@triton.jit
def wait_for_inputs(OVERLAP: constexpr) -> None:
    """Let the next kernel start, and wait until the previous one has ended."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
