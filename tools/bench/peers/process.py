"""A peer's worker process, which answers a JSON line with a JSON line."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ringmill.actors.errors import RingmillError
from ringmill.shm.cache import key_of
from ringmill.tools.bench.peers import environment


class Worker:
    """Our end of it."""

    def __init__(self, name: str, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
        self._name = name
        self._process = process
        self._log = log

    def ask(self, **command: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise RingmillError(f"{self._name} failed:\n{self.printed()}") from None

    def printed(self) -> str:
        """The end of its warnings and errors."""
        self._log.seek(0)
        return self._log.read()[-2000:].decode(errors="replace")


@contextmanager
def open_worker(module: str, name: str, model: Path, precision: str) -> Iterator[Worker]:
    """Run a module of this package for the peer with this name."""
    if not (python := environment.python_with(name)):
        raise RingmillError(f"{name} is not installed. Run `ringmill bench setup`.")
    files = sorted(model.iterdir()) if model.is_dir() else [model]
    modified = [(path.name, path.stat().st_mtime_ns) for path in files]
    converted = environment.home() / "models" / key_of(model.resolve(), modified)
    arguments = [name.replace(".", "_"), str(model), str(converted), precision]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [python, "-P", "-m", f"peers.{module}", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment.variables(),
        ) as process,
    ):
        try:
            yield Worker(name, process, log)
        finally:
            process.kill()
