"""Adds (x @ A) @ B to each row of a product, with the factors of that row's own adapter.

`factors` has every adapter in use: each A as [rank, depth], and each B as [rank, columns]. A row's key is
`place * targets + target`, and directory[key] says where its A and B begin, and their rank.

A program takes ROWS neighbouring rows, and goes through the distinct keys among them. A prefill's rows have
one key, so nothing needs sorting, and one graph suits any mix of adapters.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.loops import between
from ringmill.actors.model import adapters

A_START, B_START, RANK = map(tl.constexpr, range(3))
DIRECTORY_WORDS = tl.constexpr(3)
ALIGNMENT = tl.constexpr(adapters.FACTOR_ALIGNMENT)
# The smallest sides that a tensor core takes.
ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
_UNSPECIALIZED = ["count", "first_target", "targets"]


@triton.jit
def _keys(
    places: tensor, experts: tensor, rows: tensor, count: int, first_target: int, targets: int
) -> tensor:
    """For this program's part of the matrix. A row with no adapter has the key 0."""
    own_places = tl.load(places + rows, rows < count, 0)
    keys = own_places * targets + first_target + tl.program_id(1)
    if experts is not None:
        keys += tl.load(experts + rows, rows < count, 0) * tl.num_programs(1)
    return tl.where(own_places > 0, keys, 0)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def shrink(
    x: tensor,
    places: tensor,
    experts: tensor,
    directory: tensor,
    factors: tensor,
    thin: tensor,
    count: int,
    first_target: int,
    targets: int,
    DEPTH: constexpr,
    SHARE: constexpr,
    SPLITS: constexpr,
    MOST_RANK: constexpr,
    TERMS: constexpr,
) -> None:
    """thin[count, parts, SPLITS, MOST_RANK] = x[count, DEPTH] @ A, with a SHARE of the terms in each split.

    The grid is runs of ROWS x parts x SPLITS.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    out = thin + ((rows * tl.num_programs(1) + tl.program_id(1)) * SPLITS + tl.program_id(2)) * MOST_RANK
    keys = _keys(places, experts, rows, count, first_target, targets)
    key = tl.max(keys)
    while key > 0:
        found = directory + key.to(tl.int64) * DIRECTORY_WORDS
        a = factors + tl.multiple_of(tl.load(found + A_START), ALIGNMENT)
        rank = tl.load(found + RANK).to(tl.int32)
        has_key = keys == key
        for first_rank in between(0, rank, RANKS):
            ranks = first_rank + tl.arange(0, RANKS)[None, :]
            sums = tl.zeros((ROWS, RANKS), tl.float32)
            for at in range(0, SHARE, TERMS):
                terms = tl.program_id(2) * SHARE + at + tl.arange(0, TERMS)
                left = tl.load(x + rows * DEPTH + terms[None, :], has_key & (terms[None, :] < DEPTH), 0.0)
                right = tl.load(
                    a + ranks * DEPTH + terms[:, None], (ranks < rank) & (terms[:, None] < DEPTH), 0.0
                )
                sums = tl.dot(left, right, sums, input_precision="ieee")
            tl.store(out + ranks, sums, has_key & (ranks < rank))
        keys = tl.where(has_key, 0, keys)
        key = tl.max(keys)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def expand(
    thin: tensor,
    places: tensor,
    experts: tensor,
    directory: tensor,
    factors: tensor,
    part_bounds: tensor,
    out: tensor,
    count: int,
    first_target: int,
    targets: int,
    COLUMNS: constexpr,
    PART_ALIGNMENT: constexpr,
    SPLITS: constexpr,
    MOST_RANK: constexpr,
    CHUNK: constexpr,
) -> None:
    """out[count, COLUMNS] += thin @ B, where part p has the columns from part_bounds[p] to the next bound.

    The grid is runs of ROWS x parts x chunks of the widest part.
    """
    start = tl.multiple_of(tl.load(part_bounds + tl.program_id(1)), PART_ALIGNMENT)
    width = tl.multiple_of(tl.load(part_bounds + tl.program_id(1) + 1), PART_ALIGNMENT) - start
    if tl.program_id(2) * CHUNK >= width:
        return
    columns = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK)[None, :]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    own_thin = thin + (rows * tl.num_programs(1) + tl.program_id(1)) * (SPLITS * MOST_RANK)
    keys = _keys(places, experts, rows, count, first_target, targets)
    is_adapted = (keys > 0) & (columns < width)
    sums = tl.zeros((ROWS, CHUNK), tl.float32)
    key = tl.max(keys)
    while key > 0:
        found = directory + key.to(tl.int64) * DIRECTORY_WORDS
        b = factors + tl.multiple_of(tl.load(found + B_START), ALIGNMENT)
        rank = tl.load(found + RANK).to(tl.int32)
        has_key = keys == key
        own_sums = tl.zeros((ROWS, CHUNK), tl.float32)
        for first_rank in between(0, rank, RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            left = tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                left += tl.load(
                    own_thin + split * MOST_RANK + ranks[None, :], has_key & (ranks[None, :] < rank), 0.0
                )
            right = tl.load(
                b + ranks[:, None] * width + columns, (ranks[:, None] < rank) & (columns < width), 0.0
            )
            own_sums = tl.dot(left.to(right.dtype), right, own_sums, input_precision="ieee")
        # If the sums were shared, one adapter's infinity times zero would be NaN in another's rows.
        sums = tl.where(has_key, own_sums, sums)
        keys = tl.where(has_key, 0, keys)
        key = tl.max(keys)
    own_out = out + rows * COLUMNS + start + columns
    tl.store(own_out, tl.load(own_out, is_adapted, 0.0) + sums, is_adapted)
