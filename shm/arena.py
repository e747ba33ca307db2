"""Reading the arena from a kernel. The arena holds the parts of a request that have no fixed size."""

from ringmill.shm.arrays import Ints
from ringmill.shm.compiled import helper, view


@view
def arena_slice(arena: Ints, bounds: Ints) -> Ints:
    """The words that an ARENA_RANGE field of a row's settings points to."""
    return arena[bounds[0] : bounds[1]]


@helper
def contains(ascending: Ints, token: int) -> bool:
    """Whether a sorted list of ids has `token`. It is a binary search, since a list may be of any length."""
    low = 0
    high = len(ascending)
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < token:
            low = middle + 1
        else:
            high = middle
    return low < len(ascending) and ascending[low] == token
