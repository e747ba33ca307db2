"""The executor's hold on the launcher, and on each grammar's processes."""

import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle

from ringmill.actors.executor.grammars.messages import (
    Cause,
    Compiled,
    CompileOrder,
    Failure,
    MaskOrder,
    Masks,
)
from ringmill.shm.arrays import Bytes
from ringmill.shm.table import Vocabulary

_CANCEL_CHECK_SECONDS = 0.02


class Launcher:
    """The process that forks the keepers. Any thread may use it."""

    def __init__(self, tokenizer_json: Bytes, vocabulary: Vocabulary, eos_ids: list[int]) -> None:
        """It returns when the tokenizer is loaded. Raises OSError or EOFError if it cannot be."""
        self._lock = threading.Lock()
        self._socket, its_end = Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=its_end.fileno(),
                stderr=subprocess.DEVNULL,  # Rust's last words may quote a caller's grammar.
                start_new_session=True,
            )
        self._socket.send((tokenizer_json.tobytes(), vocabulary, eos_ids))
        if error := self._socket.recv():
            self.close()
            raise OSError(error)

    @property
    def process_group(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        with self._lock:
            # It speaks only when asked, so anything to read is the socket's end.
            return not self._socket.closed and not self._socket.poll()

    def start_keeper(self, is_reply: bool) -> tuple[int, Connection]:
        with self._lock:
            self._socket.send(["start", is_reply])
            answer = self._socket.recv()
            if isinstance(answer, str):
                raise OSError(answer)
            return answer, Connection(recv_handle(self._socket))

    def end_keeper(self, pid: int, *, kill: bool) -> Cause:
        """Wait until the keeper has ended, and tell what ended it."""
        with self._lock:
            try:
                self._socket.send(["kill" if kill else "wait", pid])
                return self._socket.recv() or Cause.LOST
            except (OSError, EOFError):
                return Cause.LOST

    def close(self) -> None:
        with self._lock:
            self._socket.close()
        self._process.wait()


class GrammarProcess:
    """One grammar's keeper, and whichever follower it has. One thread at a time may use it."""

    def __init__(self, launcher: Launcher, is_reply: bool) -> None:
        self._launcher = launcher
        self._pid, self._socket = launcher.start_keeper(is_reply)
        self.memory_bytes = 0  # as of its last answer
        self.loosened_tools: list[str] = []

    def compile(self, order: CompileOrder, is_cancelled: Callable[[], bool]) -> Failure | None:
        """After a failure the keeper is gone, and there is nothing to close."""
        failure: Failure | None = None
        with suppress(OSError, EOFError):  # If the keeper has died, the launcher knows why.
            self._socket.send(order)
            while not is_cancelled() and not failure:
                if self._socket.poll(_CANCEL_CHECK_SECONDS):
                    answer: Compiled | Failure = self._socket.recv()
                    if isinstance(answer, Compiled):
                        self.memory_bytes = answer.memory_bytes
                        self.loosened_tools = answer.loosened_tools
                        return None
                    failure = answer
        self._socket.close()
        cause = self._launcher.end_keeper(self._pid, kill=True)
        return failure or Failure(cause)

    def order_masks(self, order: MaskOrder) -> None:
        """It does not wait for them. If the process has died, `receive_masks` says so."""
        with suppress(OSError):
            self._socket.send(order)

    def receive_masks(self, requests: int) -> list[Masks | Failure]:
        """An answer for each of the order's requests, up to the first Failure."""
        answers: list[Masks | Failure] = []
        try:
            for _ in range(requests):
                answers.append(self._socket.recv())
                if isinstance(answers[-1], Failure):
                    break
                self.memory_bytes = answers[-1].memory_bytes
        except (OSError, EOFError):
            answers.append(Failure(Cause.LOST))
        return answers

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.close()
            # Both end when the socket closes. Killing the keeper would leave nobody to wait for its follower.
            self._launcher.end_keeper(self._pid, kill=False)
