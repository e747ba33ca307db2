"""The arrays that the sampling kernels share."""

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

# Prompts are scored in chunks of rows whose logits take no more than this.
SCORING_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
_LOGITS_IN_A_PIECE = 16384

ROW = record(
    slot="i4",
    position="i4",  # of the token that this row's logits predict
    token="i4",  # what was drawn; FAILED beforehand if the row is not to be
    report="i4",  # its first record in `reports`
    peak="f4",  # for beams: a logprob is (value - peak) - log_total
    log_total="f4",
)


def scoring_rows(config: EngineConfig) -> int:
    return max(
        1, min(config.max_step_tokens, SCORING_BYTES[config.device] // (4 * padded(config.model.vocab_size)))
    )


class Workspace(NamedTuple):
    table: Table
    row_count: Longs
    rows: Records
    logits: Floats  # [rows, padded vocabulary], as the model gave them
    shaped: Floats  # the same after penalties, masks and processors, for the rows that have any
    flat_shaped: Floats
    masks: Ints  # [rows, padded vocabulary / 32]: a bit for each token that a grammar allows
    group_count: Longs
    groups: Ints  # [groups, 2]: the first row of each beam search, and its number of rows
    reports: Records  # LOGPROBS records, on their way to the ring
    memory: Records  # [blocks, block size] LOGPROBS records: what cached blocks remember
    # One row for each thread.
    weights: Floats
    floats: Floats
    keys: Longs
    counts: Ints  # all zero between uses
    grain: int

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        width, threads = padded(config.model.vocab_size), config.threads
        rows = max(config.max_num_seqs, scoring_rows(config))
        most = max(config.max_logprobs, REMEMBERED_TOP, MAX_BEAM_WIDTH * MAX_CANDIDATES_PER_BEAM)
        floats, keys = scratch_sizes(most)
        reports = max(rows * (config.max_logprobs // LOGPROB_COLUMNS + 1), config.max_model_len)
        shaped = zeros((config.max_num_seqs, width))
        return cls(
            table=table,
            row_count=np.zeros(1, np.int64),
            rows=np.zeros(rows, ROW),
            logits=zeros((rows, width)),
            shaped=shaped,
            flat_shaped=shaped.reshape(-1),
            masks=zeros((config.max_num_seqs, -(-width // 32)), np.int32),
            group_count=np.zeros(1, np.int64),
            groups=np.zeros((rows, 2), np.int32),
            reports=zeros((reports,), LOGPROBS),
            memory=zeros((config.blocks, config.block_size), LOGPROBS),
            weights=zeros((threads, width)),
            floats=zeros((threads, max(floats, width))),
            keys=zeros((threads, keys), np.int64),
            counts=zeros((threads, width), np.int32),
            grain=max(1, _LOGITS_IN_A_PIECE // width),
        )


@inlined
def rows_of(space: Workspace, piece: int) -> range:
    return range(piece * space.grain, min(space.row_count[0], (piece + 1) * space.grain))
