"""The sequence table: one row for each slot, one writer for each column at a time.

The front fills a free slot's row and submits it. The row is then the actors' until the front reads the
slot's RELEASED record. That record follows all others down the same rings, so none can arrive late.
"""

import math
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from ringmill.shm.arrays import Array, Bytes, Floats, Ints, Longs, Records
from ringmill.shm.records import record
from ringmill.shm.segment import ArraySpec, Segment
from ringmill.shm.traits import TRAIT_FIELDS


class State(IntEnum):
    """Where a slot's sequence is in the scheduler."""

    FREE = 0
    WAITING = 1
    RUNNING = 2
    ENDING = 3  # It is over, but a step in flight still uses its blocks.


class LogprobsMode(IntEnum):
    """Which distribution the reported logprobs describe."""

    RAW = 0  # the model's own
    TEMPERATURE = 1  # after temperature alone
    PROCESSED = 2  # the one that was sampled from


class EarlyStopping(IntEnum):
    """When a beam search that has enough results stops: transformers' False, True and "never"."""

    HEURISTIC = 0
    AT_ONCE = 1
    NEVER = 2


ARENA_RANGE = ("i4", (2,))  # [start, end) in the arena

# All that the actors know of a sequence's request. api/inputs/settings.py fills in what comes from
# SamplingParams, and api/front/slots.py what is the sequence's own. The widest fields come first, so that
# each is aligned.
SETTINGS = record(
    ticket="i8",  # rises with every submission, so it tells a sequence from the slot's earlier ones
    priority="i8",
    seed="u8",
    salt=("u8", (2,)),  # only sequences with the same salt share cached blocks
    grammar="i8",  # the key of a compiled grammar; 0 for none
    adapter_key="i8",  # tells its adapter from all others that have had the same place; 0 for none
    prefill_ticket="i8",  # with `prefill_slot`, the shared prefill that it waits for; 0 for none
    arrived_at="f8",
    length_penalty="f8",
    prefill_slot="i4",
    adapter_place="i4",  # which of the adapters in use is its own, from 1; 0 for none
    adapter_file="i4",  # the front's descriptor of that adapter's factors
    forks="i4",  # for a shared prefill, how many samples will fork from it
    sample_index="i4",  # which of its prompt's `n` samples or beams it is
    prompt_length="i4",
    length="i4",  # ids in the table at submission: the prompt, then any that were generated before a restart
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
    prompt_logprobs="i4",  # likewise, for the prompt's tokens
    second_text="i4",  # in a pair of texts, the first position whose token type is 1; 0 for none
    pooled_from="i4",  # the positions before this one are an instruction, which is not pooled
    activated="i4",  # how many of its vector's first values go through `activation`
    vector=ARENA_RANGE,  # room for the first float32 values of its vector
    stop_ids=ARENA_RANGE,  # sorted
    stop_strings=ARENA_RANGE,  # an automaton; see stops.py
    bias=ARENA_RANGE,  # ids, then as many float32
    allowed=ARENA_RANGE,  # ids
    banned=ARENA_RANGE,  # id sequences, each after its length
    choices=ARENA_RANGE,  # a tree of id sequences; see tree.py
    processors=ARENA_RANGE,  # JSON: the logits processors that this request uses, and its arguments
    beam_slots=ARENA_RANGE,  # the slots of a beam search
    candidates=ARENA_RANGE,  # room for a beam step's CANDIDATE records
    beam_paths=ARENA_RANGE,  # room for the CANDIDATE behind each token of each finished beam
    logprobs_mode="u1",
    early_stopping="u1",
    activation="u1",  # see actors/model/pooler.py
    adjusts_logits="?",  # a penalty, bias, mask or processor changes its logits, or it is a beam
    detokenize="?",
    skip_special_tokens="?",
    include_stop="?",
    streaming="?",
    **TRAIT_FIELDS,
)

# One way to continue a beam. A negative token ends a list of them.
CANDIDATE = record(slot="i4", token="i4", score="f4", logprob="f4", rank="i4")
CANDIDATE_WORDS = CANDIDATE.itemsize // 4


class Table(NamedTuple):
    """The table's columns, each with one row for each slot. Four of them count a sequence's tokens:

    0 ──── cached ──── computed ──── planned ──── known
      from the cache   KV is written   in flight   ids are in the table

    While a step that samples is in flight, `planned` may run one past `known`: the executor has the id.
    If that step accepts drafted tokens, `planned` moves on by as many when its results come.
    """

    # Written by the front.
    settings: Records
    aborted: Array
    arena: Ints  # Not a column: what does not fit one, shared by the sequences of a request.
    # The front writes the prompt, the executor the ids that it drafts or draws, and the scheduler a beam's.
    tokens: Ints  # [slots, max_model_len]
    # Written by the scheduler.
    state: Bytes
    cached: Ints
    computed: Ints
    planned: Ints
    known: Ints
    held: Ints  # how many entries of `blocks` are in use
    blocks: Ints  # [slots, blocks in max_model_len]: each sequence's block table
    # The block table of the layers with a window. Only the entries from its start to its end are in use.
    window_blocks: Ints
    window_start: Ints
    window_end: Ints
    score: Floats  # a beam's score
    started_at: Array
    first_token_at: Array
    last_token_at: Array
    # Written by the detokenizer.
    stopped: Array  # it has met a stop string

    @classmethod
    def specs(cls, slots: int, max_model_len: int, block_size: int, arena_words: int) -> dict[str, ArraySpec]:
        dtypes: dict[str, DTypeLike] = {
            "settings": SETTINGS,
            "aborted": "?",
            "stopped": "?",
            "state": "u1",
            "score": "f4",
            "started_at": "f8",
            "first_token_at": "f8",
            "last_token_at": "f8",
        }
        specs = {name: ArraySpec(dtypes.get(name, "i4"), (slots,)) for name in cls._fields}
        specs["arena"] = ArraySpec("i4", (arena_words,))
        specs["tokens"] = ArraySpec("i4", (slots, max_model_len))
        specs["blocks"] = ArraySpec("i4", (slots, math.ceil(max_model_len / block_size)))
        specs["window_blocks"] = specs["blocks"]
        return {f"table.{name}": spec for name, spec in specs.items()}

    @classmethod
    def private(cls, slots: int, max_model_len: int, block_size: int) -> Self:
        """A table that is in no segment, for running a backend by itself."""
        specs = cls.specs(slots, max_model_len, block_size, 1).values()
        return cls(*(np.zeros(spec.shape, spec.dtype) for spec in specs))

    @classmethod
    def view(cls, segment: Segment) -> Self:
        """An inspector may view an engine of an earlier release. Columns that it lacks are zeros."""
        absent = np.zeros(len(segment.arrays["table.state"]), np.int32)
        return cls(*(segment.arrays.get(f"table.{name}", absent) for name in cls._fields))


class Vocabulary(NamedTuple):
    """Every token's bytes, written before the actors start. Token t is text[offsets[t]:offsets[t + 1]]."""

    offsets: Longs
    text: Bytes
    special: Array

    @classmethod
    def view(cls, segment: Segment) -> Self:
        return cls(*(segment.arrays[f"vocabulary.{name}"] for name in cls._fields))
