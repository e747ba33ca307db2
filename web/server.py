"""Listens, serves, and stops in good order."""

import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import threading
from collections.abc import AsyncIterator
from contextlib import suppress

import trio
from hypercorn.config import Config
from hypercorn.trio import serve as hypercorn_serve

from ringmill.actors.errors import EngineError, StartupError
from ringmill.actors.ports import Ports
from ringmill.engine import Engine
from ringmill.web.app import create_app
from ringmill.web.metrics import count_requests
from ringmill.web.openai.service import Service
from ringmill.web.settings import ServerSettings

logger = logging.getLogger("ringmill")

_BACKLOG = 16384  # the system may allow fewer
_STALLED_READER_SECONDS = 300
_LAST_WORDS_SECONDS = 2.0
_THROUGHPUT_SECONDS = 10.0
# Longer than the openai client keeps a connection, but short: Hypercorn holds a closed one's socket as long.
_KEEP_ALIVE_SECONDS = 8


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
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Hypercorn never gives up on a write by itself
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_READER_SECONDS * 1000)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise _cannot_listen(settings, error) from None
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)
    return listener


def raise_open_file_limit() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10240, most))


async def serve(engine: Engine, listener: socket.socket, settings: ServerSettings) -> None:
    """Serve until a signal comes or the engine fails for good. The process must be the engine's own."""
    service = await trio.to_thread.run_sync(
        Service, engine, settings.served_model_names, settings.tool_call_parser
    )
    app = create_app(service, settings)
    raise_open_file_limit()
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None
    host, port = listener.getsockname()[:2]
    address = f"http{'s' * bool(settings.ssl_certfile)}://{f'[{host}]' if ':' in host else host}:{port}"

    config = Config()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], _BACKLOG
    config.certfile = settings.ssl_certfile
    config.keyfile = settings.ssl_keyfile or settings.ssl_certfile
    config.graceful_timeout = _LAST_WORDS_SECONDS
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.errorlog = logging.getLogger("hypercorn")
    stopped = trio.Event()

    async def run_hypercorn(task_status: trio.TaskStatus[list[str]]) -> None:
        await hypercorn_serve(app, config, shutdown_trigger=stopped.wait, task_status=task_status)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(run_hypercorn)
            engine.front.ports.take_over_gc()
            logger.info("Serving %s at %s/v1", service.names[0], address)
            nursery.start_soon(_log_throughput, engine.front.ports)
            asked = trio.CancelScope()
            nursery.start_soon(_heed_signals, signals, asked)
            with asked:
                await engine.front.stopped.wait()
            failure = engine.front.failure
            if not failure:
                await _drain(engine, settings.shutdown_timeout)
            stopped.set()
            # Hypercorn waits without end for a client that has stopped reading.
            last_resort = threading.Timer(_LAST_WORDS_SECONDS + 1, os._exit, [int(failure is not None)])
            last_resort.daemon = True
            last_resort.start()
    last_resort.cancel()
    if failure:
        raise failure


async def _heed_signals(signals: AsyncIterator[int], asked: trio.CancelScope) -> None:
    async for number in signals:
        if asked.cancel_called and number == signal.SIGINT:
            os._exit(128 + number)  # the actors follow, as their lifelines close
        asked.cancel()


async def _drain(engine: Engine, seconds: float) -> None:
    front, error = engine.front, EngineError("The server is shutting down.")
    front.stop_admitting(error)
    if front.open_requests:
        logger.info(
            "Waiting up to %g s for %d requests. Ctrl-C exits at once.", seconds, len(front.open_requests)
        )
    with trio.move_on_after(seconds):
        for request in list(front.open_requests):
            with suppress(Exception):  # its own caller hears of that
                await request.wait_until_done()
    front.fail(error)


async def _log_throughput(ports: Ports) -> None:
    before = ports.counters.totals.copy()[0]
    while True:
        await trio.sleep(_THROUGHPUT_SECONDS)
        now = ports.counters.totals.copy()[0]
        if now["steps"] != before["steps"]:
            logger.info(
                "%.0f tokens/s generated, %.0f computed; %d running, %d waiting; KV %.0f%% used",
                (now["tokens_generated"] - before["tokens_generated"]) / _THROUGHPUT_SECONDS,
                (now["tokens_computed"] - before["tokens_computed"]) / _THROUGHPUT_SECONDS,
                *count_requests(ports),
                100 * now["blocks_used"] / now["blocks_total"],
            )
        before = now


def _cannot_listen(settings: ServerSettings, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", None) or error
    return StartupError(
        f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --port or --host."
    )
