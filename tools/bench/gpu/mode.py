"""All that differs between a run on a GPU and its rehearsal in Triton's interpreter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ringmill.tools.bench import limits
from ringmill.tools.bench.gpu import device
from ringmill.tools.bench.gpu.report import Skipped
from ringmill.tools.bench.peers.worker import AS_ON_A_GPU, ON_A_GPU
from ringmill.tools.bench.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Mode:
    """Where the triton backend runs, and how much can be asked of it there."""

    heading: str  # of the report, in Markdown
    is_rehearsal: bool
    options: dict[str, Any]  # the engine's
    environment: dict[str, str]
    models: tuple[str, ...]  # The target for beams is set for the last.
    workloads: dict[str, Workload]
    test_flags: tuple[str, ...]  # pytest's
    peer_precision: str
    measure_bandwidth: Callable[[], float]
    untimed_seconds: float  # for the checks, and for preparing the models beside them

    def require_gpu(self, reason: str) -> None:
        """Skip the part that is running, if this is a rehearsal."""
        if self.is_rehearsal:
            raise Skipped(reason)


GPU = Mode(
    heading="# ringmill on a GPU",
    is_rehearsal=False,
    options={"device": "cuda"},
    environment={},
    models=("random-qwen3-0.6b", "random-qwen3-8b"),
    # `mixed` is last, since it takes longest and has no target.
    workloads={name: WORKLOADS[name] for name in ("single", "beams", "batch", "rollout-scored", "mixed")},
    test_flags=("-n", "4"),
    peer_precision=ON_A_GPU,
    measure_bandwidth=device.measure_bandwidth,
    untimed_seconds=270,
)


def _shrunk(workload: Workload) -> Workload:
    """A step in the interpreter takes longer for each row and position."""
    return replace(
        workload, prompts=min(workload.prompts, 2), beams=min(workload.beams, 2), tokens_in=4, tokens_out=3
    )


INTERPRETER = Mode(
    heading=(
        "# A rehearsal of `ringmill bench gpu`\n\n"
        "**No GPU was used, and the times below mean nothing.** The kernels ran in Triton's interpreter, "
        "on a tiny model and tiny workloads. This shows only that the command works."
    ),
    is_rehearsal=True,
    options={"backend": "triton", "device": "cpu", "dtype": "float32"},
    environment={"CUDA_VISIBLE_DEVICES": ""},  # The tests would take a GPU if they found one.
    models=("random-qwen3-tiny",),
    workloads={name: _shrunk(workload) for name, workload in GPU.workloads.items()},
    test_flags=("-n", "1", "-k", "each_operation and qwen3-moe"),
    peer_precision=AS_ON_A_GPU,
    measure_bandwidth=limits.measure_bandwidth,
    untimed_seconds=480,
)
