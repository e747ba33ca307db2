"""`ringmill bench isolation`: what a long prompt, and a flood of big requests, cost everyone else."""

import json
import random
import string
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import Any

import psutil
import trio

from ringmill.tools.bench.client import Client
from ringmill.tools.bench.race import path_of, say
from ringmill.tools.bench.servers import open_server
from ringmill.tools.running import run_trio

Json = dict[str, Any]

_PROMPT_IDS = range(20, 380)
_LONG_PROMPT_TOKENS = 4000
_SHORT_PROMPT_TOKENS = 16
_ARRIVALS = (0.02, 0.3, 0.6)  # when the short request comes, as a share of the prefill's time
_FLOOD_REQUESTS = 60
_FLOOD_STOP_BYTES = 1_000_000


def measure_isolation(model: str, options: dict[str, Any]) -> None:
    async def measure() -> Json:
        async with open_server(str(path_of(model)), options | {"enable_admin_api": True}) as (url, pid):
            client = Client(url)
            return await _overtake(client) | await _flood(client, psutil.Process(pid))

    print(json.dumps(run_trio(measure), indent=2))


async def _overtake(client: Client) -> Json:
    say("A short request during a long prefill")
    await _seconds_to_first_token(client, _SHORT_PROMPT_TOKENS)  # to warm up
    alone = await _seconds_to_first_token(client, _LONG_PROMPT_TOKENS)
    waits = []
    for share in _ARRIVALS:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_seconds_to_first_token, client, _LONG_PROMPT_TOKENS)
            await trio.sleep(share * alone)
            waits.append(await _seconds_to_first_token(client, _SHORT_PROMPT_TOKENS))
    return {
        "prefill_seconds": round(alone, 2),
        "short_request_seconds": [round(wait, 2) for wait in waits],
        "worst_share_of_the_prefill": round(max(waits) / alone, 3),
    }


async def _seconds_to_first_token(client: Client, prompt_tokens: int) -> float:
    body = {"prompt": random.choices(_PROMPT_IDS, k=prompt_tokens), "max_tokens": 1}
    began = time.perf_counter()
    (await client.exchange(client.message("/v1/completions", body))).body()
    return time.perf_counter() - began


async def _flood(client: Client, front: psutil.Process) -> Json:
    """All of its requests come at once, and those that are accepted stay open."""
    say("Big requests to a paused server")
    (await client.exchange(client.message("/pause", {}))).body()
    stop = "".join(random.choices(string.ascii_letters, k=_FLOOD_STOP_BYTES))
    message = client.message("/v1/completions", {"prompt": [5], "stop": stop, "stream": True})
    statuses: Counter[str] = Counter()
    before = peak = front.memory_info().rss

    async def ask(stream: trio.SocketStream) -> None:
        await stream.send_all(message)
        _, status, _ = (await stream.receive_some()).split(b" ", 2)
        statuses[status.decode()] += 1

    async with AsyncExitStack() as connections:
        streams = [
            await connections.enter_async_context(await client.connect()) for _ in range(_FLOOD_REQUESTS)
        ]
        async with trio.open_nursery() as nursery:
            for stream in streams:
                nursery.start_soon(ask, stream)
            while statuses.total() < _FLOOD_REQUESTS:
                await trio.sleep(0.01)
                peak = max(peak, front.memory_info().rss)
    return {"flood_statuses": statuses, "flood_growth_mib": round((peak - before) / 2**20)}
