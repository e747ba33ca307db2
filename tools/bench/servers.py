"""Starts `ringmill serve` on a free loopback port, for as long as a benchmark needs it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.flags import flag


def as_flags(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    return words


@asynccontextmanager
async def open_server(model: str, options: dict[str, Any]) -> AsyncIterator[tuple[str, int]]:
    """Gives its address and its process id."""
    command = [sys.executable, "-m", "ringmill.tools", "serve", model, "--port", "0", *as_flags(options)]
    with tempfile.NamedTemporaryFile() as log:
        process = await trio.lowlevel.open_process(command, stdin=subprocess.DEVNULL, stderr=log.fileno())
        try:
            while not (found := re.search(r"Serving .* at (\S+)", said := Path(log.name).read_text())):
                if process.returncode is not None:
                    raise RingmillError(f"The server did not start:\n{said}")
                await trio.sleep(0.05)
            yield found[1], process.pid
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
