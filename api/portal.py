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
from ringmill.front.actor import CLOSED_MESSAGE
from ringmill.front.forks import Owner
from ringmill.startup import open_engine

Value = TypeVar("Value")


class Call(Future[Value]):
    """The outcome of a task in the engine's loop."""

    def __init__(self, portal: "Portal") -> None:
        super().__init__()
        self._portal = portal
        self.scope = trio.CancelScope()

    def interrupt(self) -> None:
        """Cancel the task. The future is done only when the task has ended, and so has aborted its work."""
        if self._portal.owner.is_this_process and not self.done():
            self._portal.call_soon(self.scope.cancel)

    def cancel(self) -> bool:
        """Cancel the task, for a caller that will not wait for it to end."""
        self.interrupt()
        return super().cancel()


class Portal:
    """The thread that runs an engine, and the way into it from any other thread."""

    def __init__(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        """Start the engine. `opened` says when it is ready, and `closed` when its processes are gone."""
        self.owner = Owner()  # A forked child has no copy of the thread.
        self.opened: Future[Engine] = Future()
        self.closed: Future[None] = Future()
        for future in (self.opened, self.closed):
            future.set_running_or_notify_cancel()  # No caller can cancel them after this.
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._scope = trio.CancelScope()
        threading.Thread(target=self._run, args=(model, options), name="ringmill", daemon=True).start()

    def call(self, function: Callable[[], Awaitable[Value]]) -> Call[Value]:
        """Run `function` as a task in the engine's loop."""
        self.owner.check()
        call: Call[Value] = Call(self)

        async def run() -> None:
            try:
                with call.scope:
                    _resolve(call, await function())
            except Exception as error:
                _resolve(call, error=error)
            finally:
                if not call.done():  # It was cancelled, by its caller or by the engine's closing.
                    why = "The call was interrupted." if call.scope.cancel_called else CLOSED_MESSAGE
                    _resolve(call, error=EngineError(why))

        def start() -> None:
            if self._scope.cancel_called:
                _resolve(call, error=EngineError(CLOSED_MESSAGE))
            else:
                self._calls.start_soon(run)

        if not self.call_soon(start):
            raise EngineError(CLOSED_MESSAGE)
        return call

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Have the engine's loop call a plain function. Tells whether the loop is still there to do it."""
        if not self.owner.is_this_process:
            return False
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


def _resolve(future: Future[Any], value: Any = None, error: BaseException | None = None) -> None:
    with suppress(InvalidStateError):  # Its caller has cancelled it.
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)
