"""TLS, CORS, API keys and the server's timeouts."""

import socket
import ssl

import httpx
import pytest
import trio
import trustme
from quart_trio import QuartTrio

import ringmill
from ringmill.web.app import create_app
from ringmill.web.openai.service import Service
from ringmill.web.server import claim_port
from ringmill.web.settings import ServerSettings
from ringmill.web.transport.listener import Listener
from support import plugins
from support.http2 import Http2Client
from support.live import open_server, wait_for

pytestmark = pytest.mark.slow

ORIGIN = {"Origin": "https://app.example"}


def test_tls_cors_and_a_key_from_the_environment(tiny, tmp_path, server):
    authority = trustme.CA()
    context = ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    authority.configure_trust(context)
    flags = "--ssl-certfile", tmp_path / "tls.pem", "--allowed-origins", '["https://app.example"]'
    with (
        open_server(tiny, *flags, environment={"RINGMILL_API_KEY": "secret"}) as secure,
        httpx.Client(base_url=secure.url, verify=context, trust_env=False) as http,
    ):
        assert secure.url.startswith("https://")
        preflight = http.options(
            "/v1/completions", headers=ORIGIN | {"Access-Control-Request-Method": "POST"}
        )
        assert preflight.headers["Access-Control-Allow-Origin"] == ORIGIN["Origin"]
        for key, status in (("wrong", 401), ("secret", 200)):
            reply = http.post(
                "/v1/completions", json={"prompt": "the"}, headers=ORIGIN | {"Authorization": f"Bearer {key}"}
            )
            assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (
                status,
                ORIGIN["Origin"],
            )
        keyed = {"Origin": "https://other.example", "Authorization": "Bearer secret"}
        assert http.get("/version", headers=keyed).status_code == 200, "a key is proof enough"

        # This is what curl does with a big body over TLS.
        with Http2Client(secure.port, context) as client:
            refused = client.start("/v1/completions")
            assert client.reply(refused)[0] == 401
            client.send_body(refused, b"x" * 70_000)
            assert client.reply(client.start("/health", "GET"))[0] == 200
        with socket.create_connection(("127.0.0.1", secure.port)) as plain:
            plain.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert http.get("/health").status_code == 200
        wait_for(lambda: "OPTIONS /v1/completions" in secure.log())
        assert "OPTIONS /v1/completions 200" in secure.log()
        assert "POST /v1/completions 401" in secure.log()
    assert "Access-Control-Allow-Origin" not in server.http.get("/version", headers=ORIGIN).headers


def test_binding_beyond_loopback_without_a_key_is_warned_of(caplog):
    # These sockets never listen.
    for host, keys, warned in (("127.0.0.1", (), False), ("0.0.0.0", ("key",), False), ("0.0.0.0", (), True)):
        claim_port(ServerSettings(host=host, port=0, api_keys=keys)).close()
        assert ("--api-key" in caplog.text) == warned


async def test_a_stream_outlives_the_response_timeout_of_quart(tiny, monkeypatch):
    monkeypatch.setattr(QuartTrio, "default_config", {**QuartTrio.default_config, "RESPONSE_TIMEOUT": 0.05})
    body = {"prompt": "the", "stream": True, "ignore_eos": True, "vllm_xargs": {"dawdle": 0.05}}
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with (
        ringmill.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine,
        trio.open_nursery() as nursery,
    ):
        settings = ServerSettings()
        app = create_app(Service(engine), settings)
        nursery.start_soon(Listener(app, listener, settings).run)
        reply = await trio.to_thread.run_sync(
            lambda: httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
        )
        nursery.cancel_scope.cancel()
    assert '"finish_reason":"length"' in reply.text
    assert reply.text.endswith("data: [DONE]\n\n")
