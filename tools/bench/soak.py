"""`ringmill bench soak`: random requests under load, among hostile ones, while actors are killed.

Each reply must equal that of the same request run alone, and the server must not grow.
"""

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
from ringmill.tools.bench.odd_connections import misbehave
from ringmill.tools.bench.odd_requests import BAD_BODIES, COSTLY_BODIES
from ringmill.tools.bench.race import path_of
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import TOY
from ringmill.tools.inspector.finder import attach
from ringmill.tools.running import run_trio

Json = dict[str, Any]

_CLIENTS = 24
_CASES = 150
_PROMPT_IDS = range(20, 380)
_MAX_KILL_INTERVAL_SECONDS = 15
_GROWTH_ALLOWED = 1.1
_OPTIONS = {
    # There are few blocks and slots, so that sequences are preempted, evicted and queued all the time.
    "max_num_seqs": 48,
    "max_model_len": 400,
    "kv_cache_memory_bytes": "768KiB",
    "max_num_batched_tokens": 96,  # The longer prompts then take several steps, and are overtaken.
    "max_queued_bytes": 64 << 20,
    "grammar_timeout": 2,
    "max_restarts": 1000,
}
_COSTLY_CLIENTS = 4
_MOST_SECONDS_BETWEEN_COSTLY_REQUESTS = 8


def make_case(rng: random.Random, prefixes: list[list[int]]) -> Json:
    """A request's body, with a random mix of features. Its prompt starts like others, to use the cache."""
    prefix = rng.choice(prefixes)
    prompt = prefix[: rng.randrange(len(prefix))] + rng.choices(_PROMPT_IDS, k=rng.randint(1, 30))
    case: Json = {
        "prompt": prompt,
        "seed": rng.getrandbits(32),
        "max_tokens": rng.randint(1, 200),
        "return_token_ids": True,
    }
    options: list[Json] = [
        {"stream": True},
        {"n": rng.randint(2, 5)},
        {"logprobs": rng.choice([0, 3, 20])},
        {"echo": True, "logprobs": rng.choice([1, 8])},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
        {"stop": ["e t", "ing ", "aa"]},
        rng.choice([{"guided_regex": "([a-m]{1,3}[0-9]){12}"}, {"guided_choice": list("abcdefghij")}, {}]),
        rng.choice([{"use_beam_search": True, "n": rng.randint(2, 8), "max_tokens": rng.randint(1, 24)}, {}]),
    ]
    for option in options:
        if rng.random() < 0.4:
            case |= option
    return case


def joined_choices(exchange: Exchange, streamed: bool) -> Json:
    """What a reply says of each choice, joined up if it came in events."""
    body = exchange.body()
    events = [body]
    if streamed:
        events = [event.removeprefix(b"data: ") for event in body.split(b"\n\n")[:-1]]
        if events.pop() != b"[DONE]":
            raise RingmillError("A stream ended without [DONE].")
    joined: Json = {}
    for event in map(json.loads, events):
        if "error" in event:
            raise RingmillError(event["error"]["message"])
        for choice in event["choices"]:
            logprobs = choice.pop("logprobs") or {}
            for name, value in (choice | logprobs).items():
                key = f"{choice['index']}.{name}"
                joined[key] = joined[key] + value if isinstance(joined.get(key), str | list) else value
    return joined


class Soak:
    """One soak test of a running server. The same seed gives the same requests."""

    def __init__(self, url: str, pid: int, seed: int) -> None:
        self._client = Client(url)
        self._front = psutil.Process(pid)
        self._segment = attach(pid)  # The server is another process, so it is read as the inspector reads it.
        self._seed = seed
        self._cases: list[tuple[Json, Json]] = []  # Each body is paired with its expected reply.
        self.counts: Counter[str] = Counter(compared=0, different=0, lost=0, kills=0)

    async def run(self, seconds: float) -> Json:
        rng = random.Random(self._seed)
        prefixes = [rng.choices(_PROMPT_IDS, k=120) for _ in range(4)]
        for case in (make_case(rng, prefixes) for _ in range(_CASES)):
            exchange = await self._client.exchange(self._message(case))
            self._cases.append((case, joined_choices(exchange, "stream" in case)))
        for make_body in COSTLY_BODIES:  # So that the first quarter has seen each, whatever the seed.
            await self._client.exchange(self._message(make_body(rng)))
        kill_interval = min(_MAX_KILL_INTERVAL_SECONDS, seconds / 6)
        # The first quarter brings memory to its working size, and the rest must not add to it.
        await self._apply_load(seconds / 4, kill_interval, rng)
        early = await self._at_rest()
        await self._apply_load(seconds * 3 / 4, kill_interval, rng)
        late = await self._at_rest()
        grew = any(late[name] > early[name] * _GROWTH_ALLOWED for name in ("memory_mib", "descriptors"))
        leaked = any(figures["blocks_used"] or figures["sequences"] for figures in (early, late))
        all_replies_right = self.counts["different"] == 0 and self.counts["lost"] == 0
        only_killed = late["restarts"] == self.counts["kills"]
        passed = self.counts["compared"] > 0 and all_replies_right and only_killed and not grew and not leaked
        return {"passed": passed, **self.counts, "after_a_quarter": early, "at_the_end": late}

    async def _apply_load(self, seconds: float, kill_interval: float, rng: random.Random) -> None:
        deadline = trio.current_time() + seconds
        async with trio.open_nursery() as nursery:
            for _ in range(_CLIENTS):
                nursery.start_soon(self._run_client, random.Random(rng.random()), deadline)
            nursery.start_soon(self._send_costly_requests, random.Random(rng.random()), deadline)
            with trio.move_on_at(deadline):
                while True:
                    await trio.sleep(kill_interval * rng.uniform(0.3, 1.3))
                    await self._kill(rng.choice(ACTORS[1:]))

    async def _kill(self, actor: str) -> None:
        before = snapshot(self._segment)
        pid = before["actors"][actor]["pid"]
        if pid in (child.pid for child in self._front.children()):
            os.kill(pid, signal.SIGKILL)
            self.counts["kills"] += 1
            while snapshot(self._segment)["restarts"] == before["restarts"] or not await self._is_healthy():
                await trio.sleep(0.1)

    async def _run_client(self, rng: random.Random, deadline: float) -> None:
        """Mostly it asks and compares. Sometimes it sends bad bytes, hangs up early or is slow to read."""
        while trio.current_time() < deadline:
            case, expected = rng.choice(self._cases)
            roll = rng.random()
            try:
                if roll < 0.05:
                    status, _ = (await self._client.exchange(self._message(rng.choice(BAD_BODIES)))).parse()
                    self.counts["refused" if status == 400 else "different"] += 1
                elif roll > 0.85:
                    await misbehave(self._client, rng)
                    self.counts["odd_connections"] += 1
                elif roll < 0.15:
                    async with await self._client.connect() as stream:
                        await stream.send_all(self._message(case))
                        await trio.sleep(rng.uniform(0, 0.05))
                    self.counts["disconnects"] += 1
                else:
                    stall = rng.uniform(0.5, 2) if roll < 0.17 else 0
                    exchange = await self._client.exchange(self._message(case), stall=stall)
                    self.counts["stalls"] += 1 if stall else 0
                    self.counts["compared"] += 1
                    if joined_choices(exchange, "stream" in case) != expected:
                        self.counts["different"] += 1
                        print(f"A different reply to {json.dumps(case)}", file=sys.stderr)
            except (RingmillError, trio.BrokenResourceError, trio.TooSlowError) as error:
                self.counts["lost"] += 1
                print(f"No reply ({error!r}) to {json.dumps(case)}", file=sys.stderr)
                if not self._front.is_running() or self._front.status() == psutil.STATUS_ZOMBIE:
                    raise RingmillError("The server has exited.") from None

    async def _send_costly_requests(self, rng: random.Random, deadline: float) -> None:
        """A few at once, every few seconds. Each may be served or refused, and its client may not wait."""

        async def send(body: Json, patience: float) -> None:
            with trio.move_on_after(patience):
                status, _ = (await self._client.exchange(self._message(body))).parse()
                self.counts[f"costly_{status}" if status in (200, 400, 429) else "different"] += 1

        with trio.move_on_at(deadline):
            while True:
                body = rng.choice(COSTLY_BODIES)(rng)
                async with trio.open_nursery() as nursery:
                    for _ in range(_COSTLY_CLIENTS):
                        nursery.start_soon(send, body, rng.choice([0.2, 10, 10]))
                await trio.sleep(rng.uniform(0, _MOST_SECONDS_BETWEEN_COSTLY_REQUESTS))

    async def _at_rest(self) -> Json:
        """What the server holds once it is idle."""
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
        async with open_server(str(path_of(model or TOY)), _OPTIONS | options) as (url, pid):
            print(f"Soaking for {seconds:g} s", file=sys.stderr)
            return await Soak(url, pid, options.get("seed", 0)).run(seconds)

    report = run_trio(soak)
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1
