"""Puts a rig's speculation in a test's hands."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from ringmill.actors.executor.speculation import draft_model, speculator
from ringmill.actors.executor.speculation.proposals import propose_forced


@contextmanager
def free_drafts(rig):
    """Drafts cost nothing, so every proposal is tried, and time decides nothing."""
    costs = rig.executor.speculator.costs
    costs.by_positions[:] = 1
    costs.times["draft_model_step"] = 0
    with (
        mock.patch.object(speculator, "observe_step", lambda *_: None),
        mock.patch.object(draft_model, "observe_draft_model", lambda *_: None),
    ):
        yield


def no_look_up():
    return mock.patch.object(speculator, "look_up", lambda *_: None)


class ErraticDrafter:
    """Stands in for look-up. It has been told the replies, and is wrong about them at random."""

    def __init__(self, rig):
        self.error_rate = 0.2
        self._vocab_size = rig.engine.model.config.model.vocab_size
        self._replies = {}
        self._random = np.random.default_rng(0)

    def learn(self, result):
        for index, output in enumerate(result.outputs):
            self._replies[(*result.prompt_token_ids, index)] = output.token_ids

    def __call__(self, proposals, leave_to_the_model):
        for slot in proposals.slots[: proposals.slot_count[0]].tolist():
            settings = proposals.table.settings[slot]
            draft = proposals.drafts[slot]
            prompt = proposals.table.tokens[slot, : settings["prompt_length"]]
            reply = self._replies.get((*prompt, settings["sample_index"]), [])
            right = reply[draft["start"] + draft["length"] - len(prompt) :]
            tokens = self._random.integers(self._vocab_size, size=self._random.integers(18), dtype=np.int32)
            for index, token in enumerate(right[: len(tokens)]):
                if self._random.random() >= self.error_rate:
                    tokens[index] = token
            propose_forced(proposals, slot, tokens, self._vocab_size)


@contextmanager
def erratic_drafter(rig):
    with free_drafts(rig), mock.patch.object(speculator, "look_up", ErraticDrafter(rig)) as drafter:
        yield drafter
