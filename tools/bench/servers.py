"""Starts `ringmill serve` on a free loopback port, for as long as a benchmark needs it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.flags import as_flags


@asynccontextmanager
async def open_server(
    model: str, options: dict[str, Any], others: Sequence[str] = (), log: Path | None = None
) -> AsyncIterator[tuple[str, int]]:
    """Gives its address and its process id. Its log is kept only if it has a path."""
    command = [
        sys.executable,
        "-m",
        "ringmill.tools",
        "serve",
        model,
        *others,
        "--port",
        "0",
        *as_flags(options),
    ]
    with log.open("wb") if log else tempfile.NamedTemporaryFile() as file:
        process = await trio.lowlevel.open_process(command, stdin=subprocess.DEVNULL, stderr=file.fileno())
        try:
            yield await _wait_for_url(process, Path(file.name)), process.pid
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


async def _wait_for_url(process: trio.Process, log: Path) -> str:
    while True:
        logged = log.read_text(errors="replace")
        if found := re.search(r"Serving .* at (\S+)", logged):
            return found[1]
        if process.returncode is not None:
            raise RingmillError(f"The server did not start:\n{logged}")
        await trio.sleep(0.05)
