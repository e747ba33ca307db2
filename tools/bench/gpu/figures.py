"""One model's figures on the GPU, beside those of transformers."""

import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import trio

from ringmill.options import EngineOptions
from ringmill.startup import load_model
from ringmill.tools.bench.contenders import Contender, OverHttp
from ringmill.tools.bench.gpu.device import busy_seconds, measure_bandwidth
from ringmill.tools.bench.peers.contender import Peer, open_peer
from ringmill.tools.bench.peers.worker import ON_A_GPU
from ringmill.tools.bench.race import Benchmark, Figures, format_median, path_of
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import WORKLOADS, Workload

_RACED = {name: WORKLOADS[name] for name in ("single", "batch", "beams")}
_WATCHED = ("batch", "rollout-scored")  # for how busy they keep the device
_WATCHED_SECONDS = 3
_ANY_VOCAB_SIZE = 256  # No model has fewer tokens.


class ModelFigures:
    """Preparing takes minutes and times nothing, so it can run beside other work. Measuring cannot."""

    def __init__(self, name: str, options: dict[str, Any], rounds: int, resources: ExitStack) -> None:
        self._name = name
        self._options = options
        self._rounds = rounds
        self._resources = resources
        self._peers: dict[str, Peer] = {}

    async def prepare(self) -> str:
        """Write the model, and have transformers compile it."""
        await trio.to_thread.run_sync(self._prepare, abandon_on_cancel=True)
        return "transformers is ready."

    async def measure(self) -> str:
        # Loading for the CPU gives the model's sizes without a trial run on the GPU.
        path = str(path_of(self._name))
        model = load_model(path, EngineOptions.checked({"device": "cpu"}), lambda _: None)
        bandwidth = measure_bandwidth()
        began = time.perf_counter()
        async with open_server(path, self._options | {"device": "cuda"}) as (url, _):
            lines = [f"The server started in {time.perf_counter() - began:.0f} s."]
            ours = OverHttp(url)
            rows = await Benchmark(model, {"http": ours, **self._peers}).run(_RACED, self._rounds)
            self._resources.close()
            alone = Benchmark(model, {"http": ours})
            rows += await alone.run({"rollout-scored": WORKLOADS["rollout-scored"]}, self._rounds)
            rows += await alone.run({"mixed": WORKLOADS["mixed"]}, 1)  # It is an average already.
            lines += map(_describe_row, rows)
            step = 1 / rows[0]["median"]
            floor = model.step_bytes / bandwidth
            lines.append(
                f"One stream's step takes {1000 * step:.3f} ms. Reading {model.step_bytes / 1e9:.2f} GB at "
                f"{bandwidth / 1e9:,.0f} GB/s takes {1000 * floor:.3f} ms, so that is {step / floor:.2f}x."
            )
            for name in _WATCHED:
                share = await _busy_share(ours, WORKLOADS[name], model.config.model.vocab_size)
                lines.append(f"On {name} the device is busy for {share:.0%} of the time.")
        return "\n".join(lines)

    def _prepare(self) -> None:
        peer = self._resources.enter_context(open_peer("transformers", path_of(self._name), ON_A_GPU))
        for workload in _RACED.values():
            trio.run(peer.warm_up, workload, workload.draw_prompts(np.random.default_rng(), _ANY_VOCAB_SIZE))
        self._peers["transformers"] = peer


def _describe_row(row: Figures) -> str:
    line = f"{row['workload']:16}{row['contender']:14}{format_median(row):>10} {row['unit']}"
    if row["workload"] == "mixed":
        line += f", first token in {row['ttft_p50_ms']:,.0f} ms (p50), gap {row['gap_p99_ms']:,.0f} ms (p99)"
    return line


async def _busy_share(server: Contender, workload: Workload, vocab_size: int) -> float:
    """Of the time from a run's first request to the end of its last reply."""
    random = np.random.default_rng()
    runs: list[float] = []

    async def run_for_a_while() -> None:
        while sum(runs) < _WATCHED_SECONDS:
            runs.append((await server.run(workload, workload.draw_prompts(random, vocab_size))).seconds)

    return await busy_seconds(run_for_a_while) / sum(runs)
