"""Bodies for the soak that are malformed, or that would take all of a server's memory or time."""

import random
import string
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

BAD_BODIES: tuple[Any, ...] = (
    b"{",
    {"prompt": []},
    {"prompt": [10**9]},
    {"prompt": [5], "n": -1},
    {"prompt": [5], "guided_regex": "("},
)


def _chain_of_references(rng: random.Random) -> Json:
    """It overflows llguidance's stack. Its length varies, so that no remembered refusal answers for it."""
    length = rng.randint(3000, 4000)
    links: Json = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(length)}
    links[f"d{length}"] = {"type": "integer"}
    return {"prompt": [5], "guided_json": {"$ref": "#/$defs/d0", "$defs": links}}


def _regex_that_never_compiles(rng: random.Random) -> Json:
    return {"prompt": [5], "guided_regex": "a?" * rng.randint(20_000, 21_000)}


def _ambiguous_grammar(_: random.Random) -> Json:
    grammar = "start: s\ns: s s | /[a-e ]/"
    return {"prompt": [5], "guided_grammar": grammar, "n": 40, "min_tokens": 200, "max_tokens": 200}


def _huge_stop(rng: random.Random) -> Json:
    return {"prompt": [5], "stop": "".join(rng.choices(string.ascii_letters, k=1_000_000))}


def _many_samples(_: random.Random) -> Json:
    return {"prompt": [5], "n": 4096, "max_tokens": 1}


COSTLY_BODIES: tuple[Callable[[random.Random], Json], ...] = (
    _chain_of_references,
    _regex_that_never_compiles,
    _ambiguous_grammar,
    _huge_stop,
    _many_samples,
)
