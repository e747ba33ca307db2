"""One model's figures, and those of transformers. Each public method is a part, and returns its lines."""

import re
import shlex
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import trio

from ringmill.actors.errors import RingmillError
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.tools.bench.contenders import Contender, OverHttp
from ringmill.tools.bench.gpu import targets
from ringmill.tools.bench.gpu.device import gpu_uuid
from ringmill.tools.bench.gpu.mode import Mode
from ringmill.tools.bench.gpu.report import Skipped
from ringmill.tools.bench.gpu.utilization import Utilization
from ringmill.tools.bench.peers.contender import Peer
from ringmill.tools.bench.peers.environment import python_with
from ringmill.tools.bench.peers.process import open_worker
from ringmill.tools.bench.race import Figures, format_median, path_of, summarise
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import Prompts, Workload, without_speculation
from ringmill.tools.flags import as_flags

Value = TypeVar("Value")

WATCHED = ("batch", "rollout-scored")  # for how busy they keep the device
_RACED = ("single", "beams", "batch")  # transformers runs these too.
_WATCHED_SECONDS = 3
_ANSWERED_REQUEST = re.compile(r".* INFO (GET|POST) \S+ 200 .*\n")  # Thousands of these would bury the rest.


async def in_a_thread(function: Callable[..., Value], *arguments: Any) -> Value:
    """A part that blocks can thus run out of time like any other. Its thread is then left to itself."""
    return await trio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


class ModelFigures:
    """Call its methods in order. One that needs what an earlier one failed to make is skipped.

    Preparing times nothing, so it can run beside other work.
    """

    def __init__(self, name: str, mode: Mode, options: dict[str, Any], rounds: int) -> None:
        self._name = name
        self._mode = mode
        self._options = without_speculation(options)
        self._rounds = rounds
        self._loaded: Model | None = None
        self._peer: Peer | None = None
        self._peer_process = ExitStack()
        self._floor: float | None = None  # the seconds that reading a step's weights must take
        self._server: OverHttp | None = None
        self._server_log: Path | None = None

    async def prepare_weights(self) -> str:
        """Loading the model for the CPU gives its sizes without a trial run on the GPU."""
        sizes = {name: self._options.get(name) for name in ("dtype", "quantization")}
        options = EngineOptions.checked(sizes | {"device": "cpu", "max_model_len": 64})
        path = await in_a_thread(path_of, self._name)
        self._loaded = await in_a_thread(Model.load, str(path), options, lambda _: None)
        return f"They are in {path}."

    async def prepare_transformers(self) -> str:
        if not python_with("transformers"):
            raise Skipped("transformers is not installed. Run `pip install '.[bench]'`.")
        folder = Path(self._model.config.folder)
        with ExitStack() as stack:
            worker = stack.enter_context(
                open_worker("worker", "transformers", folder, self._mode.peer_precision)
            )
            peer = await in_a_thread(Peer, worker, ())
            for name in _RACED:
                workload = self._mode.workloads[name]
                # A peer's methods are async, but they block.
                await in_a_thread(trio.run, peer.warm_up, workload, self._prompts(workload))
            self._peer = peer
            self._peer_process = stack.pop_all()
        # If it has fallen back from compiling or from CUDA graphs, only its warnings say so.
        return f"It is ready: {peer.variants[0]}.\n{worker.printed()}"

    async def measure_transformers(self) -> str:
        """Then it ends, so that our server has the GPU's memory as a user's would."""
        with self._peer_process:
            if not self._peer:
                raise Skipped("transformers was not prepared.")
            rows = {name: await in_a_thread(trio.run, self._run, self._peer, name) for name in _RACED}
        lines = [f"{name}: {_describe(self._mode.workloads[name], row)}" for name, row in rows.items()]
        return "\n".join([*lines, "Its beam search is not compiled, and has no static cache."])

    async def measure_floor(self) -> str:
        size = self._model.step_bytes
        bandwidth = await in_a_thread(self._mode.measure_bandwidth)
        self._floor = size / bandwidth
        return (
            f"Reading {size / 1e6:,.1f} MB at {bandwidth / 1e9:,.0f} GB/s takes {1e3 * self._floor:.3f} ms."
        )

    async def start_server(self, stack: AsyncExitStack) -> str:
        """It runs until `stack` is closed."""
        folder = self._model.config.folder
        self._server_log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "server.log"
        server = open_server(folder, self._options, log=self._server_log)
        url, _ = await stack.enter_async_context(server)
        self._server = OverHttp(url)
        return f"Its flags: {shlex.join(as_flags(self._options))}"

    async def measure(self, name: str) -> str:
        row = await self._run(self._running_server, name)
        line = _describe(self._mode.workloads[name], row)
        if name == "single":
            return f"{line}\n{self._describe_step(1 / row['median'])}"
        if name == "beams" and self._name == self._mode.models[-1]:
            return f"{line} {self._judge(targets.BEAMS, row['median'])}"
        return line

    async def measure_busy_share(self, name: str) -> str:
        """Of the time from a run's first request to the end of its last reply."""
        self._mode.require_gpu("Only a GPU's driver can tell how busy it is.")
        server = self._running_server
        workload = self._mode.workloads[name]
        utilization = await in_a_thread(lambda: Utilization(gpu_uuid()))
        runs: list[float] = []

        async def run_for_a_while() -> None:
            while sum(runs) < _WATCHED_SECONDS:
                runs.append((await server.run(workload, self._prompts(workload))).seconds)

        share = await utilization.busy_seconds(run_for_a_while) / sum(runs)
        return f"The device is busy for {share:.1%} of the time. {self._judge(targets.BUSY, share)}"

    async def read_server_log(self) -> str:
        """Requests resume after a CUDA fault, so this may be the only sign of one."""
        if not self._server_log:
            raise Skipped("The server was not started.")
        return _ANSWERED_REQUEST.sub("", self._server_log.read_text(errors="replace"))

    @property
    def _model(self) -> Model:
        if not self._loaded:
            raise Skipped("The weights could not be read.")
        return self._loaded

    @property
    def _running_server(self) -> OverHttp:
        if not self._server:
            raise Skipped("The server did not start.")
        return self._server

    def _prompts(self, workload: Workload) -> Prompts:
        """They are new each time, so that the prefix cache cannot have them."""
        return workload.draw_prompts(np.random.default_rng(), self._model.config.model.vocab_size)

    async def _run(self, contender: Contender, name: str) -> Figures:
        """Unlike a race, this never waits for the CPUs to be quiet, which could take minutes in all."""
        workload = self._mode.workloads[name]
        rounds = 1 if name == "mixed" else self._rounds  # Its thousand requests are an average already.
        await contender.warm_up(workload, self._prompts(workload))
        runs = [await contender.run(workload, self._prompts(workload)) for _ in range(rounds)]
        for run in runs:
            if run.tokens != workload.tokens_made:
                raise RingmillError(f"{name} gave {run.tokens:,} tokens, not {workload.tokens_made:,}.")
        return summarise(workload, runs)

    def _describe_step(self, seconds: float) -> str:
        line = f"A step takes {1e3 * seconds:,.3f} ms"
        if self._floor is None:
            return f"{line}. The time to read the weights is not known, so its target cannot be judged."
        ratio = seconds / self._floor
        return (
            f"{line}, which is {ratio:,.2f}x the time to read the weights. {self._judge(targets.STEP, ratio)}"
        )

    def _judge(self, target: targets.Target, figure: float) -> str:
        return target.judge(figure, is_rehearsal=self._mode.is_rehearsal)


def _describe(workload: Workload, row: Figures) -> str:
    lengths = f"{workload.tokens_in} in and {workload.tokens_out} out"
    if workload.beams:
        return f"Width {workload.beams}, {lengths}: {1e3 * row['median']:,.1f} ms."
    line = f"{workload.prompts:,} x {lengths}: {format_median(row)} {row['unit']}."
    if workload.spread:
        line += f" First token in {row['ttft_p50_ms']:,.0f} ms (p50)."
        if "gap_p99_ms" in row:
            line += f" Gap {row['gap_p99_ms']:,.0f} ms (p99)."
    return line
