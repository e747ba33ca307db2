"""How much one step may compute: a number of positions, and an amount of work for its prefills.

A position costs more the later it is, because it attends to all those before it. Work is counted in units of
a prompt's first position, so equal work takes about equal time wherever in a prompt it lies.
"""

import math

from ringmill.actors.config import EngineConfig
from ringmill.shm.compiled import helper

# A step of fewer positions waits for the weights to be read, and is no quicker for being smaller.
MIN_CHUNK = 16
_MIN_PACED_WORK = 32
_PACED_STEPS_IN_A_FULL_ONE = 8


def attention_cost(config: EngineConfig) -> float:
    """The work of attending to one earlier position. Layers with a window soon stop adding to it."""
    model = config.model
    multiplications = sum(
        2 * model.mixer_width(layer) for layer in model.attention_layers if not layer.window
    )
    return multiplications / model.active_parameters


def paced_work(config: EngineConfig, decoding_rows: int) -> int:
    """The prefill that a step can take on, and last not much longer than its decoding would alone."""
    budget = config.max_num_batched_tokens
    return min(budget, max(_MIN_PACED_WORK, budget // _PACED_STEPS_IN_A_FULL_ONE, decoding_rows))


@helper
def work_of(start: int, count: int, attention: float) -> float:
    """The work of `count` positions from `start`."""
    return count * (1 + attention * (start + count / 2))


@helper
def positions_for(work: float, start: int, attention: float) -> int:
    """How many positions from `start` make up that much work: `work_of`, solved for its count."""
    first = 1 + attention * start
    return math.ceil(2 * work / (first + math.sqrt(first * first + 2 * attention * work)))
