"""No schema or grammar ends the server, restarts an actor, or changes a stream that runs beside it."""

import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support import grammars

# For a longer run: RINGMILL_FUZZ_GRAMMARS=5000 pytest tests/web/test_grammar_fuzz.py
COUNT = int(os.environ.get("RINGMILL_FUZZ_GRAMMARS", 80))


def streamed_text(server):
    body = {"prompt": "the", "seed": 0, "max_tokens": 200, "guided_regex": "([a-f][0-9]){99}", "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        events = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1])


def test_random_schemas_and_grammars(server):
    rng = random.Random(0)
    structures = [grammars.chain_of_references(3000), grammars.ENDLESS_AFTER_X, grammars.AMBIGUOUS]
    structures += [grammars.random_structure(rng) for _ in range(COUNT)]
    bodies = [
        {
            "prompt": "the",
            "seed": seed,
            "n": 4,
            "use_beam_search": seed % 4 == 3,
            "structured_outputs": structure,
        }
        for seed, structure in enumerate(structures)
    ]
    pids = server.pids()
    expected = streamed_text(server)
    over = threading.Event()

    def stream_alongside():
        texts = {streamed_text(server)}
        while not over.is_set():
            texts.add(streamed_text(server))
        return texts

    with ThreadPoolExecutor(9) as threads:
        alongside = threads.submit(stream_alongside)
        try:
            replies = list(threads.map(lambda body: server.http.post("/v1/completions", json=body), bodies))
        finally:
            over.set()
    statuses = Counter(reply.status_code for reply in replies)
    assert statuses.keys() == {200, 400}
    assert min(statuses.values()) > COUNT / 5
    assert alongside.result() == {expected}
    assert server.pids() == pids
