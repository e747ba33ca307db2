"""A peer as a contender: a worker process, which times itself and runs each workload in its fastest way."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ringmill.actors.errors import RingmillError
from ringmill.shm.arrays import Floats
from ringmill.shm.cache import key_of
from ringmill.tools.bench.contenders import Contender
from ringmill.tools.bench.peers import environment
from ringmill.tools.bench.workloads import Prompts, Timing, Workload

_FAR_BEHIND = 1.4


class Peer(Contender):
    def __init__(self, name: str, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
        self._name, self._process, self._log = name, process, log
        self.ways: list[str] = self._ask(keep=[])
        self.chosen: dict[Workload, str] = {}

    async def warm_up(self, workload: Workload, prompts: Prompts) -> bool:
        """Every way gets a trial, and those that were not far behind a second, now that they are warm."""
        if workload.prompts > 1:  # as many rows, in the same share of prefill, for a fraction of the time
            trial = replace(workload, tokens_out=-(-workload.tokens_out // 8))
            prompts = [prompt[: -(-len(prompt) // 8)] for prompt in prompts]
        else:
            trial = workload
        first = {way: self._generate(way, trial, prompts) for way in self.ways}
        seconds = {way: answer["seconds"] for way, answer in first.items() if answer["outputs"]}
        close = [way for way in seconds if seconds[way] < _FAR_BEHIND * min(seconds.values())]
        for way in close if len(close) > 1 else ():
            seconds[way] = min(seconds[way], self._generate(way, trial, prompts)["seconds"])
        if seconds:
            self.chosen[workload] = min(seconds, key=seconds.__getitem__)
        return bool(seconds)

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        way, arrivals = self.chosen[workload], []
        if workload.decode_only:
            arrivals = [[self._generate(way, replace(workload, tokens_out=1), prompts)["seconds"]]]
        answer = self._generate(way, workload, prompts)
        return Timing(answer["seconds"], sum(map(len, answer["outputs"])), arrivals)

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        """In each way that has been chosen. The others are shut down."""
        ways = sorted(set(self.chosen.values()))
        self._ask(keep=ways)
        return [
            self._generate(way, Workload("", 1, len(prompt), count), [prompt])["outputs"][0] for way in ways
        ]

    def logits(self, sequences: Prompts) -> Floats:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._ask(logits=sequences, path=file.name)
            return np.asarray(np.load(file.name))

    def _generate(self, way: str, workload: Workload, prompts: Prompts) -> Any:
        fields = {
            name: getattr(workload, name) for name in ("tokens_out", "temperature", "logprobs", "beams")
        }
        return self._ask(way=way, prompts=prompts, **fields)

    def _ask(self, **order: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps(order), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            self._log.seek(0)
            raise RingmillError(
                f"{self._name} failed:\n{self._log.read()[-2000:].decode(errors='replace')}"
            ) from None


@contextmanager
def open_peer(name: str, model: Path, *, int8: bool = False) -> Iterator[Peer]:
    if not (python := environment.python_with(name)):
        raise RingmillError(f"{name} is not installed. Run `ringmill bench setup`.")
    changes = [(path.name, path.stat().st_mtime_ns) for path in sorted(model.iterdir())]
    converted = environment.home() / "models" / key_of(model.resolve(), changes)
    arguments = [name.replace(".", "_"), str(model), str(converted), "int8" if int8 else "16-bit"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [python, "-P", "-m", "peers.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment.variables(),
        ) as process,
    ):
        try:
            yield Peer(name, process, log)
        finally:
            process.kill()
