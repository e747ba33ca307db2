"""`ringmill bench adapters`: what LoRA adapters cost a batch, and how soon a new one is in use."""

import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np
import trio

from ringmill.engine import Engine
from ringmill.loading.adapters.modules import Modules
from ringmill.loading.model import Model
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Floats
from ringmill.startup import open_engine
from ringmill.tools.bench.race import path_of, say, wait_for_quiet
from ringmill.tools.bench.workloads import WORKLOADS, without_speculation
from ringmill.tools.running import run_trio

_ADAPTERS = [str(number) for number in range(8)]
_RANK = 16
_CONFIG = {"r": _RANK, "lora_alpha": _RANK}
_BATCH = WORKLOADS["batch"]


def random_adapter(model: Model, random: np.random.Generator) -> dict[str, Floats]:
    """In float32, on every linear layer but the head, as PEFT makes one for `all-linear`."""
    tensors = {}
    for name, module in Modules(model.settings, model.config.model).linear.items():
        if name != "lm_head":
            tensors[f"{name}.lora_A.weight"] = 0.01 * random.standard_normal(
                (_RANK, module.depth), np.float32
            )
            tensors[f"{name}.lora_B.weight"] = 0.01 * random.standard_normal(
                (module.columns, _RANK), np.float32
            )
    return tensors


def measure_adapters(model: str, options: dict[str, Any], rounds: int) -> None:
    path = path_of(model)
    options = without_speculation(options)
    options.pop("enable_lora", None)

    async def measure() -> None:
        async with (
            open_engine(path, **options) as plain,
            open_engine(path, enable_lora=True, **options) as engine,
        ):
            await _compare_batches(plain, engine, rounds)
            await _compare_swaps(engine, str(path), rounds)

    run_trio(measure)


async def _compare_batches(plain: Engine, engine: Engine, rounds: int) -> None:
    random = np.random.default_rng()
    for name in _ADAPTERS:
        await engine.load_adapter(name, random_adapter(engine.model, random), _CONFIG)

    async def batch(engine: Engine, adapters: list[str] | list[None]) -> None:
        async with trio.open_nursery() as nursery:
            for number, prompt in enumerate(
                _BATCH.draw_prompts(random, engine.model.config.model.vocab_size)
            ):
                params = SamplingParams(**_BATCH.fields(), adapter=adapters[number % len(adapters)])
                nursery.start_soon(engine.generate, prompt, params)

    runs = {
        "without --enable-lora": lambda: batch(plain, [None]),
        "enabled and unused": lambda: batch(engine, [None]),
        f"over {len(_ADAPTERS)} adapters of rank {_RANK}": lambda: batch(engine, _ADAPTERS),
    }
    seconds = await _median_seconds(runs, rounds)
    base = next(iter(seconds.values()))
    for name, each in seconds.items():
        print(f"batch, {name}: {_BATCH.tokens_made / each:,.1f} tokens/s, {base / each:.2f}x")


async def _compare_swaps(engine: Engine, folder: str, rounds: int) -> None:
    """Each is timed up to the first token that has the new weights."""
    tensors = random_adapter(engine.model, np.random.default_rng())

    async def swap() -> None:
        await engine.load_adapter(_ADAPTERS[0], tensors, _CONFIG)
        await engine.generate([5], SamplingParams(max_tokens=1, adapter=_ADAPTERS[0]))

    async def update() -> None:
        await engine.update_weights(folder)
        await engine.generate([5], SamplingParams(max_tokens=1))

    runs = {"swapping an adapter": swap} | ({"a whole update": update} if engine.model.takes_updates else {})
    for name, each in (await _median_seconds(runs, rounds)).items():
        print(f"{name}: {each:.3f} s")


async def _median_seconds(runs: Mapping[str, Callable[[], Awaitable[None]]], rounds: int) -> dict[str, float]:
    """They take turns, and the first round only warms them up."""
    seconds = defaultdict(list)
    for number in range(1 + rounds):
        say(f"Round {number} of {rounds}" if number else "Warming up")
        for name, run in runs.items():
            await wait_for_quiet()
            began = time.perf_counter()
            await run()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}
