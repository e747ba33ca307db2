"""Runs an engine's trio loop in a background thread, for callers that are not trio programs."""

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

import trio

from ringmill.actors.errors import EngineError
from ringmill.engine import Engine
from ringmill.startup import open_engine

Value = TypeVar("Value")


class Portal:
    def __init__(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        """Start the engine. `opened` says when it is ready, and `closed` when its processes are gone."""
        self.opened: Future[Engine] = Future()
        self.closed: Future[None] = Future()
        for future in (self.opened, self.closed):
            future.set_running_or_notify_cancel()
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._scope = trio.CancelScope()
        threading.Thread(target=self._run, args=(model, options), name="ringmill", daemon=True).start()

    def call(self, function: Callable[[], Awaitable[Value]]) -> Future[Value]:
        """Run `function` in the engine's loop. Cancelling the future cancels it."""
        future: Future[Value] = Future()
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    _settle(future, await function())
            except Exception as error:
                _settle(future, error=error)
            finally:
                _settle(future, error=None if future.done() else _closed())

        def start() -> None:
            if self._scope.cancel_called:
                _settle(future, error=_closed())
            else:
                self._calls.start_soon(run)

        future.add_done_callback(lambda done: done.cancelled() and self.call_soon(scope.cancel))
        if not self.call_soon(start):
            raise _closed()
        return future

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Tells whether the loop is still there to call it."""
        with suppress(trio.RunFinishedError):
            self._token.result().run_sync_soon(function)
            return True
        return False

    def close(self) -> None:
        self.call_soon(self._scope.cancel)

    def _run(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        async def serve() -> None:
            self._token.set_result(trio.lowlevel.current_trio_token())
            with self._scope:
                async with open_engine(model, **options) as engine, trio.open_nursery() as self._calls:
                    self.opened.set_result(engine)
                    await trio.sleep_forever()

        try:
            trio.run(serve)
        except BaseException as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.closed.set_result(None)


def _closed() -> EngineError:
    return EngineError("The engine has been closed.")


def _settle(future: Future[Any], value: Any = None, error: BaseException | None = None) -> None:
    with suppress(InvalidStateError):  # it is settled already, or its caller has cancelled it
        future.set_exception(error) if error else future.set_result(value)
