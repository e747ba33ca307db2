"""Grammars: compiled in the background, then followed by one llguidance matcher for each sequence."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array


@dataclass(slots=True)
class _Follower:
    matcher: LLMatcher
    ticket: int
    position: int  # it has taken in the tokens before this one


class Matchers:
    def __init__(self, ports: Ports, space: Workspace) -> None:
        self._ports, self._space, self._table = ports, space, ports.table
        self._orders = ports.reader("grammars")
        self._compilers = ThreadPoolExecutor(2, "grammar")
        self._answers: queue.SimpleQueue[tuple[int, LLMatcher | str]] = queue.SimpleQueue()
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._grammars: dict[int, LLMatcher] = {}
        self._followers: dict[int, _Follower] = {}  # by slot

    def has_news(self) -> bool:
        return bool(self._orders.pending()) or not self._answers.empty()

    def poll(self) -> Iterator[tuple[int, str]]:
        """Take the front's orders. Gives each grammar that has been compiled, and its error if it has one."""
        for key, start, end in self._orders.receive_nowait():
            if end > start:
                self._compilers.submit(
                    self._compile, int(key), self._table.arena[start:end].tobytes().decode()
                )
            else:
                del self._grammars[key]
        while not self._answers.empty():
            key, answer = self._answers.get()
            if not isinstance(answer, str):
                self._grammars[key] = answer
            yield key, answer if isinstance(answer, str) else ""

    def fill_masks(self, plan: Array) -> dict[int, str]:
        """Write the mask of each row that has a grammar. Returns the rows that failed, and why."""
        if not self._grammars:
            return {}
        entries, parents = self._space.rows, plan["parent"][plan["samples"]]
        slots = entries["slot"][: len(parents)]
        rows = np.flatnonzero(self._table.settings["grammar"][slots])
        for row in rows[parents[rows] != slots[rows]]:
            parent = self._followers[parents[row]]
            self._followers[slots[row]] = _Follower(
                parent.matcher.deep_copy(), parent.ticket, parent.position
            )
        failures = {}
        for row in rows:
            matcher = self._catch_up(int(slots[row]), int(entries["position"][row]))
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._space.masks.shape[1]]
            self._space.masks[row, : len(mask)] = mask
            if matcher.is_error():
                failures[int(row)] = f"The grammar could not be followed: {_summary(matcher.get_error())}"
        return failures

    def _catch_up(self, slot: int, position: int) -> LLMatcher:
        settings, follower = self._table.settings[slot], self._followers.get(slot)
        first = int(settings["prompt_length"])
        if follower is None or follower.ticket != settings["ticket"] or position == first:
            fresh = self._grammars[settings["grammar"]].deep_copy()
            follower = self._followers[slot] = _Follower(fresh, int(settings["ticket"]), first)
        for token in self._table.tokens[slot, follower.position : position]:
            follower.matcher.consume_token(int(token))
        follower.position = position
        return follower.matcher

    def _compile(self, key: int, grammar: str) -> None:
        answer: LLMatcher | str
        try:
            answer = LLMatcher(self._load_tokenizer(), grammar.rstrip(" "), log_level=0)
            answer.compute_bitmask()  # the first mask is the slowest, and copies share the work
            if answer.is_error():
                answer = _summary(answer.get_error())
        except BaseException as error:  # a Rust panic is no Exception
            answer = f"{type(error).__name__}: {error}"
        self._answers.put((key, answer))
        self._ports.bells["executor"].ring()

    def _load_tokenizer(self) -> LLTokenizer:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                config = self._ports.config
                source = (Path(config.folder) / "tokenizer.json").read_text("utf-8-sig")
                self._tokenizer = LLTokenizer(source, eos_token=config.eos_ids)
            return self._tokenizer


def _summary(error: str) -> str:
    """llguidance follows its message with a dump of its state and of the whole grammar."""
    return error.partition("<state>")[0].strip()[:600] or "llguidance gave no reason"
