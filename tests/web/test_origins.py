"""A server with no key takes orders from no other web site."""

import pytest
from quart_trio import QuartTrio

from ringmill.web.errors import HttpError
from ringmill.web.origins import refuse_other_sites
from ringmill.web.settings import ServerSettings


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://evil.example", "127.0.0.1", 403),
        ("null", "127.0.0.1", 403),
        ("http://evil.example:8000", "evil.example:8000", 403),  # Its name was pointed at 127.0.0.1.
        ("http://localhost.evil.example", "localhost", 403),
        ("http://127.0.0.1.evil.example", "localhost", 403),
        ("http://[", "localhost", 403),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:3000", "127.0.0.1", 200),
        ("http://[::1]:8000", "localhost", 200),
        ("http://tauri.localhost", "localhost", 200),
        ("vscode-webview://1a2b", "localhost", 200),
        ("app://obsidian.md", "localhost", 200),
        ("file://", "localhost", 200),
    ],
)
def test_a_server_on_loopback(server, origin, host, status):
    headers = {"Origin": origin, "Host": host, "Content-Type": "text/plain"}
    reply = server.http.post("/v1/completions", content=b'{"prompt": "the"}', headers=headers)
    assert reply.status_code == status
    assert status == 200 or "--allowed-origins" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("allowed", "origin", "host", "status"),
    [
        ((), "https://llm.example", "llm.example:8000", 200),
        ((), "http://localhost:8000", "127.0.0.1:8000", 200),
        ((), "https://evil.example", "llm.example", 403),
        ((), "http://localhost:3000", "llm.example", 403),
        (["https://app.example"], "https://app.example", "llm.example", 200),
        (["https://app.example"], "http://app.example", "llm.example", 403),
        (["null"], "null", "llm.example", 200),
        (["*"], "https://evil.example", "llm.example", 200),
    ],
)
async def test_a_server_on_every_interface(allowed, origin, host, status):
    """No socket is opened, since tests stay on loopback."""
    app = QuartTrio("test")
    refuse_other_sites(app, ServerSettings(host="0.0.0.0", allowed_origins=allowed))

    @app.post("/pause")
    async def pause():
        return ""

    @app.errorhandler(HttpError)
    async def refusal(error):
        return "", error.status

    async with app.test_app() as running:
        reply = await running.test_client().post("/pause", headers={"Origin": origin, "Host": host})
    assert reply.status_code == status
