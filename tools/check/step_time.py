"""Times one stream's step, beside the time that reading the weights once must take."""

import time
from pathlib import Path
from typing import Any

from ringmill.actors.config import EngineConfig
from ringmill.blocking import LLM
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.params import SamplingParams
from ringmill.tools.bench.gpu import device as gpu
from ringmill.tools.bench.limits import measure_bandwidth
from ringmill.tools.bench.workloads import without_speculation


def describe_step_time(path: Path, config: EngineConfig, options: dict[str, Any], steps: int) -> str:
    read = Model.load(str(path), EngineOptions.checked(options), lambda _: None).step_bytes
    bandwidth = gpu.measure_bandwidth() if config.device == "cuda" else measure_bandwidth()
    floor = read / bandwidth
    # With drafts, a token would not be a step.
    with LLM(path, **without_speculation(options)) as llm:

        def seconds(count: int) -> float:
            began = time.perf_counter()
            llm.generate(
                [[5]], SamplingParams(max_tokens=count, temperature=0, ignore_eos=True), progress=False
            )
            return time.perf_counter() - began

        step = (min(seconds(1 + steps) for _ in range(3)) - min(seconds(1) for _ in range(3))) / steps
    return (
        f"A step of {read / 1e6:,.1f} MB of weights takes {1000 * step:,.2f} ms. "
        f"At {bandwidth / 1e9:,.0f} GB/s the floor is {1000 * floor:.3g} ms, so that is {step / floor:,.2f}x."
    )
