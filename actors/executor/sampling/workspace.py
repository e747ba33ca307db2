"""The arrays that the sampling kernels share."""

import math
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import MAX_BEAM_WIDTH, MAX_CANDIDATES_PER_BEAM, REMEMBERED_TOP, EngineConfig
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import padded
from ringmill.actors.executor.sampling.selection import scratch_sizes
from ringmill.shm.arrays import Floats, Ints, Longs, Records
from ringmill.shm.compiled import inlined
from ringmill.shm.records import LOGPROB_COLUMNS, LOGPROBS, record
from ringmill.shm.table import Table

# Prompt logprobs are computed in chunks of rows whose logits take no more than this.
PROMPT_LOGITS_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
_LOGITS_IN_A_PIECE = 16384


class Turn(IntEnum):
    """Whether a row of logits is drawn from in the round at hand. See verification.py."""

    NOW = 0
    LATER = 1
    PAST = 2


# One row of logits.
ROW = record(
    slot="i4",
    position="i4",  # of the token that these logits predict
    token="i4",  # the prompt's token, or the one that was drawn, or NO_TOKEN or FAILED
    drafted="i4",  # the token that the next row takes to be at this position; NO_TOKEN if there is none
    first_record="i4",  # in `logprob_records`
    peak="f4",  # for a beam, a raw logprob is (logit - peak) - log_total
    log_total="f4",
    turn="u1",  # see Turn
)

# One beam search in a step. See beams.py.
SEARCH = record(
    slot="i4",  # of its first row
    first_row="i4",
    row_count="i4",  # its live beams, which may be fewer than its width
    width="i4",
    capacity="i4",  # how many candidates its list holds
    prunes_stop_ids="?",
    wants_logprobs="?",
)


def prompt_chunk_rows(config: EngineConfig) -> int:
    """How many rows of prompt logprobs are computed at once."""
    row_bytes = 4 * padded(config.model.vocab_size)
    return max(1, min(config.max_step_tokens, PROMPT_LOGITS_BYTES[config.device] // row_bytes))


class Workspace(NamedTuple):
    """Fixed buffers for the rows of logits at hand. A count is an array of one, so kernels can watch it.

    The GPU keeps its logits on the device, and leaves those here untouched, so they take no memory.
    """

    table: Table
    row_count: Longs
    rows: Records  # ROW
    logits: Floats  # [rows, padded vocabulary], as the model gave them
    adjusted: Floats  # the same after penalties, masks and processors, for the rows that have any
    flat_adjusted: Floats  # a view of it, which a kernel cannot make for itself
    masks: Ints  # [rows, padded vocabulary / 32]: a bit for each token that a grammar allows
    search_count: Longs
    searches: Records  # SEARCH
    logprob_records: Records  # LOGPROBS, on their way to the ring
    cached_logprobs: Records  # [blocks, block size] LOGPROBS: the prompt logprobs of the prefix cache
    # Scratch, with one row for each thread.
    weights: Floats
    floats: Floats
    keys: Longs
    vocab_size: int
    grain: int  # how many rows a thread takes at a time

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        width = padded(config.model.vocab_size)
        rows = max(config.max_sampled_rows, prompt_chunk_rows(config))
        largest_k = max(config.max_logprobs, REMEMBERED_TOP, MAX_BEAM_WIDTH * MAX_CANDIDATES_PER_BEAM)
        floats, keys = scratch_sizes(largest_k)
        records = max(rows * (config.max_logprobs // LOGPROB_COLUMNS + 1), config.max_model_len)
        adjusted = zeros((config.max_sampled_rows, width))
        return cls(
            table=table,
            row_count=np.zeros(1, np.int64),
            rows=np.zeros(rows, ROW),
            logits=zeros((rows, width)),
            adjusted=adjusted,
            flat_adjusted=adjusted.reshape(-1),
            masks=zeros((config.max_sampled_rows, math.ceil(width / 32)), np.int32),
            search_count=np.zeros(1, np.int64),
            searches=np.zeros(config.max_num_seqs, SEARCH),
            logprob_records=zeros((records,), LOGPROBS),
            cached_logprobs=zeros((config.blocks, config.block_size), LOGPROBS),
            weights=zeros((config.threads, width)),
            floats=zeros((config.threads, max(floats, width))),
            keys=zeros((config.threads, keys), np.int64),
            vocab_size=config.model.vocab_size,
            grain=max(1, _LOGITS_IN_A_PIECE // width),
        )


@inlined
def rows_of(space: Workspace, piece: int) -> range:
    """The rows that make up one piece of a kernel's work."""
    return range(piece * space.grain, min(space.row_count[0], (piece + 1) * space.grain))
