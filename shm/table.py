"""The sequence table: one row for each slot, one writer for each column at a time.

The front fills a free slot's row and submits it. The row is then the actors' until the front reads the
slot's RELEASED record. That record follows all others down the same rings, so none can arrive late.
"""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from ringmill.shm.arrays import Array, Bytes, Floats, Ints, Longs, Records
from ringmill.shm.records import record
from ringmill.shm.segment import ArraySpec, Segment


class Role(IntEnum):
    SAMPLE = 0  # generates tokens
    STEM = 1  # computes a prompt short of its last token, to score it or for samples to fork from
    BEAM = 2  # one lane of a beam search


class State(IntEnum):
    FREE = 0
    WAITING = 1
    RUNNING = 2
    ENDING = 3  # over, but a step in flight still uses its blocks


class LogprobsMode(IntEnum):
    RAW = 0
    TEMPERATURE = 1
    PROCESSED = 2


class EarlyStopping(IntEnum):
    HEURISTIC = 0
    AT_ONCE = 1
    NEVER = 2


SPAN = ("i4", (2,))  # [start, end) in the arena

SETTINGS = record(
    ticket="i8",  # rises with every submission
    priority="i8",
    seed="u8",
    salt=("u8", (2,)),
    grammar="i8",  # the key of a compiled grammar; 0 for none
    stem_ticket="i8",  # with `stem`, the sequence to fork from; 0 for none
    arrived_at="f8",
    length_penalty="f8",
    stem="i4",
    forks="i4",  # how many samples will fork from this stem
    sample="i4",
    prompt_length="i4",
    length="i4",  # ids in the table at submission: the prompt, then any that were generated before
    min_length="i4",
    max_length="i4",
    temperature="f4",
    top_p="f4",
    min_p="f4",
    top_k="i4",
    presence_penalty="f4",
    frequency_penalty="f4",
    repetition_penalty="f4",
    logprobs="i4",  # how many top tokens to report; -1 for no logprobs at all
    prompt_logprobs="i4",
    stop_ids=SPAN,  # sorted
    stop_strings=SPAN,  # an automaton; see stops.py
    bias=SPAN,  # ids, then as many float32
    allowed=SPAN,
    banned=SPAN,  # id sequences, each after its length
    choices=SPAN,  # a tree of id sequences; see tree.py
    processors=SPAN,  # JSON: the processors that this request uses, and its arguments
    lanes=SPAN,  # the slots of a beam search
    candidates=SPAN,  # room for a beam step's CANDIDATE records
    trail=SPAN,  # room for the CANDIDATE behind each token of each finished beam
    role="u1",
    logprobs_mode="u1",
    early_stopping="u1",
    shaped="?",  # something above changes the logits before they are sampled
    detokenize="?",
    skip_special_tokens="?",
    include_stop="?",
    streaming="?",
)

# One way to continue a beam. A negative token ends a list of them.
CANDIDATE = record(slot="i4", token="i4", score="f4", logprob="f4", rank="i4")
CANDIDATE_WORDS = CANDIDATE.itemsize // 4


class Table(NamedTuple):
    """Token counts of a running sequence:

    0 ──── cached ──── computed ──── planned ──── known
      from the cache   KV is written   in flight   ids are in the table

    While a step that samples is in flight, `planned` may run one past `known`: the executor has the id.
    """

    # Written by the front.
    settings: Records
    aborted: Array
    arena: Ints  # what does not fit a column, shared by the sequences of a request
    # The prompt by the front, sampled ids by the executor, a beam's ids by the scheduler.
    tokens: Ints  # [slots, max_model_len]
    # Written by the scheduler.
    state: Bytes
    cached: Ints
    computed: Ints
    planned: Ints
    known: Ints
    held: Ints  # how many entries of `blocks` are in use
    blocks: Ints  # [slots, blocks in max_model_len]
    score: Floats  # of a beam
    started_at: Array
    last_token_at: Array
    # Written by the detokenizer.
    stopped: Array

    @classmethod
    def specs(cls, slots: int, max_model_len: int, block_size: int, arena_words: int) -> dict[str, ArraySpec]:
        dtypes: dict[str, DTypeLike] = {"settings": SETTINGS, "aborted": "?", "stopped": "?", "state": "u1"}
        dtypes |= {"score": "f4", "started_at": "f8", "last_token_at": "f8"}
        specs = {name: ArraySpec(dtypes.get(name, "i4"), (slots,)) for name in cls._fields}
        specs["arena"] = ArraySpec("i4", (arena_words,))
        specs["tokens"] = ArraySpec("i4", (slots, max_model_len))
        specs["blocks"] = ArraySpec("i4", (slots, -(-max_model_len // block_size)))
        return {f"table.{name}": spec for name, spec in specs.items()}

    @classmethod
    def private(cls, slots: int, max_model_len: int, block_size: int) -> Self:
        """One that is in no segment, for running a backend by itself."""
        specs = cls.specs(slots, max_model_len, block_size, 1).values()
        return cls(*(np.zeros(spec.shape, spec.dtype) for spec in specs))

    @classmethod
    def view(cls, segment: Segment) -> Self:
        return cls(*(segment.arrays[f"table.{name}"] for name in cls._fields))


class Vocabulary(NamedTuple):
    """Token `t` is spelled text[offsets[t]:offsets[t + 1]]. Written once, before the actors start."""

    offsets: Longs
    text: Bytes
    special: Array

    @classmethod
    def view(cls, segment: Segment) -> Self:
        return cls(*(segment.arrays[f"vocabulary.{name}"] for name in cls._fields))
