"""Reads the user's messages at a terminal, with line editing and history."""

from contextlib import suppress

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from ringmill.shm.cache import cache_root


class LineEditor:
    """A pasted block is one message, however many lines it has. Alt-Enter starts a new line."""

    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession("> ", history=_history(), key_bindings=keys)

    async def read(self) -> str | None:
        """The next message, or None after Ctrl-D. Ctrl-C gives an empty one."""
        try:
            return await trio.to_thread.run_sync(self._prompt, abandon_on_cancel=True)
        except BaseException:
            await self._restore_the_terminal()
            raise

    def _prompt(self) -> str | None:
        try:
            return self._session.prompt(handle_sigint=False)  # Only the main thread could.
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    async def _restore_the_terminal(self) -> None:
        """The engine has failed while the user was typing, and the terminal is still raw."""
        app = self._session.app
        if app.is_running and app.loop:
            app.loop.call_soon_threadsafe(app.exit)
            with trio.move_on_after(1) as waiting:
                waiting.shield = True
                while app.loop:
                    await trio.sleep(0.01)


def _history() -> History:
    """What people ask a model is private, so only they can read the file."""
    path = cache_root() / "chat-history"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        return FileHistory(path)
    return InMemoryHistory()
