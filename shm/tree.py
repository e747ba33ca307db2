"""A prefix tree laid flat in the arena: of bytes for stop strings, of token ids for choices.

Nodes are numbered breadth first from the root, 0, so that a node's children are consecutive and sorted.
Each node is NODE_WORDS words.
"""

import mmap
from collections.abc import Sequence

import numpy as np

from ringmill.shm.arrays import Array, Ints, Longs
from ringmill.shm.compiled import compiled, helper

SYMBOL = 0  # the byte or id that leads to the node
FIRST_CHILD = 1
CHILDREN = 2  # how many it has
DEPTH = 3
ENDS = 4  # the number of a sequence that ends at the node, or -1
FALLBACK = 5  # for stops.py: the node of its longest proper suffix
MATCH_LENGTH = 6  # for stops.py: the length of the longest stop string that ends at it
NODE_WORDS = 7

_LARGE_BYTES = 1 << 20


def build_tree(sequences: Sequence[Sequence[int]]) -> Ints:
    order = sorted(range(len(sequences)), key=sequences.__getitem__)  # type: ignore[arg-type]
    offsets = np.cumsum([0, *(len(sequences[index]) for index in order)])
    symbols = np.fromiter((symbol for index in order for symbol in sequences[index]), np.int32, offsets[-1])
    tree = _zeros((len(symbols) + 1) * NODE_WORDS, np.int32)
    ranges = _zeros((len(symbols) + 1) * 2, np.int64).reshape(-1, 2)
    return tree[: NODE_WORDS * _grow(tree, ranges, symbols, offsets, np.array(order, np.int32))]


def _zeros(count: int, dtype: type[np.integer]) -> Array:
    """A large array gets pages of its own. malloc would keep tens of MiB for each thread that made one."""
    size = count * np.dtype(dtype).itemsize
    if size < _LARGE_BYTES:
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype)


@compiled
def _grow(tree: Ints, ranges: Longs, symbols: Ints, offsets: Longs, numbers: Ints) -> int:
    """Fill `tree` from sorted sequences, and return the number of nodes.

    Sequence i is symbols[offsets[i]:offsets[i + 1]], and was number numbers[i] before sorting.
    ranges[node] is the range of sequences that pass through the node.
    """
    ranges[0, 0] = 0
    ranges[0, 1] = len(numbers)
    node = 0
    count = 1
    while node < count:
        at = node * NODE_WORDS
        depth = tree[at + DEPTH]
        tree[at + FIRST_CHILD] = count
        tree[at + ENDS] = -1
        for index in range(ranges[node, 0], ranges[node, 1]):
            if offsets[index + 1] - offsets[index] == depth:
                tree[at + ENDS] = numbers[index]
                continue
            symbol = symbols[offsets[index] + depth]
            if tree[at + CHILDREN] == 0 or tree[(count - 1) * NODE_WORDS + SYMBOL] != symbol:
                tree[count * NODE_WORDS + SYMBOL] = symbol
                tree[count * NODE_WORDS + DEPTH] = depth + 1
                ranges[count, 0] = index
                tree[at + CHILDREN] += 1
                count += 1
            ranges[count - 1, 1] = index + 1
        node += 1
    return count


@helper
def field(tree: Ints, node: int, name: int) -> int:
    """One of a node's words, such as its DEPTH."""
    return int(tree[node * NODE_WORDS + name])


@helper
def child(tree: Ints, node: int, symbol: int) -> int:
    """The node that `symbol` leads to, or -1."""
    low = field(tree, node, FIRST_CHILD)
    end = high = low + field(tree, node, CHILDREN)
    while low < high:
        middle = (low + high) // 2
        if field(tree, middle, SYMBOL) < symbol:
            low = middle + 1
        else:
            high = middle
    return low if low < end and field(tree, low, SYMBOL) == symbol else -1
