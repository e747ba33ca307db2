"""`ringmill generate` and `ringmill chat`."""

import signal
import sys
from contextlib import AbstractAsyncContextManager

import trio

from ringmill.actors.errors import RequestError
from ringmill.engine import Engine, Stream
from ringmill.params import SamplingParams
from ringmill.tools.printable import printable


async def generate(engine: Engine, prompt: str, params: SamplingParams) -> None:
    await _show(engine.stream(prompt, params), [])
    print()


async def chat(engine: Engine, system: str | None, params: SamplingParams) -> None:
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    interactive = sys.stdin.isatty()
    # This fails if the model has no template, before the user has typed anything.
    engine.chat_template.render([{"role": "user", "content": "Is there a template?"}])
    if interactive:
        print("Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        if interactive:
            print("> ", end="", flush=True)
        line = await trio.to_thread.run_sync(_read_line, abandon_on_cancel=True)
        if not line or line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/new":
            messages = list(opening)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                reply = await _reply(engine, asked, params)
            except RequestError as error:
                print(printable(f"{error} /new starts afresh."), file=sys.stderr)
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]


def _read_line() -> str:
    # It is unbuffered, so that a thread left waiting here holds no lock that the interpreter needs to exit.
    with open(0, "rb", buffering=0, closefd=False) as keyboard:
        return keyboard.readline().decode("utf-8-sig", errors="replace")


async def _reply(engine: Engine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Print the reply as it comes, until it ends or Ctrl-C stops it. Returns what was printed."""
    shown: list[str] = []
    refusal = None

    async def stop_on_interrupt() -> None:
        await anext(interrupts)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT) as interrupts:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_interrupt)
            try:
                await _show(engine.stream_chat(messages, params), shown)
            except RequestError as error:
                refusal = error  # Raised here, it would leave the nursery inside a group.
            nursery.cancel_scope.cancel()
    if refusal:
        raise refusal
    print()
    return "".join(shown)


async def _show(stream: AbstractAsyncContextManager[Stream], shown: list[str]) -> None:
    """Print each chunk and append it to `shown`, where the caller has it even if this is cancelled."""
    async with stream as chunks:
        async for chunk in chunks:
            shown.append(chunk.text)
            print(printable(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
