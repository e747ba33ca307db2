"""What waits is bounded in bytes, and what does not fit gets a 429."""

import json
import random
import socket
import string
import weakref
from contextlib import ExitStack

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import ringmill
from ringmill import OverloadedError, RequestError, SamplingParams
from ringmill.front.memory import MemoryBudget, Reservation
from support.live import open_server, until, wait_for
from support.rig import complete, open_rig

LIMIT = 96 << 20
LETTERS = "".join(random.Random(0).choices(string.ascii_letters, k=1_000_000))


@pytest.fixture(scope="module")
def server(tiny):
    with open_server(tiny, "--enable-admin-api", "--max-queued-bytes", "96MiB") as server:
        yield server


def start(server, stack, content, length=None):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=120))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (
        length or len(content)
    )
    connection.sendall(head + content)
    return connection


def count_accepted(server, stack, body):
    """Send it again and again, and leave each open, until one is refused."""
    content = json.dumps({"prompt": [5], "stream": True} | body).encode()
    for count in range(100):
        head = start(server, stack, content).recv(4096)
        if not head.startswith(b"HTTP/1.1 200"):
            assert head.startswith(b"HTTP/1.1 429")
            assert b"retry-after" in head.lower()
            assert b"--max-queued-bytes" in head
            return count
    raise AssertionError("none was refused")


@pytest.mark.parametrize(
    ("body", "least_bytes"),
    [
        ({"stop": LETTERS}, 28_000_000),
        ({"n": 4096}, 4096 * 300),
        ({"prompt": [[300] * 100] * 1000}, 100_000 * 36),
        ({"vllm_xargs": {"unused": [[]] * 300_000}}, 300_000 * 64),
    ],
    ids=["stop", "n", "prompts", "parsed JSON"],
)
def test_a_paused_server_takes_only_what_fits_and_still_takes_small_requests(server, body, least_bytes):
    server.http.post("/pause")
    with ExitStack() as stack:
        accepted = count_accepted(server, stack, body)
        assert 1 <= accepted <= LIMIT // least_bytes
        small = start(server, stack, b'{"prompt": [5], "stream": true}')
        assert small.recv(4096).startswith(b"HTTP/1.1 200")
    wait_for(lambda: server.http.get("/load").json() == {"server_load": 0})
    with ExitStack() as stack:
        assert count_accepted(server, stack, body) == accepted, "all of it was given back"
    wait_for(lambda: server.http.get("/load").json() == {"server_load": 0})
    server.http.post("/resume")


def test_bodies_count_as_they_arrive_and_not_by_what_they_announce(server):
    body = {"prompt": [5], "max_tokens": 1, "ignored": "x" * 20_000_000}
    with ExitStack() as stack:
        for _ in range(10):
            start(server, stack, b"{", length=30_000_000)
        assert server.complete(**body)["choices"]
        for _ in range(3):
            start(server, stack, b" " * 20_000_000, length=30_000_000)
        wait_for(lambda: server.http.post("/v1/completions", json=body).status_code == 429)
        assert server.complete(prompt=[5])["choices"]
    wait_for(lambda: server.http.post("/v1/completions", json=body).status_code == 200)


def test_a_body_with_no_length_is_held_to_the_limit_too(server):
    reply = server.http.post("/v1/completions", content=(b" " * (1 << 20) for _ in range(33)))
    assert reply.status_code == 413


def test_a_script_waits_for_memory_where_a_client_would_be_refused(tiny):
    params = [SamplingParams(max_tokens=30, stop=LETTERS[:10_000], seed=seed) for seed in range(12)]
    with ringmill.LLM(tiny, max_queued_bytes=1) as llm:
        assert len(llm.generate([[5]] * 12, params, progress=False)) == 12
        assert llm._engine.front.memory.used == 0


async def test_the_async_calls_wait_for_memory_too(tiny):
    params = SamplingParams(max_tokens=3, stop=LETTERS[:10_000])
    results = []

    async def generate():
        results.append(await rig.engine.generate([5], params))

    with open_rig(tiny, max_queued_bytes=1) as rig:
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(generate)
            await until(lambda: len(rig.front.open_requests) == 2)
            # Each release wakes every waiter, and those with no room have yet to go back to waiting.
            await trio.testing.wait_all_tasks_blocked()
            assert (len(rig.front.open_requests), len(rig.front.memory.waiters)) == (2, 4)
            await until(lambda: rig.run_dry() or len(results) == 6)


def test_a_request_that_could_never_run_is_told_so_even_when_memory_is_short(tiny):
    with open_rig(tiny, max_queued_bytes=1) as rig:
        for _ in range(2):
            rig.engine.reserve_memory().count(1 << 20)
        with pytest.raises(RequestError, match="max-request-sequences"):
            rig.submit([[5]], SamplingParams(n=100_000))


def test_a_request_that_is_aborted_behind_another_is_freed_at_once(tiny):
    with open_rig(tiny, max_num_seqs=1) as rig:
        rig.submit([[5]] * 20, SamplingParams())
        aborted = weakref.ref(rig.submit([[5]], SamplingParams()))
        rig.front.abort(aborted())
        assert aborted() is None


@pytest.mark.parametrize("fields", [{"logprobs": 100, "max_tokens": 200}, {"prompt_logprobs": 100}], ids=str)
def test_logprobs_that_nobody_reads_stop_more_from_being_made_and_nothing_else(tiny, fields):
    big = SamplingParams(ignore_eos=True, **fields)
    reply_bytes = 200 * 101 * 8
    with open_rig(tiny, max_num_seqs=1, max_queued_bytes=8 * reply_bytes) as rig, ExitStack() as unread:

        def start(params, **how):
            request = complete(rig.engine.prepare([[5] * 200], params, **how))
            return unread.enter_context(rig.engine.running(request))

        flood = [start(big) for _ in range(20)]
        others = [start(SamplingParams(logprobs=1)), start(big, wait=True)]
        rig.run_dry()
        served = [request for request in flood if not request.error]
        assert 4 <= len(served) <= 8
        assert isinstance(flood[-1].error, OverloadedError)
        assert all(request.done and not request.error for request in others)

        unread.close()
        assert rig.front.memory.used_by_output == 0
        later = start(big)
        rig.run_dry()
        assert later.done and not later.error


def test_small_reservations_have_a_bound_of_their_own():
    budget = MemoryBudget(100 << 20)
    Reservation(budget).count(1 << 30)
    for _ in range(1600):
        Reservation(budget).grow(64 << 10)
    with pytest.raises(OverloadedError):
        Reservation(budget).grow(1)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3 << 20) | st.none())))
def test_what_is_granted_beside_two_large_requests_stays_within_the_limit(operations):
    budget = MemoryBudget(8 << 20)
    reservations = [Reservation(budget) for _ in range(10)]
    for number, extra in operations:
        reservation = reservations[number]
        others = sum(each.size > 64 << 10 for each in reservations if each is not reservation)
        if extra is None:
            reservation.__exit__()
        else:
            try:
                reservation.grow(extra)
            except OverloadedError:
                assert others >= 2 and reservation.size + extra > 64 << 10
            else:
                assert budget.used <= budget.limit or others < 2 or reservation.size <= 64 << 10
        assert budget.used == sum(each.size for each in reservations)
        assert budget.used_by_small == sum(each.size for each in reservations if each.size <= 64 << 10)
