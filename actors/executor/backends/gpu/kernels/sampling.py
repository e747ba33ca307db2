"""Shaping, drawing and measuring, with one program for each row. orders.py says what the words mean."""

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
from ringmill.actors.executor.backends.gpu.orders import EDIT_WORDS, ORDER, OUTCOME
from ringmill.shm import records
from ringmill.shm.table import LogprobsMode

ORDER_WORDS, OUTCOME_WORDS, EDIT = map(tl.constexpr, (ORDER.itemsize // 4, OUTCOME.itemsize // 4, EDIT_WORDS))
(SLOT, LAST, LAST_GENERATED, SHAPED, BEAM, GIVEN, MODE, REPORTED, MASK, EDITS, BANS, END, TOP_K) = map(
    tl.constexpr, range(13)
)
(TEMPERATURE, TOP_P, MIN_P, UNIFORM, REPETITION, PRESENCE, FREQUENCY, SCORE) = map(
    tl.constexpr, range(13, 21)
)
TOKEN, RANK, VALUE, PEAK, SCALE, FLOOR, LOG_TOTAL = map(tl.constexpr, range(7))
RAW = tl.constexpr(LogprobsMode.RAW.value)
PROCESSED = tl.constexpr(LogprobsMode.PROCESSED.value)
NO_TOKEN = tl.constexpr(records.NO_TOKEN)


@triton.jit
def _real(word: tensor) -> tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _put_real(word: tensor, value: tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit
def _penalised(values: tensor, seen: tensor, order: tensor) -> tensor:
    """`seen` is 0 for a token that is new, and else one more than the times that it was generated."""
    repetition, generated = _real(order + REPETITION), (seen - 1).to(tl.float32)
    lowered = tl.where(values > 0, values / repetition, values * repetition)
    lowered -= _real(order + FREQUENCY) * generated + tl.where(seen > 1, _real(order + PRESENCE), 0.0)
    return tl.where(seen > 0, lowered, values)


@triton.jit
def shape(
    logits: tensor,
    orders: tensor,
    words: tensor,
    masks: tensor,
    newest: tensor,
    V: constexpr,
    SPAN: constexpr,
) -> None:
    """Fill row SHAPED from the program's own row, if that is another: masks, biases, penalties, bans."""
    order = orders + tl.program_id(0) * ORDER_WORDS
    raw = logits + tl.program_id(0).to(tl.int64) * V
    row = logits + tl.load(order + SHAPED).to(tl.int64) * V
    if tl.load(order + SHAPED) == tl.program_id(0):
        return
    peak, log_total = 0.0, 0.0
    if tl.load(order + BEAM) != 0:
        peak, _ = peak_of(raw, V, SPAN)
        log_total = tl.log(mass_of(raw, peak, 1.0, -INFINITY, V, SPAN))
    mask = tl.load(order + MASK)
    for at in range(0, V, SPAN):
        tokens = at + tl.arange(0, SPAN)
        bits = tl.load(masks + mask + tokens // 32, tokens < tl.where(mask >= 0, V, 0), -1) >> (tokens % 32)
        values = (read(raw, tokens, V) - peak) - log_total
        tl.store(row + tokens, tl.where((bits & 1) != 0, values, -INFINITY), tokens < V)
    tl.debug_barrier()

    # The host lists each token once, and leaves the last one, which it may not know yet, to be counted here.
    last = tl.load(order + LAST)
    last = tl.load(newest - 1 - last, last < 0, last)
    generated = tl.load(order + LAST_GENERATED)
    at = tl.load(order + EDITS)
    bans = tl.load(order + BANS)
    listed = 0
    while at < bans:
        edits = at + EDIT * tl.arange(0, 256)
        edited = tl.load(words + edits, edits < bans, -1)
        seen = tl.load(words + edits + 1, edits < bans, 0)
        bias = tl.load(words + edits + 2, edits < bans, 0).to(tl.float32, bitcast=True)
        seen = tl.where(edited == last, tl.maximum(seen, 1) + generated, seen)
        tl.store(
            row + edited,
            _penalised(tl.load(row + edited, edits < bans, 0.0) + bias, seen, order),
            edits < bans,
        )
        listed += tl.sum((edited == last).to(tl.int32))
        at += EDIT * 256
    final = _penalised(tl.load(row + last), 1 + generated, order)
    tl.debug_barrier()
    tl.store(row + last, final, listed == 0)
    tl.debug_barrier()

    end = tl.load(order + END)
    while bans < end:
        pairs = bans + 2 * tl.arange(0, 256)
        banned = tl.load(words + pairs, pairs < end, -1) == last
        tl.store(row + tl.load(words + pairs + 1, banned, 0), -INFINITY, banned)
        bans += 2 * 256


@triton.jit
def _narrow(row: tensor, peak: tensor, scale: tensor, order: tensor, V: constexpr, SPAN: constexpr) -> tensor:
    """The floor after min-p, top-k and top-p, in that order."""
    floor = tl.full((), -INFINITY, tl.float32)
    top_k = tl.load(order + TOP_K)
    top_p = _real(order + TOP_P)
    if _real(order + MIN_P) > 0:
        floor = peak + _real(order + TEMPERATURE) * tl.log(_real(order + MIN_P))
    if top_k > 0:
        floor = raise_floor(row, peak, 0.0, floor, top_k.to(tl.float32), V, SPAN)
    if top_p < 1:
        floor = raise_floor(
            row, peak, scale, floor, top_p * mass_of(row, peak, scale, floor, V, SPAN), V, SPAN
        )
    return floor


@triton.jit
def draw(
    logits: tensor, orders: tensor, outcomes: tensor, newest: tensor, V: constexpr, SPAN: constexpr
) -> None:
    """Draw a row's token, or add a beam's score to its row. Then measure it, if logprobs are asked for."""
    order = orders + tl.program_id(0) * ORDER_WORDS
    outcome = outcomes + tl.program_id(0) * OUTCOME_WORDS
    row = logits + tl.load(order + SHAPED).to(tl.int64) * V
    token = tl.load(order + GIVEN)
    mode = tl.load(order + MODE)
    peak = _real(order + SCORE)
    scale = 1.0
    floor = tl.full((), -INFINITY, tl.float32)
    mass = 1.0
    measured = False
    if tl.load(order + BEAM) != 0:
        for at in range(0, V, SPAN):
            tokens = at + tl.arange(0, SPAN)
            tl.store(row + tokens, read(row, tokens, V) + peak, tokens < V)
        tl.debug_barrier()
        measured = mode == PROCESSED
    elif token < 0:
        peak, token = peak_of(row, V, SPAN)
        if (_real(order + TEMPERATURE) > 0) & (tl.abs(peak) < INFINITY):
            scale = 1 / _real(order + TEMPERATURE)
            floor = _narrow(row, peak, scale, order, V, SPAN)
            mass = mass_of(row, peak, scale, floor, V, SPAN)
            token = pick(row, peak, scale, floor, _real(order + UNIFORM) * mass, V, SPAN)
            measured = mode == PROCESSED
        tl.store(newest + tl.load(order + SLOT), token)
        token = tl.where(peak > -INFINITY, token, NO_TOKEN)
    tl.store(outcome + TOKEN, token)
    if mode < 0:
        return

    row = logits + tl.load(order + REPORTED).to(tl.int64) * V
    if not measured:
        peak, _ = peak_of(row, V, SPAN)
        scale, floor = tl.where(mode == RAW, 1.0, scale), tl.full((), -INFINITY, tl.float32)
        mass = mass_of(row, peak, scale, floor, V, SPAN)
    value = tl.load(row + tl.maximum(token, 0))
    tl.store(outcome + RANK, rank_of(row, value, V, SPAN))
    _put_real(outcome + VALUE, value)
    _put_real(outcome + PEAK, peak)
    _put_real(outcome + SCALE, scale)
    _put_real(outcome + FLOOR, floor)
    _put_real(outcome + LOG_TOTAL, tl.log(mass))


@triton.jit(do_not_specialize=["first_row"])
def rank_candidates(
    logits: tensor,
    orders: tensor,
    candidates: tensor,
    out: tensor,
    first_row: int,
    V: constexpr,
    SPAN: constexpr,
) -> None:
    """A candidate is beam x V + token. out[candidate] is its rank and its value."""
    candidate = tl.load(candidates + tl.program_id(0))
    order = orders + (first_row + candidate // V) * ORDER_WORDS
    row = logits + tl.load(order + REPORTED).to(tl.int64) * V
    value = tl.load(row + candidate % V)
    tl.store(out + 2 * tl.program_id(0), rank_of(row, value, V, SPAN))
    _put_real(out + 2 * tl.program_id(0) + 1, value)
