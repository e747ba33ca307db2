"""All four actors over real rings in one process, run one pass of their loops at a time."""

from contextlib import ExitStack, contextmanager

import trio

from ringmill.actors.detokenizer.actor import Detokenizer
from ringmill.actors.executor.actor import Executor
from ringmill.actors.ports import Ports
from ringmill.actors.scheduler.actor import Scheduler
from ringmill.engine import Engine
from ringmill.front.actor import Front
from ringmill.inputs.settings import SettingsEncoder
from ringmill.options import EngineOptions
from ringmill.startup import load_model, open_shared_memory
from support.live import wait_for


def complete(coroutine):
    """Run a coroutine that has no need to wait."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waited")


class Rig:
    """An engine whose actors run only when a test tells them to."""

    def __init__(self, folder, options, resources):
        model = load_model(str(folder), EngineOptions.checked(options), print)
        self.segment, bells = open_shared_memory(model, resources)
        self.front = Front(Ports("front", self.segment, bells), model)
        self.engine = Engine(model, self.front)
        self.scheduler = Scheduler(Ports("scheduler", self.segment, bells))
        self.executor = Executor(Ports("executor", self.segment, bells), lambda text: None)
        self.detokenizer = Detokenizer(Ports("detokenizer", self.segment, bells))
        resources.callback(self.executor.team.close)
        resources.callback(self.executor._matchers.close)
        self.table = self.front.ports.table
        self.totals = self.front.ports.counters.totals[0]
        self.turns = {
            "scheduler": lambda: complete(self.scheduler.run_once()),
            "executor": lambda: complete(self.executor.run_once()),
            "detokenizer": lambda: complete(self.detokenizer.run_once()),
            "front": self.front.run_once,
        }

    def submit(self, prompts, params, **how):
        request = (
            trio.run(lambda: self.engine.prepare(prompts, params, **how))
            if SettingsEncoder.takes_long(params)
            else complete(self.engine.prepare(prompts, params, **how))
        )
        self.front.submit(request)
        return request

    def submit_pooling(self, task, texts, **options):
        request = trio.run(self.engine.prepare_pooling, task, texts, "texts", options)
        self.front.submit(request)
        return request

    def pool(self, task, texts, **options):
        request = self.submit_pooling(task, texts, **options)
        self.run_dry()
        assert request.done
        return request.vectors()

    def step(self, count=1):
        for _ in range(count):
            busy = [turn() for turn in self.turns.values()]
        return any(busy)

    def run_dry(self):
        for _ in range(20_000):
            if not self.step() and not self.step():
                return
        raise AssertionError("the engine never came to rest")

    def step_until(self, condition):
        """For what needs a grammar, which is compiled by another process while the actors are at rest."""
        wait_for(lambda: self.run_dry() or condition())

    def generate(self, prompts, params):
        request = self.submit(prompts, params)
        if request.settings.grammar:
            self.step_until(lambda: request.done)
        self.run_dry()
        assert request.done
        assert request.error is None
        return [request.result(number) for number in range(len(prompts))]


@contextmanager
def open_rig(folder, **options):
    defaults = {
        "device": "cpu",
        "kv_cache_memory_bytes": "64MiB",
        "threads": 1,  # pytest's workers fill the cores, so a second thread would mostly wait.
        "seed": 0,  # A tiny vocabulary draws EOS often enough to fail an unseeded test now and then.
    }
    with ExitStack() as resources:
        yield Rig(folder, defaults | options, resources)
