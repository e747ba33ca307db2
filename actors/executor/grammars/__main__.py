"""The launcher: python -m ringmill.actors.executor.grammars. It forks a keeper for each grammar.

Standard input is a socket that only the executor holds open, so it closes even if the executor is killed.
"""

import gc
import os
import signal
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle

from ringmill.actors.executor.grammars.children import fork, make_expendable, wait_for_end
from ringmill.actors.executor.grammars.keeper import keep
from ringmill.actors.executor.grammars.tokenizers import Tokenizers


def _serve(executor: Connection) -> None:
    tokenizer_json, vocabulary, eos_ids = executor.recv()
    try:
        tokenizers = Tokenizers(tokenizer_json, vocabulary, eos_ids)
    except BaseException as error:  # A Rust panic is not an Exception.
        executor.send(f"llguidance cannot read this model's tokenizer: {error}")
        return
    executor.send("")
    gc.freeze()  # A collection in a fork would copy every page that it looked at.
    while True:
        match executor.recv():
            case ["start", is_reply]:
                if is_reply:
                    _ = tokenizers.for_replies  # Built here, it serves every later keeper too.
                _start_keeper(executor, tokenizers)
            case ["kill", pid]:
                # A keeper is waited for only here, so its id cannot have passed to another process.
                os.kill(pid, signal.SIGKILL)
                executor.send(wait_for_end(pid))
            case ["wait", pid]:
                executor.send(wait_for_end(pid))


def _start_keeper(executor: Connection, tokenizers: Tokenizers) -> None:
    """Answer with its id and a socket to it, or with why it could not start."""
    keepers_end, executors_end = Pipe()

    def in_the_keeper() -> None:
        executor.close()
        executors_end.close()
        keep(keepers_end, tokenizers)

    with keepers_end, executors_end:
        try:
            pid = fork(in_the_keeper)
        except OSError as error:
            executor.send(str(error))
            return
        executor.send(pid)
        send_handle(executor, executors_end.fileno(), os.getppid())


def main() -> None:
    try:
        make_expendable()
        _serve(Connection(0))
    finally:
        # It leads a process group of its own, which holds every keeper and follower.
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
