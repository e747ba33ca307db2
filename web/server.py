"""Runs the app on Hypercorn: binds the port, serves, and lets open requests finish at shutdown."""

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

from ringmill.actors.errors import StartupError
from ringmill.engine import Engine
from ringmill.web.app import create_app
from ringmill.web.openai.service import Service
from ringmill.web.settings import ServerSettings

logger = logging.getLogger("ringmill")

_BACKLOG = 16384  # The system may allow fewer.
_STALLED_READER_SECONDS = 300
_GRACEFUL_TIMEOUT_SECONDS = 2.0  # This is for sending the last events, once every request has ended.
_THROUGHPUT_SECONDS = 10.0
# This is longer than the openai client keeps a connection. It is still short, because Hypercorn holds the
# socket of a closed connection for as long.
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
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Hypercorn never gives up on a write by itself.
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
    config = _hypercorn_config(listener, settings)
    stop_hypercorn = trio.Event()

    async def run_hypercorn(task_status: trio.TaskStatus[list[str]]) -> None:
        await hypercorn_serve(app, config, shutdown_trigger=stop_hypercorn.wait, task_status=task_status)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(run_hypercorn)
            engine.take_over_gc()
            logger.info("Serving %s at %s/v1", service.names[0], url)
            nursery.start_soon(_log_throughput, engine)

            serving = trio.CancelScope()
            nursery.start_soon(_cancel_on_signal, signals, serving)
            with serving:
                await engine.wait_until_stopped()

            failure = engine.failure
            if not failure:
                await _drain(engine, settings.shutdown_timeout)
            stop_hypercorn.set()
            # Hypercorn waits without end for a client that has stopped reading.
            forced_exit = _exit_later(_GRACEFUL_TIMEOUT_SECONDS + 1, status=1 if failure else 0)
    forced_exit.cancel()
    if failure:
        raise failure


def _url(listener: socket.socket, settings: ServerSettings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


def _hypercorn_config(listener: socket.socket, settings: ServerSettings) -> Config:
    """Hypercorn owns the listening socket from here on."""
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = _BACKLOG
    config.certfile = settings.ssl_certfile
    config.keyfile = settings.ssl_keyfile or settings.ssl_certfile
    config.graceful_timeout = _GRACEFUL_TIMEOUT_SECONDS
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.errorlog = logging.getLogger("hypercorn")
    return config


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


def _exit_later(seconds: float, status: int) -> threading.Timer:
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
    return timer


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
                100 * now["blocks_used"] / engine.model.config.blocks,
            )
        before = now


def _cannot_listen(settings: ServerSettings, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", None) or error
    return StartupError(
        f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --port or --host."
    )
