"""The executor's hold on speculation: it adds drafts to each plan, and learns from each step."""

import time
from collections.abc import Callable

import numpy as np

from ringmill.actors.executor.batch import Batch, list_accepted
from ringmill.actors.executor.matchers import Matchers
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.runner import Runner
from ringmill.actors.executor.speculation.choice import write_drafts
from ringmill.actors.executor.speculation.costs import Costs, observe_step
from ringmill.actors.executor.speculation.draft_model import DraftModel
from ringmill.actors.executor.speculation.look_up import look_up
from ringmill.actors.executor.speculation.proposals import Proposals, begin_step, end_step, propose_forced
from ringmill.actors.executor.speculation.waiting import is_worth_waiting
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array
from ringmill.shm.compiled import precompile
from ringmill.shm.records import PLAN, RESULT


class Speculator:
    """It asks the surest drafter first: the grammar, then a good match, the draft model, and any match."""

    def __init__(self, ports: Ports, batch: Batch, runner: Runner, matchers: Matchers) -> None:
        self._config = ports.config
        self._batch = batch
        self._runner = runner
        self._matchers = matchers
        self.proposals = Proposals.create(ports.config, ports.table)
        # On the other backends the last bits depend on a step's size, so the clock must not decide it.
        self.costs = Costs.create(is_learning=ports.config.backend == "cpu")
        self.draft_model: DraftModel | None = None
        # Whether the next step is to be launched only once this one has been collected. See waiting.py.
        self.waits_for_tokens = runner.depth == 1
        self._step_began = 0.0
        self._compile()

    def load_draft_model(self, team: Team, progress: Callable[[str], None]) -> None:
        if self._config.draft:
            self.draft_model = DraftModel(self._config, self.proposals, self.costs, team, progress)

    def add_drafts(self, plan: Array) -> None:
        """Give each row of the plan its true start and its `drafts`, whose tokens go in the table."""
        has_tokens = self.waits_for_tokens
        has_room = begin_step(self.proposals, plan, has_tokens) > 0
        if has_room and has_tokens:
            self._draft(plan)
        if self._runner.depth > 1:
            # A step with drafts decides where the next one starts, and a draft model always has a guess.
            must_wait = self.draft_model is not None or bool(plan["drafts"].any())
            self.waits_for_tokens = has_room and (must_wait or is_worth_waiting(self.proposals))

    def finish_step(self, plan: Array, results: Array) -> None:
        """`results` begin with the plan's RESULT records."""
        batch = self._batch
        end_step(self.proposals.drafts, plan, results)
        if self._config.states and batch.tentative.size[0]:
            list_accepted(batch.tentative, plan, results, self._config.block_size)
            self._runner.accept()
        if self.proposals.slot_count[0] and self.proposals.positions[0] == len(plan):
            observe_step(self.costs, len(plan), int(batch.size[0]), time.monotonic() - self._step_began)

    def _draft(self, plan: Array) -> None:
        proposals = self.proposals
        if self._matchers.has_grammars():
            self._propose_forced()
        spent = 0.0
        if self.draft_model:
            look_up(proposals, True)
            spent = self.draft_model.propose()
        look_up(proposals, False)
        write_drafts(proposals, self.costs, spent, plan)
        self._step_began = time.monotonic()

    def _propose_forced(self) -> None:
        proposals = self.proposals
        slots = proposals.slots[: proposals.slot_count[0]]
        for slot, tokens in self._matchers.forced_tokens(slots, proposals.drafts["start"][slots]):
            propose_forced(proposals, slot, np.array(tokens, np.int32), self._config.model.vocab_size)

    def _compile(self) -> None:
        plan = np.zeros(0, PLAN)
        results = np.zeros(0, RESULT)
        precompile(begin_step, self.proposals, plan, False)
        precompile(propose_forced, self.proposals, 0, self.proposals.slots, 0)
        precompile(look_up, self.proposals, False)
        precompile(write_drafts, self.proposals, self.costs, 0.0, plan)
        precompile(end_step, self.proposals.drafts, plan, results)
        precompile(list_accepted, self._batch.tentative, plan, results, 0)
        precompile(observe_step, self.costs, 0, 0, 0.0)
        if self._runner.depth > 1:
            precompile(is_worth_waiting, self.proposals)
