"""How likely a proposed token is to be right, learned for each sequence from its own earlier proposals.

A proposal has a kind, which says what the evidence for it is. A kind's chance starts at a prior, and follows
its recent hits. Proposals are scored against the text that came, so those that no step tried count too.
"""

import numpy as np

from ringmill.shm.arrays import Records
from ringmill.shm.compiled import helper
from ringmill.shm.records import record

# A look-up's kinds are by the length of its match: at least this many tokens, with this prior.
_MATCHES = ((1, 0.12), (2, 0.27), (3, 0.5), (5, 0.7), (9, 0.85), (17, 0.93))
# The draft model's are by the probability that it gave the token.
_CONFIDENCES = ((0.0, 0.35), (0.2, 0.55), (0.4, 0.7), (0.6, 0.85), (0.8, 0.93), (0.95, 0.98))
LONGEST_MATCH = _MATCHES[-1][0]  # A longer one is no better evidence.

FORCED = 0
FROM_THE_MODEL = 1  # any token of the draft model's, for when it has yet to say how sure it is
_FIRST_MATCH = 2
_FIRST_CONFIDENCE = _FIRST_MATCH + len(_MATCHES)
_PRIORS = (0.98, 0.72, *(prior for _, prior in _MATCHES + _CONFIDENCES))
KINDS = len(_PRIORS)

_PRIOR_WEIGHT = 4.0  # in proposals
# Evidence fades at each step, so that a kind that has failed is tried again when the text has moved on.
_FADE = 0.98

TALLY = record(hits="f4", tries="f4")


@helper
def kind_of_match(length: int) -> int:
    kind = _FIRST_MATCH - 1
    for least, _ in _MATCHES:
        kind += length >= least
    return kind


@helper
def kind_of_confidence(probability: float) -> int:
    kind = _FIRST_CONFIDENCE
    for least, _ in _CONFIDENCES[1:]:
        kind += probability >= least
    return kind


@helper
def chance_of(tallies: Records, kind: int) -> float:
    """`tallies` are one sequence's, with a TALLY for each kind."""
    tally = tallies[kind]
    return float((tally.hits + _PRIOR_WEIGHT * _PRIORS[kind]) / (tally.tries + _PRIOR_WEIGHT))


@helper
def count_outcome(tallies: Records, kind: int, is_hit: bool) -> None:
    tallies[kind].tries += 1
    tallies[kind].hits += is_hit
    if kind >= _FIRST_CONFIDENCE:
        tallies[FROM_THE_MODEL].tries += 1
        tallies[FROM_THE_MODEL].hits += is_hit


@helper
def fade(tallies: Records) -> None:
    for tally in tallies:
        tally.hits *= np.float32(_FADE)
        tally.tries *= np.float32(_FADE)


@helper
def forget(tallies: Records) -> None:
    for tally in tallies:
        tally.hits = 0
        tally.tries = 0
