"""What the front tells the executor about grammars."""

from typing import NamedTuple

import msgspec


class GrammarSource(NamedTuple):
    """A grammar as its caller wrote it. Even converting one can crash or hang, so the front does not."""

    kind: str  # json, json_object, regex or grammar
    text: str
    whitespace: str | None = None  # for JSON, a regex for what may come between its parts; None for nothing


class GrammarLimits(msgspec.Struct, frozen=True):
    """What grammars may cost. Times are CPU time, so that a busy machine refuses nothing."""

    count: int  # how many may be compiled at once
    memory_bytes: int  # for each
    compile_seconds: float
    ordinary_mask_seconds: float  # the most that one mask has free
    most_free_seconds: float  # the most that all of a step's masks have free
    slow_mask_seconds: float  # what all of a step's masks may take beyond their free time
