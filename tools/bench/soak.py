"""A seeded storm of requests and killed actors, with each reply compared with the same request run alone."""

import json
import os
import random
import signal
import sys
from collections import Counter
from typing import Any

import psutil
import trio

from ringmill.actors.errors import RingmillError
from ringmill.shm.counters import ACTORS
from ringmill.shm.snapshot import snapshot
from ringmill.tools.bench.client import Client, Exchange
from ringmill.tools.bench.race import folder_of
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import TOY
from ringmill.tools.inspector.finder import attach
from ringmill.tools.running import run_trio

Json = dict[str, Any]

_CLIENTS, _CASES, _PROMPT_IDS = 24, 150, range(20, 380)
_LONGEST_CALM_SECONDS = 15
_GROWTH_ALLOWED = 1.1
# Few blocks and slots, so that sequences are preempted, evicted and queued all the time.
_OPTIONS = {"max_num_seqs": 48, "max_model_len": 400, "kv_cache_memory_bytes": "768KiB", "max_restarts": 1000}
_BAD_BODIES: tuple[Any, ...] = (
    b"{",
    {"prompt": []},
    {"prompt": [10**9]},
    {"prompt": [5], "n": -1},
    {"prompt": [5], "guided_regex": "("},
)


def make_case(dice: random.Random, stems: list[list[int]]) -> Json:
    stem = dice.choice(stems)
    prompt = stem[: dice.randrange(len(stem))] + dice.choices(_PROMPT_IDS, k=dice.randint(1, 30))
    case: Json = {
        "prompt": prompt,
        "seed": dice.getrandbits(32),
        "max_tokens": dice.randint(1, 200),
        "return_token_ids": True,
    }
    options: list[Json] = [
        {"stream": True},
        {"n": dice.randint(2, 5)},
        {"logprobs": dice.choice([0, 3, 20])},
        {"echo": True, "logprobs": dice.choice([1, 8])},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
        {"stop": ["e t", "ing ", "aa"]},
        dice.choice([{"guided_regex": "([a-m]{1,3}[0-9]){12}"}, {"guided_choice": list("abcdefghij")}, {}]),
        dice.choice(
            [{"use_beam_search": True, "n": dice.randint(2, 8), "max_tokens": dice.randint(1, 24)}, {}]
        ),
    ]
    for option in options:
        case |= option if dice.random() < 0.4 else {}
    return case


def essence(exchange: Exchange, streamed: bool) -> Json:
    """What a reply says of each choice, joined up if it came in events."""
    body = exchange.body()
    events = [event.removeprefix(b"data: ") for event in body.split(b"\n\n")[:-1]] if streamed else [body]
    if streamed and events.pop() != b"[DONE]":
        raise RingmillError("A stream ended without [DONE].")
    joined: Json = {}
    for event in map(json.loads, events):
        if "error" in event:
            raise RingmillError(event["error"]["message"])
        for choice in event["choices"]:
            for name, value in (choice | (choice["logprobs"] or {}) | {"logprobs": None}).items():
                key = f"{choice['index']}.{name}"
                joined[key] = joined[key] + value if isinstance(joined.get(key), str | list) else value
    return joined


class Soak:
    def __init__(self, url: str, pid: int, seed: int) -> None:
        self._client = Client(url)
        self._front = psutil.Process(pid)
        self._segment = attach(pid)
        self._seed = seed
        self._cases: list[tuple[Json, Json]] = []
        self.counts: Counter[str] = Counter(compared=0, different=0, lost=0, kills=0)

    async def run(self, seconds: float) -> Json:
        dice = random.Random(self._seed)
        stems = [dice.choices(_PROMPT_IDS, k=120) for _ in range(4)]
        for case in (make_case(dice, stems) for _ in range(_CASES)):
            self._cases.append(
                (case, essence(await self._client.exchange(self._message(case)), "stream" in case))
            )
        calm = min(_LONGEST_CALM_SECONDS, seconds / 6)
        # The first quarter brings memory to its working size, and the rest must not add to it.
        await self._storm(seconds / 4, calm, dice)
        early = await self._at_rest()
        await self._storm(seconds * 3 / 4, calm, dice)
        late = await self._at_rest()
        flat = all(late[name] <= early[name] * _GROWTH_ALLOWED for name in ("memory_mib", "descriptors"))
        whole = not (early["blocks_used"] or early["sequences"] or late["blocks_used"] or late["sequences"])
        passed = (
            flat
            and whole
            and self.counts["compared"] > 0
            and not self.counts["different"] + self.counts["lost"]
        )
        return {"passed": passed, **self.counts, "after_a_quarter": early, "at_the_end": late}

    async def _storm(self, seconds: float, calm: float, dice: random.Random) -> None:
        deadline = trio.current_time() + seconds
        async with trio.open_nursery() as nursery:
            for _ in range(_CLIENTS):
                nursery.start_soon(self._be_a_client, random.Random(dice.random()), deadline)
            with trio.move_on_at(deadline):
                while True:
                    await trio.sleep(calm * dice.uniform(0.3, 1.3))
                    await self._kill(dice.choice(ACTORS[1:]))

    async def _kill(self, actor: str) -> None:
        before = snapshot(self._segment)
        pid = before["actors"][actor]["pid"]
        if pid in (child.pid for child in self._front.children()):
            os.kill(pid, signal.SIGKILL)
            self.counts["kills"] += 1
            while snapshot(self._segment)["restarts"] == before["restarts"] or not await self._is_healthy():
                await trio.sleep(0.1)

    async def _be_a_client(self, dice: random.Random, deadline: float) -> None:
        while trio.current_time() < deadline:
            (case, expected), habit = dice.choice(self._cases), dice.random()
            try:
                if habit < 0.05:
                    status, _ = (await self._client.exchange(self._message(dice.choice(_BAD_BODIES)))).parse()
                    self.counts["refused" if status == 400 else "different"] += 1
                elif habit < 0.15:
                    async with await self._client.connect() as stream:
                        await stream.send_all(self._message(case))
                        await trio.sleep(dice.uniform(0, 0.05))
                    self.counts["disconnects"] += 1
                else:
                    stall = dice.uniform(0.5, 2) if habit < 0.17 else 0
                    exchange = await self._client.exchange(self._message(case), stall=stall)
                    self.counts["stalls"] += bool(stall)
                    self.counts["compared"] += 1
                    if essence(exchange, "stream" in case) != expected:
                        self.counts["different"] += 1
                        print(f"A different reply to {json.dumps(case)}", file=sys.stderr)
            except (RingmillError, trio.BrokenResourceError, trio.TooSlowError) as error:
                self.counts["lost"] += 1
                print(f"No reply ({error!r}) to {json.dumps(case)}", file=sys.stderr)
                if not self._front.is_running() or self._front.status() == psutil.STATUS_ZOMBIE:
                    raise RingmillError("The server has exited.") from None

    async def _at_rest(self) -> Json:
        # Abandoned connections are closed, and garbage collected, only after a quiet spell.
        with trio.move_on_after(30):
            while not await self._is_healthy() or len(self._front.net_connections()) > 1:
                await trio.sleep(0.5)
        await trio.sleep(1.5)
        figures = snapshot(self._segment)
        return {
            "memory_mib": round(self._front.memory_info().rss / 2**20),
            "descriptors": self._front.num_fds(),
            "blocks_used": figures["kv"]["blocks_used"],
            "sequences": len(figures["sequences"]),
            "restarts": figures["restarts"],
            "preemptions": figures["counters"]["preemptions"],
        }

    async def _is_healthy(self) -> bool:
        return (await self._client.exchange(self._client.message("/health"))).parse()[0] == 200

    def _message(self, body: Any) -> bytes:
        return self._client.message("/v1/completions", body)


def run_soak(model: str | None, options: dict[str, Any], seconds: float) -> int:
    """Print a report, and return the exit status."""

    async def soak() -> Json:
        async with open_server(str(folder_of(model or TOY)), _OPTIONS | options) as (url, pid):
            print(f"Soaking for {seconds:g} s", file=sys.stderr)
            return await Soak(url, pid, options.get("seed", 0)).run(seconds)

    report = run_trio(soak)
    print(json.dumps(report, indent=2))
    return int(not report["passed"])
