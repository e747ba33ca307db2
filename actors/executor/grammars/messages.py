"""What passes between the executor and a grammar's processes, over one socket.

The executor sends a CompileOrder, and gets Compiled or a Failure. Then, at each step, it sends a MaskOrder,
and gets Masks for each request in it. A Failure in their place means that the rest of the order was dropped.
"""

from enum import Enum, auto
from typing import NamedTuple


class CompileOrder(NamedTuple):
    """A grammar for a new keeper."""

    source: bytes  # a GrammarSource, as JSON
    seconds: float
    memory_bytes: int
    may_loosen: bool  # The schemas of tools that cannot be compiled are left out.


class Compiled(NamedTuple):
    """The answer to a CompileOrder."""

    memory_bytes: int  # what the grammar takes
    loosened_tools: list[str]


# A sequence's slot, the slot whose history it took over since its last step, and its output's ids as int32.
Row = tuple[int, int, bytes]


class MaskOrder(NamedTuple):
    """The masks of one grammar that a step needs."""

    requests: list[list[Row]]
    ordinary_seconds: float  # what any mask may take
    spare_seconds: float  # how far the first request may overrun that before it is stopped
    most_forced: int = 0  # If it is not 0, send up to this many forced tokens for each row, and no masks.


class Masks(NamedTuple):
    """The masks of one request's rows."""

    bits: bytes  # [rows, vocabulary / 32] int32
    errors: dict[int, str]  # by the row's place in the request
    overrun: float  # how many seconds more than ordinary masks they took; negative if fewer
    memory_bytes: int  # what the grammar has taken so far
    forced: list[list[int]]  # for each row, the tokens that the grammar dictates next


class Cause(Enum):
    """Why a grammar could not be compiled or followed."""

    TIME = auto()
    MEMORY = auto()
    STACK = auto()
    REFUSED = auto()  # by llguidance, which has said why
    LOST = auto()  # Something else ended its process, or kept it from starting.


class Failure(NamedTuple):
    """The answer to an order that could not be carried out."""

    cause: Cause
    details: str = ""
