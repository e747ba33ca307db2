"""The pool of KV blocks, and the prefix cache that keeps full ones after their users have gone.

A block is in use, free, or idle: cached with no user, and in the eviction queue. Whoever holds a cached
block holds its parent too, and releases the last block first. So the queue is least recently used and
leaf first. A parent is never evicted before its children, which is why its number can identify it.

Window blocks and recurrent states have pools of the same kind. What those cache is not found by its tokens:
it is attached to a cached KV block, and that block's number is its bucket.
"""

from typing import NamedTuple, Self

import numpy as np

from ringmill.shm.arrays import Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record

NONE = -1

BLOCK = record(
    salt=("u8", (2,)),
    users="i4",  # its reference count
    leaving="i4",  # scratch for has_room: how many of its users are about to copy it
    older="i4",  # The eviction queue is a circular list, closed by a sentinel after the last block.
    newer="i4",
    parent="i4",  # the block before it in the sequences that hold it
    bucket="i4",  # NONE unless it is cached
    next_in_bucket="i4",
    has_logprobs="?",  # The executor has kept the prompt logprobs of its tokens.
    in_snapshot="?",  # It is a window block that stays cached once the window has passed it.
)

# Indices of BlockPool.counts.
FREE = 0
IDLE = 1


class BlockPool(NamedTuple):
    """The state of every KV block. The keys and values themselves are the executor's."""

    blocks: Records  # [total + 1]
    contents: Ints  # [total, block size], the tokens of each cached block
    buckets: Ints  # a hash table of the cached blocks, chained through next_in_bucket
    free: Ints  # a stack, so that the blocks touched before are used again first
    counts: Longs  # how many are FREE, and how many IDLE

    @classmethod
    def create(cls, total: int, block_size: int, buckets: int) -> Self:
        blocks = np.zeros(total + 1, BLOCK)
        blocks["bucket"] = NONE
        blocks["older"][total] = blocks["newer"][total] = total
        contents = np.zeros((total, block_size), np.int32)
        free = np.arange(total, dtype=np.int32)[::-1].copy()
        return cls(blocks, contents, np.full(buckets, NONE, np.int32), free, np.array([total, 0]))


@helper
def available(pool: BlockPool) -> int:
    return int(pool.counts[FREE] + pool.counts[IDLE])


@helper
def is_cached(pool: BlockPool, number: int) -> bool:
    return bool(pool.blocks[number].bucket != NONE)


@helper
def must_copy(pool: BlockPool, number: int) -> bool:
    """Whether a sequence that would write to this block needs a copy, because others hold it too.

    A cached block needs no copy: it is full, so a position in it can only be given the value that it has.
    """
    block = pool.blocks[number]
    return bool(block.users - block.leaving > 1 and not is_cached(pool, number))


@helper
def allocate(pool: BlockPool) -> int:
    """Take a free block, or else evict an idle one. The caller has checked that one is available."""
    if pool.counts[FREE]:
        pool.counts[FREE] -= 1
        number = pool.free[pool.counts[FREE]]
        pool.blocks[number].users = 1
    else:
        number = pool.blocks[-1].newer
        retain(pool, number)
        _remove_from_cache(pool, number)
    pool.blocks[number].has_logprobs = False
    pool.blocks[number].in_snapshot = False
    return int(number)


@helper
def retain(pool: BlockPool, number: int) -> None:
    """Add a user to a block that is in use or idle."""
    block = pool.blocks[number]
    if block.users == 0:
        pool.blocks[block.older].newer = block.newer
        pool.blocks[block.newer].older = block.older
        pool.counts[IDLE] -= 1
    block.users += 1


@helper
def release(pool: BlockPool, number: int) -> None:
    """Take a user away. After the last, a cached block is idle and any other is free."""
    block = pool.blocks[number]
    block.users -= 1
    if block.users:
        return
    if is_cached(pool, number):
        block.older = pool.blocks[-1].older
        block.newer = len(pool.blocks) - 1
        pool.blocks[block.older].newer = pool.blocks[-1].older = number
        pool.counts[IDLE] += 1
    else:
        pool.free[pool.counts[FREE]] = number
        pool.counts[FREE] += 1


@helper
def _bucket(pool: BlockPool, parent: int, tokens: Ints, settings: Record) -> int:
    """A hash of the tokens, chained to all that came before them through the parent's number."""
    mixed = settings.salt[0] + np.uint64(parent + 1)
    for token in tokens:
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(token)
    return int(np.int64(mixed % np.uint64(len(pool.buckets))))


@helper
def find_cached(pool: BlockPool, parent: int, tokens: Ints, settings: Record) -> int:
    """The cached block with these very tokens, parent and salt, or NONE. The hash only says where to look."""
    number = pool.buckets[_bucket(pool, parent, tokens, settings)]
    while number != NONE:
        block = pool.blocks[number]
        same = (
            block.parent == parent and block.salt[0] == settings.salt[0] and block.salt[1] == settings.salt[1]
        )
        for index in range(len(tokens)):
            same &= pool.contents[number, index] == tokens[index]
        if same:
            break
        number = block.next_in_bucket
    return int(number)


@helper
def add_to_cache(pool: BlockPool, number: int, parent: int, tokens: Ints, settings: Record) -> None:
    block = pool.blocks[number]
    block.parent = parent
    block.salt[0] = settings.salt[0]
    block.salt[1] = settings.salt[1]
    for index in range(len(tokens)):
        pool.contents[number, index] = tokens[index]
    block.bucket = _bucket(pool, parent, tokens, settings)
    block.next_in_bucket = pool.buckets[block.bucket]
    pool.buckets[block.bucket] = number


@helper
def attached(pool: BlockPool, kv_block: int) -> int:
    """The window block or the state that is attached to a KV block, or NONE."""
    return int(pool.buckets[kv_block]) if len(pool.buckets) else NONE


@helper
def attach(pool: BlockPool, number: int, kv_block: int) -> None:
    """Cache a window block or a state, under a cached KV block that has none."""
    pool.blocks[number].bucket = kv_block
    pool.blocks[number].next_in_bucket = NONE
    pool.buckets[kv_block] = number


@helper
def detach(pool: BlockPool, kv_block: int) -> None:
    """Take what is attached to a KV block out of the cache. It is free if it has no user."""
    number = attached(pool, kv_block)
    if number != NONE:
        retain(pool, number)
        _remove_from_cache(pool, number)
        release(pool, number)


@compiled
def evict_all(pool: BlockPool) -> None:
    """Free every idle block."""
    while pool.counts[IDLE]:
        number = pool.blocks[-1].newer
        retain(pool, number)
        _remove_from_cache(pool, number)
        release(pool, number)


@helper
def _remove_from_cache(pool: BlockPool, number: int) -> None:
    block = pool.blocks[number]
    before = pool.buckets[block.bucket]
    if before == number:
        pool.buckets[block.bucket] = block.next_in_bucket
    else:
        while pool.blocks[before].next_in_bucket != number:
            before = pool.blocks[before].next_in_bucket
        pool.blocks[before].next_in_bucket = block.next_in_bucket
    block.bucket = NONE
