"""What ends a sequence: its stop ids, and an Aho-Corasick automaton over its stop strings.

The automaton's state is a node of a prefix tree, so a byte costs the same however many strings there are,
and the node's depth is the number of bytes that might yet turn out to be part of one.
"""

from collections.abc import Sequence

from ringmill.shm.arena import arena_slice, contains
from ringmill.shm.arrays import Bytes, Ints, Record
from ringmill.shm.compiled import compiled, helper, view
from ringmill.shm.table import Vocabulary
from ringmill.shm.tree import (
    CHILDREN,
    DEPTH,
    ENDS,
    FALLBACK,
    FIRST_CHILD,
    MATCH_LENGTH,
    NODE_WORDS,
    SYMBOL,
    build_tree,
    child,
    field,
)


def build_automaton(stops: Sequence[str]) -> Ints:
    tree = build_tree([stop.encode() for stop in stops])
    _link(tree)
    return tree


@helper
def is_stop_id(arena: Ints, settings: Record, token: int) -> bool:
    return contains(arena_slice(arena, settings.stop_ids), token)


@view
def spelling(vocabulary: Vocabulary, settings: Record, token: int) -> Bytes:
    """The bytes that a token adds to this sequence's text. A negative token adds none."""
    hidden = token < 0 or (settings.skip_special_tokens and vocabulary.special[token])
    begin = vocabulary.offsets[token]
    return vocabulary.text[begin : begin if hidden else vocabulary.offsets[token + 1]]


@helper
def _follow(automaton: Ints, state: int, byte: int) -> int:
    """The state after one more byte."""
    while True:
        onward = child(automaton, state, byte)
        if onward >= 0 or state == 0:
            return max(onward, 0)
        state = field(automaton, state, FALLBACK)


@helper
def scan(automaton: Ints, state: int, text: Bytes) -> tuple[int, int, int, int]:
    """Feed one token's bytes to the automaton, which is empty if there are no stop strings.

    Returns the new state, and of the stop strings that end in these bytes, the one that begins first: its
    number (-1 for none), and where it begins and ends, counted from the start of `text`.
    """
    stop = -1
    begin = end = 0
    if len(automaton) == 0:
        return state, stop, begin, end
    for index in range(len(text)):
        state = _follow(automaton, state, text[index])
        length = field(automaton, state, MATCH_LENGTH)
        if length and (stop < 0 or index + 1 - length < begin):
            stop = field(automaton, state, ENDS)
            end = index + 1
            begin = end - length
    return state, stop, begin, end


@compiled
def _link(tree: Ints) -> None:
    """Give each node its longest proper suffix in the tree, and the longest stop that ends at it."""
    for node in range(len(tree) // NODE_WORDS):
        first = field(tree, node, FIRST_CHILD)
        for onward in range(first, first + field(tree, node, CHILDREN)):
            at = onward * NODE_WORDS
            suffix = _follow(tree, field(tree, node, FALLBACK), tree[at + SYMBOL]) if node else 0
            tree[at + FALLBACK] = suffix
            if tree[at + ENDS] >= 0:
                tree[at + MATCH_LENGTH] = tree[at + DEPTH]
            else:
                tree[at + ENDS] = field(tree, suffix, ENDS)
                tree[at + MATCH_LENGTH] = field(tree, suffix, MATCH_LENGTH)
