"""One model's figures on the GPU, and those of transformers. Each method returns its lines of the report."""

import time
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import numpy as np
import trio

from ringmill.options import EngineOptions
from ringmill.startup import load_model
from ringmill.tools.bench.contenders import Contender, OverHttp
from ringmill.tools.bench.gpu.device import busy_seconds, measure_bandwidth
from ringmill.tools.bench.peers.contender import open_peer
from ringmill.tools.bench.peers.worker import ON_A_GPU
from ringmill.tools.bench.race import Benchmark, Figures, format_median, path_of
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import WORKLOADS, Prompts, Workload

MEASURED = ("single", "batch", "beams", "rollout-scored", "mixed")
_RACED = ("single", "batch", "beams")  # transformers runs these too.
_WATCHED = ("batch", "rollout-scored")  # for how busy they keep the device
_WATCHED_SECONDS = 3


class ModelFigures:
    """Call its methods in order. Preparing times nothing, so it can run beside other work."""

    def __init__(self, name: str, rounds: int) -> None:
        self._name = name
        self._rounds = rounds
        self._peer_process = ExitStack()

    async def prepare_transformers(self) -> str:
        await trio.to_thread.run_sync(self._read_model, abandon_on_cancel=True)
        peer = open_peer("transformers", path_of(self._name), ON_A_GPU)
        # Each call to a peer blocks, so they are made from another thread.
        try:
            self._peer = await trio.to_thread.run_sync(self._peer_process.enter_context, peer)
            for name in _RACED:
                warm_up = self._peer.warm_up, WORKLOADS[name], self._prompts(WORKLOADS[name])
                await trio.to_thread.run_sync(trio.run, *warm_up, abandon_on_cancel=True)
        except BaseException:
            self._peer_process.close()
            raise
        return "It has compiled the model."

    async def measure_transformers(self) -> str:
        """Then it ends, so that our server has the GPU's memory as a user's would."""
        with self._peer_process:
            return "\n".join([_describe_row(await self._run(self._peer, name)) for name in _RACED])

    async def start_server(self, options: dict[str, Any], stack: AsyncExitStack) -> str:
        self._bandwidth = measure_bandwidth()
        began = time.perf_counter()
        server = open_server(str(path_of(self._name)), options | {"device": "cuda"})
        url, _ = await stack.enter_async_context(server)
        self._server = OverHttp(url)
        return f"It started in {time.perf_counter() - began:.0f} s."

    async def measure(self, name: str) -> str:
        row = await self._run(self._server, name)
        lines = [_describe_row(row)]
        if name == "single":
            step = 1 / row["median"]
            size = self._model.step_bytes
            floor = size / self._bandwidth
            lines.append(
                f"A step takes {1000 * step:.3f} ms. Reading {size / 1e9:.2f} GB at "
                f"{self._bandwidth / 1e9:,.0f} GB/s takes {1000 * floor:.3f} ms, "
                f"so that is {step / floor:.2f}x."
            )
        if name in _WATCHED:
            lines.append(f"The device is busy for {await self._busy_share(WORKLOADS[name]):.0%} of the time.")
        return "\n".join(lines)

    def _read_model(self) -> None:
        """Loading it for the CPU gives its sizes without a trial run on the GPU."""
        self._model = load_model(
            str(path_of(self._name)), EngineOptions.checked({"device": "cpu"}), lambda _: None
        )

    def _prompts(self, workload: Workload) -> Prompts:
        return workload.draw_prompts(np.random.default_rng(), self._model.config.model.vocab_size)

    async def _run(self, contender: Contender, name: str) -> Figures:
        rounds = 1 if name == "mixed" else self._rounds  # Its thousand requests are an average already.
        (row,) = await Benchmark(self._model, {self._name: contender}).run({name: WORKLOADS[name]}, rounds)
        return row

    async def _busy_share(self, workload: Workload) -> float:
        """Of the time from a run's first request to the end of its last reply."""
        runs: list[float] = []

        async def run_for_a_while() -> None:
            while sum(runs) < _WATCHED_SECONDS:
                runs.append((await self._server.run(workload, self._prompts(workload))).seconds)

        return await busy_seconds(run_for_a_while) / sum(runs)


def _describe_row(row: Figures) -> str:
    line = f"{row['workload']}: {format_median(row)} {row['unit']}"
    if row["workload"] == "mixed":
        line += f", first token in {row['ttft_p50_ms']:,.0f} ms (p50), gap {row['gap_p99_ms']:,.0f} ms (p99)"
    return line
