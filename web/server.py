"""Runs the server: binds the port, serves, and lets open requests finish at shutdown."""

import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress

import trio

from ringmill.actors.errors import StartupError
from ringmill.engine import Engine
from ringmill.web.app import create_app
from ringmill.web.openai.service import Service
from ringmill.web.settings import STALLED_READER_SECONDS, ServerSettings
from ringmill.web.transport.listener import Listener

logger = logging.getLogger("ringmill")

_BACKLOG = 16384  # The system may allow fewer.
_THROUGHPUT_SECONDS = 10.0


def claim_port(settings: ServerSettings) -> socket.socket:
    """Bind before the model loads, so that a busy port or a bad certificate is found at once."""
    if settings.ssl_certfile or settings.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                settings.ssl_certfile or "", settings.ssl_keyfile
            )
        except OSError as error:
            raise StartupError(f"--ssl-certfile and --ssl-keyfile cannot be used: {error}") from None
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Each connection inherits it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise _cannot_listen(settings, error) from None
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)
    return listener


def raise_open_file_limit() -> None:
    """Each connection takes a descriptor, and the usual soft limit is only 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = hard_limit if hard_limit > 0 else 10240  # "Unlimited" is negative.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


async def serve(engine: Engine, listener: socket.socket, settings: ServerSettings) -> None:
    """Serve until a signal comes or the engine fails for good.

    It takes over the process's signals and garbage collector, so the process should do nothing else.
    """
    service = await trio.to_thread.run_sync(
        Service, engine, settings.served_model_names, settings.tool_call_parser
    )
    app = create_app(service, settings)
    raise_open_file_limit()
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None
    url = _url(listener, settings)
    connections = Listener(app, listener, settings, engine.take_over_gc())

    async def serve_connections() -> None:
        await connections.run()
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve_connections)
            logger.info("Serving %s at %s/v1", service.names[0], url)
            nursery.start_soon(_log_throughput, engine)

            serving = trio.CancelScope()
            nursery.start_soon(_cancel_on_signal, signals, serving)
            with serving:
                await engine.wait_until_stopped()

            failure = engine.failure
            if not failure:
                await _drain(engine, settings.shutdown_timeout)
            connections.stop()
    if failure:
        raise failure


def _url(listener: socket.socket, settings: ServerSettings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


async def _cancel_on_signal(signals: AsyncIterator[int], serving: trio.CancelScope) -> None:
    """The first signal starts the shutdown, and a Ctrl-C after it exits at once."""
    async for number in signals:
        if serving.cancel_called and number == signal.SIGINT:
            os._exit(128 + number)  # The actors exit by themselves when this process is gone.
        serving.cancel()


async def _drain(engine: Engine, seconds: float) -> None:
    if count := engine.open_request_count:
        logger.info("Waiting up to %g s for %d requests. Ctrl-C exits at once.", seconds, count)
    await engine.drain(seconds, "The server is shutting down.")


async def _log_throughput(engine: Engine) -> None:
    before = engine.statistics().counters
    while True:
        await trio.sleep(_THROUGHPUT_SECONDS)
        statistics = engine.statistics()
        now = statistics.counters
        if now["steps"] != before["steps"]:
            logger.info(
                "%.0f tokens/s generated, %.0f computed; %d running, %d waiting; KV %.0f%% used",
                (now["tokens_generated"] - before["tokens_generated"]) / _THROUGHPUT_SECONDS,
                (now["tokens_computed"] - before["tokens_computed"]) / _THROUGHPUT_SECONDS,
                statistics.requests_running,
                statistics.requests_waiting,
                100 * statistics.kv_usage,
            )
        before = now


def _cannot_listen(settings: ServerSettings, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", None) or error
    return StartupError(
        f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --port or --host."
    )
