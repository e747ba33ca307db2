"""Runs another engine, a peer, in a worker process that times itself."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ringmill.shm.arrays import Floats
from ringmill.tools.bench.contenders import Contender
from ringmill.tools.bench.peers.process import Worker, open_worker
from ringmill.tools.bench.peers.worker import LOOK_UP
from ringmill.tools.bench.workloads import Prompts, Timing, Workload

_SECOND_TRIAL_RATIO = 1.4


class Peer(Contender):
    """Another engine. Of its variants, such as precisions, each workload runs on the fastest."""

    def __init__(self, worker: Worker, eos_ids: Sequence[int]) -> None:
        self._ask = worker.ask
        self._eos_ids = eos_ids
        self.variants: list[str] = self._ask(keep=[])
        self.chosen: dict[Workload, str] = {}

    async def warm_up(self, workload: Workload, prompts: Prompts) -> bool:
        """Every variant gets a trial, and those near the best get a second one, when they are warm."""
        if workload.spread:
            return False  # A peer runs one batch with one length, and does not stream.
        trial = workload
        if workload.prompts > 1:
            # The trial has as many rows and the same share of prefill, and takes a fraction of the time.
            trial = replace(workload, tokens_out=math.ceil(workload.tokens_out / 8))
            prompts = [prompt[: math.ceil(len(prompt) / 8)] for prompt in prompts]
        # Like this engine, a peer speculates only on real text.
        variants = [variant for variant in self.variants if workload.texts or not variant.endswith(LOOK_UP)]
        if workload.same_prompt:
            for variant in variants:
                self._generate(variant, replace(workload, tokens_out=1), prompts)
        first = {variant: self._generate(variant, trial, prompts) for variant in variants}
        seconds = {variant: answer["seconds"] for variant, answer in first.items() if answer["outputs"]}
        close = [
            variant for variant in seconds if seconds[variant] < _SECOND_TRIAL_RATIO * min(seconds.values())
        ]
        if len(close) > 1:
            for variant in close:
                seconds[variant] = min(seconds[variant], self._generate(variant, trial, prompts)["seconds"])
        if seconds:
            self.chosen[workload] = min(seconds, key=seconds.__getitem__)
        return bool(seconds)

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        variant = self.chosen[workload]
        arrivals = []
        if workload.decode_only:  # A peer does not stream, so a run of one token stands for its first.
            arrivals = [[self._generate(variant, replace(workload, tokens_out=1), prompts)["seconds"]]]
        answer = self._generate(variant, workload, prompts)
        ends = np.flatnonzero(np.isin(answer["outputs"][0], self._eos_ids))
        if workload.texts and len(ends):  # A peer always goes on past EOS, so it runs again as far as that.
            answer = self._generate(variant, replace(workload, tokens_out=int(ends[0]) + 1), prompts)
        return Timing(answer["seconds"], sum(map(len, answer["outputs"])), arrivals)

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        """A reply from each variant that has been chosen. The others are shut down."""
        variants = sorted(set(self.chosen.values()))
        self._ask(keep=variants)
        return [
            self._generate(variant, Workload("", 1, len(prompt), count), [prompt])["outputs"][0]
            for variant in variants
        ]

    def logits(self, sequences: Prompts) -> Floats:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._ask(logits=sequences, path=file.name)
            return np.asarray(np.load(file.name))

    def _generate(self, variant: str, workload: Workload, prompts: Prompts) -> Any:
        fields = {
            name: getattr(workload, name)
            for name in ("tokens_out", "temperature", "logprobs", "beams", "same_prompt")
        }
        return self._ask(variant=variant, prompts=prompts, **fields)


@contextmanager
def open_peer(name: str, model: Path, precision: str, eos_ids: Sequence[int] = ()) -> Iterator[Peer]:
    with open_worker("worker", name, model, precision) as worker:
        yield Peer(worker, eos_ids)
