"""A grammar's keeper: it compiles the grammar, and keeps it untouched for one follower after another."""

import mmap
from multiprocessing.connection import Connection

from ringmill.actors.executor.grammars.building import Built, build
from ringmill.actors.executor.grammars.children import (
    fork,
    limit_memory,
    limit_time,
    peak_memory,
    wait_for_end,
)
from ringmill.actors.executor.grammars.follower import Follower
from ringmill.actors.executor.grammars.messages import Cause, Compiled, CompileOrder, Failure
from ringmill.actors.executor.grammars.tokenizers import Tokenizers
from ringmill.actors.grammars import GrammarSource


def keep(executor: Connection, tokenizers: Tokenizers) -> None:
    """Serve one grammar, until the executor closes the socket."""
    memory_before = peak_memory()
    order: CompileOrder = executor.recv()
    limit_memory(order.memory_bytes)
    limit_time(order.seconds)
    compiled = _compile(order, tokenizers)
    limit_time(0)
    if isinstance(compiled, Failure):
        executor.send(compiled)
        return
    executor.send(Compiled(peak_memory() - memory_before, compiled.loosened_tools))
    matcher = compiled.matcher

    is_computing = mmap.mmap(-1, 1)  # A byte that the follower shares.
    while True:
        is_computing[0] = False
        cause = wait_for_end(fork(lambda: Follower(matcher, memory_before).serve(executor, is_computing)))
        if cause is None:
            continue
        if cause == Cause.LOST or not is_computing[0]:
            return  # The socket is closed, or no answer is due, or the follower may have sent half of one.
        executor.send(Failure(cause))


def _compile(order: CompileOrder, tokenizers: Tokenizers) -> Built | Failure:
    try:
        trial_seconds = order.seconds if order.may_loosen else 0
        return build(GrammarSource.from_json(order.source), tokenizers, trial_seconds)
    except MemoryError:
        return Failure(Cause.MEMORY)
    except BaseException as error:  # A Rust panic is not an Exception.
        return Failure(Cause.REFUSED, f"{error!s:.600}")
