"""Adjusting logits, drawing tokens and finding logprobs, with one program for each row.

`logits` is float32 [rows + adjusted rows, V]. Records come as int32 words: `inputs` is a ROW_INPUT for each
row (sampling_inputs.py), and `outputs` a ROW_OUTPUT (sampling_outputs.py). `last_tokens` is [slots].
"""

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.passes import (
    INFINITY,
    mass_of,
    peak_of,
    pick,
    raise_floor,
    rank_of,
    read,
)
from ringmill.actors.executor.backends.gpu.sampling_inputs import ROW_INPUT
from ringmill.actors.executor.backends.gpu.sampling_outputs import CANDIDATE_OUTPUT, ROW_OUTPUT
from ringmill.actors.executor.sampling.adjustments import EDIT, PENDING_BAN
from ringmill.shm import records
from ringmill.shm.table import LogprobsMode


def _size(kind: np.dtype[np.void]) -> constexpr:
    """How many words a record has."""
    return tl.constexpr(kind.itemsize // 4)


def _word(kind: np.dtype[np.void], name: str) -> constexpr:
    """Which word of a record holds this field."""
    assert kind.fields is not None
    return tl.constexpr(kind.fields[name][1] // 4)


INPUT_WORDS = _size(ROW_INPUT)
SLOT = _word(ROW_INPUT, "slot")
LAST_TOKEN = _word(ROW_INPUT, "last_token")
LAST_IS_GENERATED = _word(ROW_INPUT, "last_is_generated")
ADJUSTED_ROW = _word(ROW_INPUT, "adjusted_row")
IS_BEAM = _word(ROW_INPUT, "is_beam")
GIVEN_TOKEN = _word(ROW_INPUT, "given_token")
LOGPROBS_MODE = _word(ROW_INPUT, "logprobs_mode")
LOGPROBS_ROW = _word(ROW_INPUT, "logprobs_row")
MASK_START = _word(ROW_INPUT, "mask_start")
EDITS_START = _word(ROW_INPUT, "edits_start")
EDITS_END = _word(ROW_INPUT, "edits_end")
BANS_START = _word(ROW_INPUT, "bans_start")
BANS_END = _word(ROW_INPUT, "bans_end")
TOP_K = _word(ROW_INPUT, "top_k")
TEMPERATURE = _word(ROW_INPUT, "temperature")
TOP_P = _word(ROW_INPUT, "top_p")
MIN_P = _word(ROW_INPUT, "min_p")
UNIFORM = _word(ROW_INPUT, "uniform")
REPETITION_PENALTY = _word(ROW_INPUT, "repetition_penalty")
PRESENCE_PENALTY = _word(ROW_INPUT, "presence_penalty")
FREQUENCY_PENALTY = _word(ROW_INPUT, "frequency_penalty")
SCORE = _word(ROW_INPUT, "score")

EDIT_WORDS = _size(EDIT)
EDIT_TOKEN = _word(EDIT, "token")
EDIT_SEEN = _word(EDIT, "seen")
EDIT_BIAS = _word(EDIT, "bias")

BAN_WORDS = _size(PENDING_BAN)
BAN_AFTER = _word(PENDING_BAN, "after")
BAN_TOKEN = _word(PENDING_BAN, "token")

OUTPUT_WORDS = _size(ROW_OUTPUT)
TOKEN = _word(ROW_OUTPUT, "token")
RANK = _word(ROW_OUTPUT, "rank")
VALUE = _word(ROW_OUTPUT, "value")
PEAK = _word(ROW_OUTPUT, "peak")
SCALE = _word(ROW_OUTPUT, "scale")
FLOOR = _word(ROW_OUTPUT, "floor")
LOG_TOTAL = _word(ROW_OUTPUT, "log_total")

CANDIDATE_OUTPUT_WORDS = _size(CANDIDATE_OUTPUT)
CANDIDATE_RANK = _word(CANDIDATE_OUTPUT, "rank")
CANDIDATE_VALUE = _word(CANDIDATE_OUTPUT, "value")

RAW = tl.constexpr(LogprobsMode.RAW.value)
PROCESSED = tl.constexpr(LogprobsMode.PROCESSED.value)
NO_TOKEN = tl.constexpr(records.NO_TOKEN)
RECORDS_AT_ONCE = tl.constexpr(256)


@triton.jit
def _load_float(word: tensor) -> tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _store_float(word: tensor, value: tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit
def _penalised(values: tensor, seen: tensor, settings: tensor) -> tensor:
    """The logits after the penalties. `seen` is as in an EDIT."""
    repetition = _load_float(settings + REPETITION_PENALTY)
    times_generated = (seen - 1).to(tl.float32)
    lowered = tl.where(values > 0, values / repetition, values * repetition)
    presence = tl.where(seen > 1, _load_float(settings + PRESENCE_PENALTY), 0.0)
    lowered -= _load_float(settings + FREQUENCY_PENALTY) * times_generated + presence
    return tl.where(seen > 0, lowered, values)


@triton.jit
def _apply_edits(row: tensor, settings: tensor, edits: tensor, last: tensor) -> None:
    """Apply a row's EDIT records. They do not count the sequence's last token, so that is counted here."""
    last_is_generated = tl.load(settings + LAST_IS_GENERATED)
    first_edit = tl.load(settings + EDITS_START)
    edits_end = tl.load(settings + EDITS_END)
    edits_of_last = 0
    while first_edit < edits_end:
        numbers = first_edit + tl.arange(0, RECORDS_AT_ONCE)
        live = numbers < edits_end
        edit = edits + numbers * EDIT_WORDS
        edited = tl.load(edit + EDIT_TOKEN, live, -1)
        seen = tl.load(edit + EDIT_SEEN, live, 0)
        bias = tl.load(edit + EDIT_BIAS, live, 0).to(tl.float32, bitcast=True)
        seen = tl.where(edited == last, tl.maximum(seen, 1) + last_is_generated, seen)
        tl.store(row + edited, _penalised(tl.load(row + edited, live, 0.0) + bias, seen, settings), live)
        edits_of_last += tl.sum(tl.where(edited == last, 1, 0))
        first_edit += RECORDS_AT_ONCE
    # If no edit was for the last token, it still needs its penalty.
    last_value = _penalised(tl.load(row + last), 1 + last_is_generated, settings)
    tl.debug_barrier()
    tl.store(row + last, last_value, edits_of_last == 0)
    tl.debug_barrier()


@triton.jit
def _apply_bans(row: tensor, settings: tensor, bans: tensor, last: tensor) -> None:
    """Apply those of a row's PENDING_BAN records that hold after the sequence's last token."""
    first_ban = tl.load(settings + BANS_START)
    bans_end = tl.load(settings + BANS_END)
    while first_ban < bans_end:
        ban_numbers = first_ban + tl.arange(0, RECORDS_AT_ONCE)
        ban = bans + ban_numbers * BAN_WORDS
        holds = tl.load(ban + BAN_AFTER, ban_numbers < bans_end, -1) == last
        tl.store(row + tl.load(ban + BAN_TOKEN, holds, 0), -INFINITY, holds)
        first_ban += RECORDS_AT_ONCE


@triton.jit
def adjust_logits(
    logits: tensor,
    inputs: tensor,
    edits: tensor,
    bans: tensor,
    masks: tensor,
    last_tokens: tensor,
    V: constexpr,
    CHUNK: constexpr,
) -> None:
    """Fill a row's adjusted copy, if it has one, by its mask, its EDIT records and its PENDING_BAN records.

    A beam's row is made logprobs first, because that is what transformers adjusts in a beam search.
    """
    settings = inputs + tl.program_id(0) * INPUT_WORDS
    raw = logits + tl.program_id(0).to(tl.int64) * V
    row = logits + tl.load(settings + ADJUSTED_ROW).to(tl.int64) * V
    if tl.load(settings + ADJUSTED_ROW) == tl.program_id(0):
        return
    peak = 0.0
    log_total = 0.0
    if tl.load(settings + IS_BEAM) != 0:
        peak, _ = peak_of(raw, V, CHUNK)
        log_total = tl.log(mass_of(raw, peak, 1.0, -INFINITY, V, CHUNK))
    mask = tl.load(settings + MASK_START)
    for at in range(0, V, CHUNK):
        tokens = at + tl.arange(0, CHUNK)
        bits = tl.load(masks + mask + tokens // 32, tokens < tl.where(mask >= 0, V, 0), -1) >> (tokens % 32)
        values = (read(raw, tokens, V) - peak) - log_total
        tl.store(row + tokens, tl.where((bits & 1) != 0, values, -INFINITY), tokens < V)
    tl.debug_barrier()

    # If the host did not have the sequence's last token, it sent -1 - slot, and the device has the token.
    last = tl.load(settings + LAST_TOKEN)
    last = tl.load(last_tokens - 1 - last, last < 0, last)
    _apply_edits(row, settings, edits, last)
    _apply_bans(row, settings, bans, last)


@triton.jit
def _filter(
    row: tensor, peak: tensor, scale: tensor, settings: tensor, V: constexpr, CHUNK: constexpr
) -> tensor:
    """The lowest logit that is left after min-p, top-k and top-p, in that order."""
    floor = tl.full((), -INFINITY, tl.float32)
    top_k = tl.load(settings + TOP_K)
    top_p = _load_float(settings + TOP_P)
    if _load_float(settings + MIN_P) > 0:
        floor = peak + _load_float(settings + TEMPERATURE) * tl.log(_load_float(settings + MIN_P))
    if top_k > 0:
        floor = raise_floor(row, peak, 0.0, floor, top_k.to(tl.float32), V, CHUNK)
    if top_p < 1:
        mass = top_p * mass_of(row, peak, scale, floor, V, CHUNK)
        floor = raise_floor(row, peak, scale, floor, mass, V, CHUNK)
    return floor


@triton.jit
def draw(
    logits: tensor, inputs: tensor, outputs: tensor, last_tokens: tensor, V: constexpr, CHUNK: constexpr
) -> None:
    """Draw a row's token, or add a beam's score to its row. Then find its softmax, if it wants logprobs."""
    settings = inputs + tl.program_id(0) * INPUT_WORDS
    output = outputs + tl.program_id(0) * OUTPUT_WORDS
    row = logits + tl.load(settings + ADJUSTED_ROW).to(tl.int64) * V
    token = tl.load(settings + GIVEN_TOKEN)
    mode = tl.load(settings + LOGPROBS_MODE)
    # A beam's adjusted row will hold logprob + score. A peak of its score and a mass of 1 undo the score.
    peak = _load_float(settings + SCORE)
    scale = 1.0
    floor = tl.full((), -INFINITY, tl.float32)
    mass = 1.0
    has_softmax = False
    if tl.load(settings + IS_BEAM) != 0:
        for at in range(0, V, CHUNK):
            tokens = at + tl.arange(0, CHUNK)
            tl.store(row + tokens, read(row, tokens, V) + peak, tokens < V)
        tl.debug_barrier()
        has_softmax = mode == PROCESSED
    elif token < 0:
        peak, token = peak_of(row, V, CHUNK)
        if (_load_float(settings + TEMPERATURE) > 0) & (tl.abs(peak) < INFINITY):
            scale = 1 / _load_float(settings + TEMPERATURE)
            floor = _filter(row, peak, scale, settings, V, CHUNK)
            mass = mass_of(row, peak, scale, floor, V, CHUNK)
            token = pick(row, peak, scale, floor, _load_float(settings + UNIFORM) * mass, V, CHUNK)
            has_softmax = mode == PROCESSED
        tl.store(last_tokens + tl.load(settings + SLOT), token)
        token = tl.where(peak > -INFINITY, token, NO_TOKEN)
    tl.store(output + TOKEN, token)
    if mode < 0:
        return

    row = logits + tl.load(settings + LOGPROBS_ROW).to(tl.int64) * V
    if not has_softmax:
        peak, _ = peak_of(row, V, CHUNK)
        scale = tl.where(mode == RAW, 1.0, scale)
        floor = tl.full((), -INFINITY, tl.float32)
        mass = mass_of(row, peak, scale, floor, V, CHUNK)
    value = tl.load(row + tl.maximum(token, 0))
    tl.store(output + RANK, rank_of(row, value, V, CHUNK))
    _store_float(output + VALUE, value)
    _store_float(output + PEAK, peak)
    _store_float(output + SCALE, scale)
    _store_float(output + FLOOR, floor)
    _store_float(output + LOG_TOTAL, tl.log(mass))


@triton.jit(do_not_specialize=["first_row"])
def rank_candidates(
    logits: tensor,
    inputs: tensor,
    indices: tensor,
    out: tensor,
    first_row: int,
    V: constexpr,
    CHUNK: constexpr,
) -> None:
    """Write a CANDIDATE_OUTPUT for each of `indices`, which are beam * V + token. One program takes each."""
    index = tl.load(indices + tl.program_id(0))
    settings = inputs + (first_row + index // V) * INPUT_WORDS
    row = logits + tl.load(settings + LOGPROBS_ROW).to(tl.int64) * V
    value = tl.load(row + index % V)
    output = out + tl.program_id(0) * CANDIDATE_OUTPUT_WORDS
    tl.store(output + CANDIDATE_RANK, rank_of(row, value, V, CHUNK))
    _store_float(output + CANDIDATE_VALUE, value)
