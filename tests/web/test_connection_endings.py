"""However a connection ends, it is closed and its requests are freed. The server is in the test's loop."""

import gc
import json
import socket
import struct
import weakref
from contextlib import asynccontextmanager

import h2.settings
import pytest
import trio

from ringmill.web import http
from ringmill.web.app import create_app
from ringmill.web.openai.service import Service
from ringmill.web.settings import ServerSettings
from ringmill.web.transport import connection, http2
from ringmill.web.transport.listener import Listener
from support.http2 import Http2Client
from support.live import until
from support.rig import open_rig

BODY = {"prompt": [5], "max_tokens": 50, "ignore_eos": True}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@pytest.fixture(scope="module")
def rig(tiny):
    """Its actors take no step unless a test says so, so a request stays open."""
    with open_rig(tiny) as rig:
        yield rig


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@asynccontextmanager
async def serving(rig):
    settings = ServerSettings()
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listener = Listener(create_app(Service(rig.engine), settings), listening, settings)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listener.run)
            yield listening.getsockname()[1]
            listener.stop()
    rig.run_dry()


def send(port, data):
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(data)
    return client


def post(port, version, body, after=b""):
    if version == "1.1":
        content = json.dumps(body).encode()
        return send(port, POST % (len(content), content) + after)
    client = Http2Client(port)
    client.post(body)
    return client.socket


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def break_the_protocol(client):
    client.sendall(b"\0\0\0\x04\0\0\0\0\x01")  # In HTTP/2 this is a SETTINGS frame that names a stream.
    client.shutdown(socket.SHUT_WR)


async def read_until_closed(client):
    with client:
        return await trio.to_thread.run_sync(client.makefile("rb").read)


@pytest.mark.parametrize("leave", [socket.socket.close, reset, break_the_protocol])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("version", "after"), [("1.1", b""), ("1.1", b"\r\n"), ("2", b"")])
async def test_a_request_whose_client_has_gone_is_freed_with_no_collection(
    rig, without_gc, version, after, stream, leave
):
    async with serving(rig) as port:
        with post(port, version, BODY | {"stream": stream}, after) as client:
            await until(lambda: len(rig.front.open_requests))
            (request,) = map(weakref.ref, rig.front.open_requests)
            await trio.sleep(0.01)
            leave(client)
            await until(lambda: not rig.front.memory.used)
    assert request() is None


@pytest.mark.parametrize("sent", [b"", b"GET / HT", HTTP2_PREFACE, b"GET /load HTTP/1.1\r\nHost: x\r\n\r\n"])
async def test_a_connection_with_no_request_is_closed(rig, monkeypatch, sent):
    monkeypatch.setattr(connection, "_IDLE_SECONDS", 0.2)
    async with serving(rig) as port:
        answer = await read_until_closed(send(port, sent))
    assert answer.startswith(b"HTTP/1.1 200") == (b"/load" in sent)


async def test_a_body_that_never_ends_gets_a_408(rig, monkeypatch):
    monkeypatch.setattr(http, "_BODY_TIMEOUT_SECONDS", 0.1)
    async with serving(rig) as port:
        assert (await read_until_closed(send(port, POST % (100, b"{")))).startswith(b"HTTP/1.1 408")
    assert rig.front.memory.used == 0


async def test_an_http2_stream_that_is_never_read_is_reset_and_its_connection_goes_on(rig, monkeypatch):
    monkeypatch.setattr(http2, "STALLED_READER_SECONDS", 0.1)
    async with serving(rig) as port:
        with Http2Client(port) as client:
            client.opens_windows = False
            client.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 100})
            stalled = client.start("/metrics", "GET")
            await trio.to_thread.run_sync(client.read_until, lambda: stalled in client.reset)
            status, _ = await trio.to_thread.run_sync(client.reply, client.start("/load", "GET"))
    assert status == 200


async def test_another_asgi_server_can_start_the_app(rig):
    events = [{"type": "lifespan.startup"}, {"type": "lifespan.shutdown"}]
    answers = []

    async def receive():
        return events.pop(0)

    async def answer(message):
        answers.append(message["type"])

    await create_app(Service(rig.engine), ServerSettings())({"type": "lifespan"}, receive, answer)
    assert answers == ["lifespan.startup.complete", "lifespan.shutdown.complete"]
