"""Proposes the tokens that a small model draws, for as long as one more of its steps promises to pay.

It draws with the request's own settings and random numbers. So where the two models nearly agree, they draw
the same token, at any temperature.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ringmill.actors.config import MAX_DRAFT, MAX_DRAFTED_STEP, MAX_POSITIONS_BESIDE_DRAFTS, EngineConfig
from ringmill.actors.executor.batch import Batch, fill
from ringmill.actors.executor.parallel.team import Job, Program, Team
from ringmill.actors.executor.runner import open_host_backend
from ringmill.actors.executor.sampling.adjustments import AdjustmentScratch
from ringmill.actors.executor.sampling.drawing import choose_token
from ringmill.actors.executor.sampling.host_adjustments import Adjust, adjust_logits
from ringmill.actors.executor.sampling.rows import list_rows
from ringmill.actors.executor.sampling.softmax import logprob, softmax_of
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.executor.speculation.chances import FROM_THE_MODEL, kind_of_confidence
from ringmill.actors.executor.speculation.choice import choose
from ringmill.actors.executor.speculation.costs import Costs, observe_draft_model
from ringmill.actors.executor.speculation.draft_memory import (
    DraftMemory,
    cache_computed,
    plan_catch_up,
    plan_guess,
    release_ended,
    take_on,
)
from ringmill.actors.executor.speculation.proposals import Proposals, chance_of_next, propose
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Records
from ringmill.shm.compiled import compiled, helper, precompile
from ringmill.shm.records import PLAN

_EVERY_TOKEN = -1  # a word of a mask
_SAVING_FOR_A_TOKEN = 0.3  # what a good draft model saves, in the units of Costs


class Guess(NamedTuple):
    """The arguments of `guess`."""

    space: Workspace
    proposals: Proposals
    vocab_size: int  # of the main model


def guess(jobs: Job[Guess], piece: int, thread: int) -> None:
    """Propose the token that one row of the draft model's logits gives."""
    space, proposals, vocab_size = jobs[0]
    logit_row = space.rows[piece]
    is_adjusted = space.table.settings[logit_row.slot].adjusts_logits
    values = space.adjusted[piece] if is_adjusted else space.logits[piece]
    token, softmax, is_random = choose_token(space, logit_row, values, thread)
    if not is_random:
        softmax = softmax_of(values, 1.0, space.weights[thread])
    if 0 <= token < vocab_size:
        propose(
            proposals, logit_row.slot, token, kind_of_confidence(math.exp(logprob(softmax, values[token])))
        )


@helper
def _keep_those_worth_a_step(proposals: Proposals, costs: Costs, steps: int) -> None:
    """After that many steps, leave `is_modelled` set only for the drafts for which another would pay.

    It finds out by choosing as if each had one more proposal, of the model's average chance.
    """
    step_cost = costs.times[0].draft_model_step
    speed = choose(proposals, costs, steps * step_cost)
    slots = proposals.slots[: proposals.slot_count[0]]
    for slot in slots:
        draft = proposals.drafts[slot]
        draft.is_modelled = draft.is_modelled and draft.length == steps and draft.length < draft.room
        if draft.is_modelled:
            proposals.proposed[slot, steps].chance = chance_of_next(proposals, slot, FROM_THE_MODEL)
            draft.length += 1
    pays = choose(proposals, costs, (steps + 1) * step_cost) > speed
    for slot in slots:
        draft = proposals.drafts[slot]
        if draft.is_modelled:
            draft.is_modelled = pays and draft.chosen == draft.length
            draft.length -= 1


@helper
def _most_behind(proposals: Proposals, costs: Costs, slot: int) -> float:
    """The longest text that is worth reading for the tokens that the sequence may yet have."""
    tokens_left = proposals.table.settings[slot].max_length - proposals.drafts[slot].start
    in_a_long_step = costs.by_positions[MAX_DRAFTED_STEP] / MAX_DRAFTED_STEP
    for_a_position = costs.times[0].draft_model_step * in_a_long_step
    return float(MAX_DRAFT + _SAVING_FOR_A_TOKEN * tokens_left / for_a_position)


@compiled
def plan_first_step(
    memory: DraftMemory, proposals: Proposals, costs: Costs, plan: Records, budget: int
) -> int:
    """It takes the model up to the end of each text that nothing else has a guess for. Returns the rows."""
    release_ended(memory)
    slots = proposals.slots[: proposals.slot_count[0]]
    for slot in slots:
        proposals.drafts[slot].is_modelled = True
    _keep_those_worth_a_step(proposals, costs, 0)
    rows = 0
    for slot in slots:
        draft = proposals.drafts[slot]
        if not (draft.is_modelled and budget):
            continue
        if take_on(memory, slot, draft.start, draft.room, _most_behind(proposals, costs, slot)):
            plan_catch_up(memory, slot, draft.start, budget, plan[rows])
            budget -= plan[rows].count
            rows += 1
    return rows


@compiled
def plan_next_step(memory: DraftMemory, proposals: Proposals, costs: Costs, plan: Records, steps: int) -> int:
    """`plan` is the step that has just run, which was the last of `steps`. Returns its new number of rows."""
    for row in plan:
        cache_computed(memory, row)
    _keep_those_worth_a_step(proposals, costs, steps)
    rows = 0
    for slot in proposals.slots[: proposals.slot_count[0]]:
        draft = proposals.drafts[slot]
        if draft.is_modelled:
            plan_guess(memory, slot, draft.start + steps - 1, plan[rows])
            rows += 1
    return rows


class DraftModel:
    """A second model on the executor's threads, with a batch and logits of its own."""

    def __init__(
        self,
        config: EngineConfig,
        proposals: Proposals,
        costs: Costs,
        team: Team,
        progress: Callable[[str], None],
    ) -> None:
        assert config.draft
        draft = self._config = config.draft
        self._proposals = proposals
        self._costs = costs
        self._team = team
        self.memory = DraftMemory.create(draft, proposals.table)
        self._plan = np.zeros(MAX_POSITIONS_BESIDE_DRAFTS, PLAN)
        self._batch = Batch.create(draft, self.memory.table)
        space = self._space = _workspace(draft, proposals, config.model.vocab_size)
        self._backend = open_host_backend(draft, self._batch, space.logits, team)
        self._backend.load(Checkpoint.from_open_files(draft.folder, draft.weight_files), progress)

        self._program = Program()
        scratch = AdjustmentScratch.create(draft.threads, space.vocab_size)
        self._program.add(adjust_logits, Adjust(space, scratch), space.row_count, grain=space.grain)
        self._program.add(guess, Guess(space, proposals, config.model.vocab_size), space.row_count)
        precompile(plan_first_step, self.memory, proposals, costs, self._plan, 0)
        precompile(plan_next_step, self.memory, proposals, costs, self._plan, 0)
        precompile(observe_draft_model, costs, 0.0)

    def propose(self) -> float:
        """Returns what that has cost, in the units of Costs."""
        state = self.memory, self._proposals, self._costs
        rows = plan_first_step(*state, self._plan, self._config.max_num_batched_tokens)
        steps = 0
        while rows:
            self._run(self._plan[:rows])
            steps += 1
            rows = plan_next_step(*state, self._plan[:rows], steps)
        return steps * float(self._costs.times["draft_model_step"][0])

    def _run(self, plan: Array) -> None:
        began = time.monotonic()
        batch = self._batch
        sampled_count, _ = fill(batch, plan, self.memory.table.tokens, self._config.block_size)
        # The main model may have more rows than this one, and draw an id that the tokenizer lacks.
        np.minimum(batch.token_ids, self._config.model.vocab_size - 1, out=batch.token_ids)
        entries = batch.sampled_entries[:sampled_count]
        self._backend.forward(entries[:0], entries)
        if sampled_count:
            self._backend.logits(entries)
            list_rows(self._space, batch, entries, False)
            self._team.run(self._program)
        if batch.size[0] <= len(plan) + MAX_DRAFT:  # Catching up with a prompt is no measure of a step.
            observe_draft_model(self._costs, time.monotonic() - began)


def _workspace(draft: EngineConfig, proposals: Proposals, main_vocab_size: int) -> Workspace:
    """Its logits are as wide as either model's, since a request's biases may name any id of the main one."""
    widest = replace(draft.model, vocab_size=max(draft.model.vocab_size, main_vocab_size))
    space = Workspace.create(replace(draft, model=widest), proposals.table)
    space.logits[: draft.max_num_seqs, draft.model.vocab_size :] = -np.inf
    space.masks[:] = _EVERY_TOKEN  # It guesses without the grammar.
    return space
