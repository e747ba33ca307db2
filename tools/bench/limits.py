"""What the machine can do at best, measured, and the least time that this leaves a workload."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import STRIP, fma, load, prefetch, splat, store
from ringmill.actors.executor.parallel.team import Job, Program, Team
from ringmill.loading import machine
from ringmill.loading.model import Model
from ringmill.shm.arrays import Floats
from ringmill.tools.bench.workloads import Workload

_PIECE = 1 << 20
_PIECES = 256  # Together they are a GiB of float32, which no cache holds.
_STREAMS = (1, 4)  # Some cores fetch faster from several places than from one, and some slower.
_CHAINS = 6  # `_multiply` has this many independent sums, so that none waits for its last result.
_STEPS = 1 << 17


class _Probe(NamedTuple):
    """The arguments of the two kernels that measure the machine."""

    values: Floats
    out: Floats  # [threads, STRIP]. Storing a result keeps the compiler from removing the work.
    streams: int  # the places in a piece that are read at once


def _read(jobs: Job[_Probe], piece: int, thread: int) -> None:
    """Sum one piece of values [_PIECES * _PIECE], as fast as memory allows."""
    values = jobs[0].values
    sums = splat(0.0)
    share = _PIECE // jobs[0].streams
    for offset in range(piece * _PIECE, piece * _PIECE + share, STRIP):
        for at in range(offset, offset + _PIECE, share):
            for line in range(0, STRIP, 16):
                prefetch(values, at + line + 1024)
            sums = sums + load(values, at)
    store(jobs[0].out[thread], 0, sums)


def _multiply(jobs: Job[_Probe], piece: int, thread: int) -> None:
    """Multiply and add values [STRIP] in registers, as fast as the arithmetic units allow."""
    x = load(jobs[0].values, 0)
    a = x
    b = x + 1.0
    c = x + 2.0
    d = x + 3.0
    e = x + 4.0
    f = x + 5.0
    for _ in range(_STEPS):
        a = fma(x, x, a)
        b = fma(x, x, b)
        c = fma(x, x, c)
        d = fma(x, x, d)
        e = fma(x, x, e)
        f = fma(x, x, f)
    store(jobs[0].out[thread], 0, a + b + c + d + e + f)


def _best_seconds(kernel: Callable[[Job[_Probe], int, int], None], values: Floats, streams: int = 1) -> float:
    team = Team(machine.usable_cores(), np.zeros(64, np.int64))
    program = Program()
    times = []
    program.add(kernel, _Probe(values, zeros((team.size, STRIP)), streams), np.array([_PIECES]))
    for _ in range(12):
        began = time.perf_counter()
        team.run(program)
        times.append(time.perf_counter() - began)
    team.close()
    return min(times)


def measure_bandwidth() -> float:
    values = zeros((_PIECES * _PIECE,), huge=True)
    values[:] = 1
    return values.nbytes / min(_best_seconds(_read, values, streams) for streams in _STREAMS)


class Limits(NamedTuple):
    """The machine's memory bandwidth and arithmetic rate, with all its cores at work."""

    bytes_per_second: float
    flops: float  # A float32 multiply-add counts as two.

    @classmethod
    def measure(cls) -> "Limits":
        operations = 2 * STRIP * _CHAINS * _STEPS * _PIECES
        return cls(measure_bandwidth(), operations / _best_seconds(_multiply, np.ones(STRIP, np.float32)))

    def best(self, workload: Workload, loaded: Model) -> tuple[str, float]:
        """Which limit binds the workload if its sums are float32, and its figure there."""
        model = loaded.config.model
        head = model.vocab_size * model.hidden_size
        embeddings_and_head = head if model.tied_embeddings else 2 * head
        body = model.active_parameters - embeddings_and_head
        per_key = sum(2 * model.mixer_width(layer) for layer in model.attention_layers)
        rows = workload.prompts * max(workload.beams, 1)
        steps = workload.tokens_out - 1
        work = rows * steps * (body + head + per_key * (workload.tokens_in + steps / 2))
        passes = steps
        if not workload.decode_only:
            passes += 1
            work += workload.prompts * (workload.tokens_in * (body + per_key * workload.tokens_in / 2) + head)
        cached = (
            workload.prompts * steps * (workload.tokens_in + steps / 2) * loaded.config.kv_bytes_per_token
        )
        seconds = {
            "arithmetic": 2 * work / self.flops,
            "memory": (loaded.step_bytes * passes + cached) / self.bytes_per_second,
        }
        if workload.decode_only:
            del seconds["arithmetic"]  # One row leaves it idle, and with integers it would be far quicker.
        binding = max(seconds, key=seconds.__getitem__)
        return binding, workload.figure(seconds[binding], first_token=0)
