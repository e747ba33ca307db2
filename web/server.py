"""Runs the server: binds the port, serves, and lets open requests finish at shutdown."""

import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NamedTuple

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


class OtherModel(NamedTuple):
    """A model beside the default one, whose own names and parser are in the server's settings."""

    engine: Engine
    names: Sequence[str]
    tool_call_parser: str | None


async def serve(
    engine: Engine, listener: socket.socket, settings: ServerSettings, others: Sequence[OtherModel] = ()
) -> None:
    """Serve until a signal comes or every engine has failed for good.

    It takes over the process's signals and garbage collector, so the process should do nothing else.
    """
    models = [(engine, settings.served_model_names, settings.tool_call_parser), *others]
    services = [await trio.to_thread.run_sync(Service, *model) for model in models]
    engines = [service.engine for service in services]
    app = create_app(services[0], settings, services[1:])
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
            logger.info("Serving %s at %s/v1", ", ".join(service.names[0] for service in services), url)
            for service in services:
                label = f"{service.names[0]}: " if others else ""
                nursery.start_soon(_log_throughput, service.engine, label)

            serving = trio.CancelScope()
            nursery.start_soon(_cancel_on_signal, signals, serving)
            with serving:
                await _wait_until_all_have_failed(services)

            failure = engine.failure if all(each.failure for each in engines) else None
            if not failure:
                await _drain(engines, settings.shutdown_timeout)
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


async def _wait_until_all_have_failed(services: Sequence[Service]) -> None:
    async def watch(service: Service) -> None:
        await service.engine.wait_until_stopped()
        if len(services) > 1:
            logger.error("%s is served no more. %s", service.names[0], service.engine.failure)

    async with trio.open_nursery() as nursery:
        for service in services:
            nursery.start_soon(watch, service)


async def _drain(engines: Sequence[Engine], seconds: float) -> None:
    if count := sum(engine.open_request_count for engine in engines):
        logger.info("Waiting up to %g s for %d requests. Ctrl-C exits at once.", seconds, count)
    async with trio.open_nursery() as nursery:
        for engine in engines:
            nursery.start_soon(engine.drain, seconds, "The server is shutting down.")


async def _log_throughput(engine: Engine, label: str) -> None:
    before = engine.statistics().counters
    while True:
        await trio.sleep(_THROUGHPUT_SECONDS)
        statistics = engine.statistics()
        now = statistics.counters
        if now["steps"] != before["steps"]:
            logger.info(
                "%s%.0f tokens/s generated, %.0f computed; %d running, %d waiting; KV %.0f%% used",
                label,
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
