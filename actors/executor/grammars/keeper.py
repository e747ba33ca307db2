"""A grammar's keeper: it compiles the grammar, and keeps it untouched for one follower after another."""

import json
import mmap
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from ringmill.actors.executor.grammars.children import (
    fork,
    limit_memory,
    limit_time,
    peak_memory,
    wait_for_end,
)
from ringmill.actors.executor.grammars.follower import Follower, error_of
from ringmill.actors.executor.grammars.messages import Cause, Compiled, CompileOrder, Failure
from ringmill.actors.grammars import GrammarSource


def keep(executor: Connection, tokenizer: LLTokenizer) -> None:
    """Serve one grammar, until the executor closes the socket."""
    memory_before = peak_memory()
    order: CompileOrder = executor.recv()
    limit_memory(order.memory_bytes)
    limit_time(order.seconds)
    compiled = _compile(order.source, tokenizer)
    limit_time(0)
    if isinstance(compiled, Failure):
        executor.send(compiled)
        return
    executor.send(Compiled(peak_memory() - memory_before))

    is_computing = mmap.mmap(-1, 1)  # A byte that the follower shares.
    while True:
        is_computing[0] = False
        cause = wait_for_end(fork(lambda: Follower(compiled, memory_before).serve(executor, is_computing)))
        if cause is None:
            continue
        if cause == Cause.LOST or not is_computing[0]:
            return  # The socket is closed, or no answer is due, or the follower may have sent half of one.
        executor.send(Failure(cause))


def _compile(source: bytes, tokenizer: LLTokenizer) -> LLMatcher | Failure:
    try:
        grammar = _convert(GrammarSource(**json.loads(source)))
        matcher = LLMatcher(tokenizer, grammar.rstrip(" "), log_level=0)
        matcher.compute_bitmask()  # The first mask is the slowest, and copies share the work.
    except MemoryError:
        return Failure(Cause.MEMORY)
    except BaseException as error:  # A Rust panic is not an Exception.
        return Failure(Cause.REFUSED, f"{error!s:.500}")
    return Failure(Cause.REFUSED, error_of(matcher)) if matcher.is_error() else matcher


def _convert(source: GrammarSource) -> str:
    """The grammar in llguidance's own form."""
    if source.kind == "regex":
        return LLMatcher.grammar_from_regex(source.text)
    if source.kind == "grammar":
        return grammar_from("gbnf" if "::=" in source.text else "lark", source.text)
    settings: Any = {"whitespace_pattern": source.whitespace}
    if source.whitespace is None:
        settings = {"whitespace_flexible": False}
    return LLMatcher.grammar_from_json_schema(source.text, settings | {"coerce_one_of": True})
