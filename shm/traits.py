"""How the actors treat a sequence. The front sets a row's traits once, and nothing changes them after.

Code asks for the trait that it depends on, and never for the role. A new kind of sequence is then a new
combination of traits here, and not a new branch in every actor.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Role(IntEnum):
    """What the inspector calls a sequence."""

    SAMPLE = 0
    SHARED_PREFILL = 1
    BEAM = 2
    POOLED = 3


class Traits(NamedTuple):
    """Each is also a field of the row's settings, under the same name."""

    role: Role
    # The logits of its last position decide what comes next.
    generates: bool = False
    # The executor draws its next token, and each token goes to the caller as it is made.
    draws_tokens: bool = False
    # Its logits compete with those of the other beams, and the scheduler picks its next token.
    in_beam_search: bool = False
    # Its next position may be planned while the token for it is still being drawn.
    plans_ahead: bool = False
    # A step may try drafted tokens after its last one, and so give it several.
    takes_drafts: bool = False
    # The blocks that it fills after its prompt enter the prefix cache.
    caches_output: bool = False
    # It does not compute its prompt's last token, which each of its forks computes for itself.
    leaves_last_token: bool = False
    # It is finished when its prompt is computed, and holds its blocks only until its forks have started.
    ends_with_prefill: bool = False
    # The executor writes its vector in the arena when its prompt is computed, and that ends it.
    pools: bool = False
    # Its positions attend to later ones too, so one step must compute them all.
    is_one_chunk: bool = False


# One of a request's `n` samples.
SAMPLE = Traits(
    Role.SAMPLE, generates=True, draws_tokens=True, plans_ahead=True, takes_drafts=True, caches_output=True
)
# Computes a prompt once, for its logprobs or for several samples to fork from.
SHARED_PREFILL = Traits(Role.SHARED_PREFILL, leaves_last_token=True, ends_with_prefill=True)
# One slot of a beam search.
BEAM = Traits(Role.BEAM, generates=True, in_beam_search=True)
# A text that a decoder embeds or classifies.
POOLED = Traits(Role.POOLED, pools=True)
# The same, for an encoder.
ENCODED = Traits(Role.POOLED, pools=True, is_one_chunk=True)

TRAIT_FIELDS = dict.fromkeys(Traits._fields, "?") | {"role": "u1"}


def write_traits(settings: np.void, traits: Traits) -> None:
    for name, value in zip(Traits._fields, traits, strict=True):
        settings[name] = value
