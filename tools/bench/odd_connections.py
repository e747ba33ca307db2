"""What broken and hostile clients send: raw HTTP/1.1 and HTTP/2, for the soak and for the fuzz test.

Each conversation starts as a real one and is then damaged, since bytes that are random throughout would all
be refused at their first line.
"""

import random
import socket
import struct
from contextlib import suppress

import h2.config
import h2.connection
import h2.settings
import trio

from ringmill.tools.bench.client import Client

_BODIES = (
    b'{"prompt": [5, 6], "max_tokens": 8}',
    b'{"prompt": [5, 6], "max_tokens": 200, "n": 3, "stream": true, "logprobs": 20, "ignore_eos": true}',
    b"",
    b"x" * 70_000,
)
_METHODS = (*[b"POST"] * 6, b"GET", b"GET", b"HEAD", b"OPTIONS", b"CONNECT", b"PRI", b"\xff")
_PATHS = (
    *[b"/v1/completions"] * 8,
    *(b"/", b"/version", b"/nowhere", b"*", b"?", b"//", b"http://[", b"http://a/version"),
    *(b"/caf\xc3\xa9", b"/%ff%00%1b", b"/v1/models/%0d%0a", b"/version?\xff", b"/v1//models"),
)
_HOSTS = (*[b"localhost"] * 8, b"", b"[", b"a:b", b"\xff", b"a..b", b"xn--")
_EXTRA_HEADERS: tuple[list[tuple[bytes, bytes]], ...] = (
    [(b"upgrade", b"h2c"), (b"http2-settings", b"a")],
    [(b"upgrade", b"h2c"), (b"http2-settings", b"")],
    [
        (b"connection", b"upgrade"),
        (b"upgrade", b"websocket"),
        (b"sec-websocket-key", b"AAAAAAAAAAAAAAAAAAAAAA=="),
        (b"sec-websocket-version", b"13"),
    ],
    [(b"connection", b"close")],
    [(b"expect", b"100-continue")],
    [(b"transfer-encoding", b"chunked")],
    [(b"content-length", b"9" * 30)],
    [(b"origin", b"http://[")],
    [(b"authorization", b"Bearer \xff")],
    [(b"cookie", b"a" * 70_000)],
)
_FRAME_TYPES = 11  # HTTP/2 defines ten.
_MOST_SECONDS_READING = 0.05


def odd_conversation(rng: random.Random) -> bytes:
    """All that one client sends."""
    data = _http2(rng) if rng.random() < 0.5 else b"".join(_http1(rng) for _ in range(rng.randint(1, 3)))
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randrange(min(len(data), 400))
        data = data[:at] + rng.randbytes(rng.randint(1, 3)) + data[at + rng.randint(0, 3) :]
    return data[: rng.randrange(len(data))] if rng.random() < 0.15 else data


async def misbehave(client: Client, rng: random.Random) -> None:
    """Send an odd conversation in two pieces, read a little or nothing, and close or reset the connection."""
    data = odd_conversation(rng)
    split = rng.randint(0, len(data))
    seconds = rng.uniform(0, _MOST_SECONDS_READING)
    reads = rng.random() < 0.7
    resets = rng.random() < 0.5
    async with await client.connect() as stream:
        if resets:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(trio.BrokenResourceError), trio.move_on_after(1) as waiting:
            await stream.send_all(data[:split])
            await stream.send_all(data[split:])
            waiting.relative_deadline = seconds
            while reads and await stream.receive_some():
                pass
            await trio.sleep_forever()


def _extra_headers(rng: random.Random) -> list[tuple[bytes, bytes]]:
    return [header for headers in rng.sample(_EXTRA_HEADERS, rng.choice([0, 0, 1, 2])) for header in headers]


def _http1(rng: random.Random) -> bytes:
    method = rng.choice(_METHODS)
    body = rng.choice(_BODIES) if method == b"POST" else b""
    headers = [(b"host", rng.choice(_HOSTS)), *_extra_headers(rng)]
    if body:
        headers.append((b"content-length", b"%d" % len(body)))
    version = rng.choice([b"1.1", b"1.1", b"1.1", b"1.0", b"2.0"])
    lines = [b"%b %b HTTP/%b" % (method, rng.choice(_PATHS), version), *map(b": ".join, headers)]
    return b"\r\n".join(lines) + b"\r\n\r\n" + body


def _http2(rng: random.Random) -> bytes:
    config = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
    connection = h2.connection.H2Connection(config)
    connection.initiate_connection()
    if rng.random() < 0.2:
        connection.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: rng.choice([0, 1])})
    data = b""
    for stream in range(1, 2 * rng.choice([1, 1, 3, 12]), 2):
        headers = [
            (b":method", rng.choice(_METHODS)),
            (b":path", rng.choice(_PATHS)),
            (b":scheme", b"http"),
            (b":authority", rng.choice(_HOSTS)),
        ]
        if rng.random() < 0.2:
            # Compressing a longer header would take this process a second.
            headers += [(name, value[:2000]) for name, value in _extra_headers(rng)]
        connection.send_headers(stream, headers)
        connection.send_data(stream, rng.choice(_BODIES)[:4000], end_stream=rng.random() < 0.8)
        if rng.random() < 0.3:
            connection.reset_stream(stream)
        data += connection.data_to_send()
        if rng.random() < 0.2:
            data += _random_frame(rng, stream=rng.choice([0, stream, stream + 2]))
    return data


def _random_frame(rng: random.Random, stream: int) -> bytes:
    payload = rng.randbytes(
        rng.choice([0, 4, 5, 6, 8])
    )  # These are the sizes that frames of most types have.
    kind_and_flags = bytes([rng.randrange(_FRAME_TYPES), rng.choice([0, 1, 4, 0xFF])])
    return len(payload).to_bytes(3) + kind_and_flags + stream.to_bytes(4) + payload
