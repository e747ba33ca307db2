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
class _SequenceMatcher:
    """How far one sequence has come in its grammar."""

    matcher: LLMatcher
    ticket: int  # tells the sequence from later ones in the same slot
    position: int  # the matcher has consumed the tokens before this one


class Matchers:
    """Compiles the grammars that the front sends, and gives each row that has one its mask of tokens."""

    def __init__(self, ports: Ports, space: Workspace) -> None:
        self._ports = ports
        self._space = space
        self._table = ports.table
        self._ring = ports.reader("grammars")
        self._compilers = ThreadPoolExecutor(2, "grammar")
        # Each grammar's key, with its matcher or its error.
        self._compiled: queue.SimpleQueue[tuple[int, LLMatcher | str]] = queue.SimpleQueue()
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._grammars: dict[int, LLMatcher] = {}  # by key: a matcher that has consumed nothing
        self._sequences: dict[int, _SequenceMatcher] = {}  # by slot

    def has_work(self) -> bool:
        return bool(self._ring.pending()) or not self._compiled.empty()

    def poll(self) -> Iterator[tuple[int, str]]:
        """Read the `grammars` ring. Yields the key of each grammar that is done, and its error if any."""
        for key, start, end in self._ring.receive_nowait():
            if end > start:
                grammar = self._table.arena[start:end].tobytes().decode()
                self._compilers.submit(self._compile, int(key), grammar)
            else:
                del self._grammars[key]
        while not self._compiled.empty():
            key, answer = self._compiled.get()
            if isinstance(answer, str):
                yield key, answer
            else:
                self._grammars[key] = answer
                yield key, ""

    def fill_masks(self, plan: Array) -> dict[int, str]:
        """Write the mask of each row that has a grammar. Returns the rows that failed, and why."""
        if not self._grammars:
            return {}
        logit_rows = self._space.rows
        parents = plan["parent"][plan["samples"]]
        slots = logit_rows["slot"][: len(parents)]
        rows = np.flatnonzero(self._table.settings["grammar"][slots])
        # A beam that took over another's history takes over a copy of its matcher too.
        for row in rows[parents[rows] != slots[rows]]:
            parent = self._sequences[parents[row]]
            self._sequences[slots[row]] = _SequenceMatcher(
                parent.matcher.deep_copy(), parent.ticket, parent.position
            )
        failures = {}
        for row in rows:
            matcher = self._advance(int(slots[row]), int(logit_rows["position"][row]))
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._space.masks.shape[1]]
            self._space.masks[row, : len(mask)] = mask
            if matcher.is_error():
                failures[int(row)] = f"The grammar could not be followed: {_summary(matcher.get_error())}"
        return failures

    def _advance(self, slot: int, position: int) -> LLMatcher:
        """The slot's matcher, once it has consumed the sequence's output up to `position`."""
        settings = self._table.settings[slot]
        sequence = self._sequences.get(slot)
        first = int(settings["prompt_length"])
        if sequence is None or sequence.ticket != settings["ticket"] or position == first:
            fresh = self._grammars[settings["grammar"]].deep_copy()
            sequence = self._sequences[slot] = _SequenceMatcher(fresh, int(settings["ticket"]), first)
        for token in self._table.tokens[slot, sequence.position : position]:
            sequence.matcher.consume_token(int(token))
        sequence.position = position
        return sequence.matcher

    def _compile(self, key: int, grammar: str) -> None:
        answer: LLMatcher | str
        try:
            answer = LLMatcher(self._load_tokenizer(), grammar.rstrip(" "), log_level=0)
            answer.compute_bitmask()  # The first mask is the slowest, and copies share the work.
            if answer.is_error():
                answer = _summary(answer.get_error())
        except BaseException as error:  # A Rust panic is not an Exception.
            answer = f"{type(error).__name__}: {error}"
        self._compiled.put((key, answer))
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
