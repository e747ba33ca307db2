"""Reading the arena from a kernel. The arena holds the parts of a request that have no fixed size."""

from ringmill.shm.arrays import Ints
from ringmill.shm.compiled import view


@view
def arena_slice(arena: Ints, bounds: Ints) -> Ints:
    """The words that an ARENA_RANGE field of a row's settings points to."""
    return arena[bounds[0] : bounds[1]]
