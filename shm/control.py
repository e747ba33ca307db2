"""The words by which the front steers the actors, and by which they answer.

They are for what is not a request: pausing, sleeping, emptying the cache and changing the weights. Whoever
sets a word then rings the other's doorbell, and an actor looks at its words between steps.
"""

import numpy as np


class _Word:
    """An attribute that lives in shared memory."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, words: "ControlWords", _: type) -> int:
        return int(words.record[self._name])

    def __set__(self, words: "ControlWords", value: int) -> None:
        words.record[self._name] = value


class ControlWords:
    """One actor's view of the words. They lie beside the counters, so that a snapshot shows them."""

    # Written by the front.
    frozen = _Word()  # The scheduler must plan no step.
    asleep = _Word()  # The actors have been ended on purpose, and must not be started again yet.
    cache_resets = _Word()  # How many times the front has asked for the prefix cache to be emptied.
    weight_version = _Word()  # The weights that the executor should have. Version 0 is the model's folder.
    weights_file = _Word()  # For a later version, the front's descriptor of a safetensors file.
    front_behind_until = _Word()  # Until this time.monotonic_ns(), the front has a backlog of new requests.

    # The work is done when cache_resets_done equals cache_resets, and weights_loaded equals weight_version.
    cache_resets_done = _Word()  # Written by the scheduler.
    weights_loaded = _Word()  # Written by the executor.

    grammars_group = _Word()  # The process group of the executor's grammars, or 0. The front resets it.

    def __init__(self, record: np.void) -> None:
        self.record = record


CONTROL_FIELDS = {name: "i8" for name, word in vars(ControlWords).items() if isinstance(word, _Word)}
