"""`ringmill generate` and `ringmill chat`."""

import signal
import sys
from dataclasses import dataclass
from typing import Any, TextIO

import trio

from ringmill.actors.errors import RequestError
from ringmill.chat.parts import whole_message
from ringmill.chat.pipeline import ChatOptions
from ringmill.engine import Engine
from ringmill.params import SamplingParams
from ringmill.tools.printable import printable

_HELP = "Alt-Enter starts a new line, Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D leaves."
_DIM = "\x1b[2m"
_PLAIN = "\x1b[0m"


@dataclass(frozen=True)
class ChatSettings:
    """What holds for every turn of a chat."""

    system: str | None
    params: SamplingParams
    options: dict[str, Any]  # fields of ChatOptions

    def opening(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}] if self.system else []


async def generate(engine: Engine, prompt: str, params: SamplingParams) -> None:
    async with engine.stream(prompt, params) as chunks:
        async for chunk in chunks:
            _write(chunk.text, sys.stdout)
    print()


def one_question(prompt: str) -> str:
    """The message of a chat that has only one: whatever is piped in, and then the prompt."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    piped = _decoded(sys.stdin.buffer.read()) if is_piped or prompt == "-" else ""
    question = "\n\n".join(filter(None, [piped.rstrip(), "" if prompt == "-" else prompt]))
    if not question:
        raise RequestError("There is nothing to ask: the prompt and standard input are both empty.")
    return question


async def answer_once(engine: Engine, settings: ChatSettings, question: str) -> None:
    await _show_reply(engine, [*settings.opening(), {"role": "user", "content": question}], settings, [])


async def chat(engine: Engine, settings: ChatSettings) -> None:
    """At a terminal it has a line editor. From a pipe, each line is a message."""
    # This fails if the model has no template or an option is wrong, before the user has typed anything.
    trial = [{"role": "user", "content": "Is there a template?"}]
    engine.chat_pipeline.plan(trial, settings.params, ChatOptions(**settings.options))
    read = _read_piped_line
    if sys.stdin.isatty():
        from ringmill.tools.line_editor import LineEditor

        print(_HELP, file=sys.stderr)
        read = LineEditor().read

    messages = settings.opening()
    while (line := await read()) is not None and line.strip() not in ("/exit", "/quit"):
        if line.strip() == "/new":
            messages = settings.opening()
        elif line.strip():
            # A pasted block keeps its first line's indentation.
            asked = [*messages, {"role": "user", "content": line.rstrip() if "\n" in line else line.strip()}]
            try:
                messages = [*asked, await _reply(engine, asked, settings)]
            except RequestError as error:
                print(printable(f"{error} /new starts afresh."), file=sys.stderr)


async def _read_piped_line() -> str | None:
    def read() -> bytes:
        # It is unbuffered, so a thread left waiting here holds no lock that the interpreter needs to exit.
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            return pipe.readline()

    line = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
    return _decoded(line).rstrip() if line else None


def _decoded(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


async def _reply(engine: Engine, messages: list[dict[str, Any]], settings: ChatSettings) -> dict[str, Any]:
    """Print the reply as it comes, until it ends or Ctrl-C stops it. Returns what was printed."""
    shown: list[dict[str, Any]] = []
    refusal = None

    async def stop_on_interrupt() -> None:
        await anext(interrupts)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT) as interrupts:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_interrupt)
            try:
                await _show_reply(engine, messages, settings, shown)
            except RequestError as error:
                refusal = error  # Raised here, it would leave the nursery inside a group.
            nursery.cancel_scope.cancel()
    if refusal:
        raise refusal
    return whole_message(shown)


async def _show_reply(
    engine: Engine, messages: list[dict[str, Any]], settings: ChatSettings, shown: list[dict[str, Any]]
) -> None:
    """Each delta is appended to `shown`, where the caller has it even if this is cancelled.

    The thought goes to standard error, so that a pipe gets only the answer.
    """
    is_thinking = False
    async with engine.stream_chat(messages, settings.params, **settings.options) as chunks:
        try:
            async for chunk in chunks:
                delta = chunk.message or {}
                shown.append(delta)
                if thought := delta.get("reasoning"):
                    is_thinking = True
                    _write(thought, sys.stderr, is_dim=True)
                if content := delta.get("content"):
                    _write("\n\n" if is_thinking else "", sys.stderr)
                    is_thinking = False
                    _write(content, sys.stdout)
        finally:
            _write("\n", sys.stderr if is_thinking else sys.stdout)


def _write(text: str, file: TextIO, *, is_dim: bool = False) -> None:
    if file.isatty():
        text = _DIM + printable(text) + _PLAIN if is_dim else printable(text)
    print(text, end="", file=file, flush=True)
