"""Whatever one connection does, it costs the server and the other connections nothing."""

import json
import os
import random
import re
import resource
import socket
from contextlib import ExitStack

import h2.settings
import psutil
import pytest
import trio

from ringmill.tools.bench.client import Client
from ringmill.tools.bench.odd_connections import misbehave
from ringmill.tools.bench.soak import joined_choices
from support.http2 import Http2Client
from support.live import wait_for

SEEDED = {"prompt": [5, 6], "seed": 1, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
BIG_REPLY = {"prompt": [5], "n": 8, "max_tokens": 300, "logprobs": 100, "ignore_eos": True}


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=120)


def answer_to(server, data):
    """All that the server sends until it closes the connection."""
    with connect(server) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def descriptors_of(server):
    return psutil.Process(server.process.pid).num_fds()


def test_an_upgrade_with_bad_settings_ends_only_its_own_connection(server):
    answer_to(server, b"GET /version HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\nHTTP2-Settings: a\r\n\r\n")
    assert server.complete(**SEEDED)["choices"]


def test_a_path_that_is_not_ascii_ends_only_its_own_connection_and_is_escaped_in_the_log(server):
    with Http2Client(server.port) as client:
        client.start("/caf\N{LATIN SMALL LETTER E WITH ACUTE}\x1b[2J", "GET")
        client.socket.makefile("rb").read()
    assert server.complete(**SEEDED)["choices"]
    assert r"caf\xc3\xa9\x1b[2J" in server.log()


def test_an_upgrade_to_http2_is_answered_in_http2(server):
    with Http2Client(server.port) as client:
        client.h2 = type(client.h2)()
        settings = client.h2.initiate_upgrade_connection()
        client.socket.sendall(
            b"GET /version HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\nHTTP2-Settings: %b\r\n\r\n" % settings
        )
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += client.socket.recv(1)
        assert head.startswith(b"HTTP/1.1 101")
        status, body = client.reply(1)
    assert (status, json.loads(body)) == (200, server.http.get("/version").json())


def test_the_rest_of_a_refused_body_harms_no_other_stream_of_its_connection(server):
    with Http2Client(server.port) as client:
        refused = client.start("/nowhere")
        assert client.reply(refused)[0] == 404
        neighbour = client.post(SEEDED)
        client.send_body(refused, b"x" * 200_000)
        assert json.loads(client.reply(neighbour)[1])["choices"] == server.complete(**SEEDED)["choices"]


def test_a_client_that_reads_only_after_sending_a_whole_refused_body_gets_the_refusal(server):
    body = b"x" * (20 << 20)
    head = b"POST /nowhere HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    assert b"There is no route" in answer_to(server, head + body)


def test_an_http2_connection_outlasts_a_thousand_requests_and_resets(server):
    with Http2Client(server.port) as client:
        for _ in range(1100):
            client.h2.reset_stream(client.start("/v1/completions"))
        assert client.reply(client.post(SEEDED))[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [SEEDED, BIG_REPLY], ids=["small", "big"])
def test_an_http2_client_that_leaves_in_mid_reply_leaves_no_descriptor(server, body, stream):
    with Http2Client(server.port) as client:
        client.opens_windows = False
        client.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 10})
        number = client.post(body | {"stream": stream})
        client.read_until(lambda: client.bodies[number])
        process = psutil.Process(server.process.pid)
        (held,) = (each.fd for each in process.net_connections() if each.raddr == client.socket.getsockname())
        link = f"/proc/{server.process.pid}/fd/{held}"
        name = os.readlink(link)
    wait_for(lambda: os.path.realpath(link).rpartition("/")[2] != name, 60)
    wait_for(server.is_idle)


def test_a_reply_is_written_only_as_fast_as_an_http2_client_opens_its_window(server):
    with Http2Client(server.port) as client:
        client.opens_windows = False
        number = client.post(BIG_REPLY | {"request_id": "unread"})
        client.read_until(lambda: len(client.bodies[number]) == 65535)
        for _ in range(50):  # Each takes the server some turns, in which it could have written on.
            server.http.get("/version")
        client.h2.reset_stream(number)
        client.opens_windows = True
        client.h2.increment_flow_control_window(65535)
        assert len(json.loads(client.reply(client.post(BIG_REPLY))[1])["choices"]) == 8
    written = wait_for(lambda: re.search(r"cmpl-unread prompt=1 completion=(\d+)", server.log()))
    assert int(written[1]) <= 900, "of 2,400"


def test_a_websocket_handshake_is_refused_with_its_reason(server):
    answer = answer_to(
        server,
        b"GET /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n",
    )
    head, _, body = answer.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "no WebSockets" in json.loads(body)["error"]["message"]


def test_pipelined_requests_are_answered_in_order(server):
    request = b"GET %b HTTP/1.1\r\nHost: x\r\n%b\r\n"
    answer = answer_to(server, request % (b"/load", b"") + request % (b"/version", b"Connection: close\r\n"))
    assert 0 < answer.index(b'"server_load"') < answer.index(b'"version"')


@pytest.mark.parametrize("room", [0, 100])
def test_running_out_of_descriptors_only_delays_new_connections(server, room):
    pid = server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        early = stack.enter_context(Http2Client(server.port))
        assert early.reply(early.post(SEEDED))[0] == 200
        stack.callback(resource.prlimit, pid, resource.RLIMIT_NOFILE, limits)
        limit = descriptors_of(server) + 1 + room
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
        crowd = [stack.enter_context(connect(server)) for _ in range(150)]
        wait_for(lambda: "new connections have to wait" in server.log())
        assert early.reply(early.post(SEEDED))[0] == 200
        page = early.start("/", "GET")
        assert early.reply(page)[0] == 200
        assert descriptors_of(server) <= limit - min(room, 40), "some are kept for restarting the actors"
        for connection in crowd:
            with connection:
                connection.sendall(b"GET /version HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
                assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")


async def test_no_raw_bytes_end_the_server_restart_an_actor_or_change_a_stream(server):
    client = Client(server.url)
    body = SEEDED | {"max_tokens": 300, "logprobs": 2, "stream": True, "vllm_xargs": {"dawdle": 0.001}}
    message = client.message("/v1/completions", body)
    alone = joined_choices(await client.exchange(message), streamed=True)
    logged = len(server.log())
    descriptors = descriptors_of(server)
    seeds = list(range(int(os.environ.get("RINGMILL_FUZZ_CASES", 1500))))

    async def fuzz():
        while seeds:
            await misbehave(client, random.Random(seeds.pop()))

    async with trio.open_nursery() as nursery:
        for _ in range(16):
            nursery.start_soon(fuzz)
        while seeds:
            assert joined_choices(await client.exchange(message), streamed=True) == alone

    wait_for(lambda: descriptors_of(server) <= descriptors and server.is_idle(), 60)
    assert server.http.get("/load").json() == {"server_load": 0}
    assert server.figures()["restarts"] == 0
    log = server.log()[logged:]
    assert " 200 cmpl-" in log and " 404 " in log and " 499 " in log, "the fuzzing reaches the routes"
    assert "Traceback" not in log
    assert log.replace("\n", "").isprintable()
