"""Whatever a grammar makes llguidance do, it costs only the request that brought it."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher, LLTokenizer

import ringmill
from ringmill import RequestError, SamplingParams
from ringmill.actors.executor.grammars.budget import MaskBudget, free_seconds_a_mask, spare_after
from ringmill.actors.grammars import GrammarLimits
from ringmill.shm.counters import ACTORS
from support import grammars
from support.checkpoints import EOS
from support.live import ENVIRONMENT, fingerprint, is_gone, until, wait_for
from support.rig import open_rig

LIMITS = {"grammar_timeout": 1, "max_grammar_memory_mib": 512, "mask_budget_ms": 50}
PLAIN = {"regex": "([a-f][0-9]){20}"}


def params(structure, **fields):
    return SamplingParams(**{"seed": 0, "max_tokens": 50, "structured_outputs": structure} | fields)


def launchers(parent):
    """The processes that fork the grammars' own, among the children of an executor's process."""
    children = [child for child in psutil.Process(parent).children() if not is_gone(child.pid)]
    return [child for child in children if child.cmdline()[-1:] == ["ringmill.actors.executor.grammars"]]


def keepers():
    """A process for each grammar that the newest rig has."""
    return {keeper.pid for launcher in launchers(os.getpid())[-1:] for keeper in launcher.children()}


def finish(rig, *requests):
    rig.step_until(lambda: all(request.done for request in requests))
    rig.run_dry()


@pytest.fixture(scope="module")
def rig(tiny):
    with open_rig(tiny, threads=2, **LIMITS) as rig:
        yield rig


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (grammars.chain_of_references(30_000), "overflows llguidance's stack"),
        (grammars.endless_to_compile(), "--grammar-timeout|--max-grammar-memory-mib"),
        ({"grammar": "root ::= " + '"a" ' * 3_000_000}, "--grammar-timeout|--max-grammar-memory-mib"),
    ],
)
def test_a_grammar_that_cannot_be_compiled_is_refused_and_not_tried_again(rig, structure, message):
    request = rig.submit([[5]], params(structure))
    finish(rig, request)
    with pytest.raises(RequestError, match=message):
        raise request.error

    (launcher,) = launchers(os.getpid())
    spent = launcher.cpu_times().children_user
    again = rig.submit([[5]], params(structure))
    finish(rig, again)
    assert (str(again.error), launcher.cpu_times().children_user) == (str(request.error), spent)


def test_slow_grammars_hold_up_no_quick_one_and_end_when_their_callers_leave(tiny):
    with open_rig(tiny, threads=2, grammar_timeout=1000, max_grammar_memory_mib=2048) as rig:
        slow = [rig.submit([[5]], params(grammars.endless_to_compile(number))) for number in range(6)]
        twin = rig.submit([[5]], params(grammars.endless_to_compile(0)))
        assert rig.generate([[5]], params({"regex": "ab"}))[0].outputs[0].text == "ab"
        assert rig.front.slots.is_empty(), "their texts must not keep the arena from other requests"
        for request in slow:
            assert not request.done
            rig.front.abort(request)
        rig.step_until(lambda: len(keepers()) == 2)
        assert not twin.done
        rig.front.abort(twin)
        rig.step_until(lambda: len(keepers()) == 1)


def test_grammars_take_turns_at_a_bounded_number_of_processes_with_bounded_memory(tiny):
    with open_rig(tiny, threads=2, max_grammars=2, max_grammar_memory_mib=32, grammar_timeout=1000) as rig:
        greedy = rig.submit([[5]], params(grammars.endless_to_compile()))
        requests = [rig.submit([[5]], params({"regex": f"{number}"})) for number in range(8)]
        counts = []
        rig.step_until(lambda: counts.append(len(keepers())) or all(r.done for r in [greedy, *requests]))
        assert max(counts) == 2
        assert [request.result(0).outputs[0].text for request in requests] == list("01234567")
        assert "32 MiB of memory. Simplify it, or raise --max-grammar-memory-mib" in str(greedy.error)


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (grammars.ENDLESS_AFTER_X, "--mask-budget-ms"),
        (grammars.SPOILED_AFTER_X, "lexer error"),
    ],
    ids=["endless", "spoiled"],
)
def test_a_bad_branch_fails_only_the_request_that_takes_it(rig, tokenizer, structure, message, beams):
    def taking(letter):
        bias = {tokenizer.token_to_id(letter): 100}
        return params(structure, n=3, use_beam_search=beams, logit_bias=bias, logprobs=1)

    (expected,) = rig.generate([[5]], taking("y"))
    before, offender, after = (rig.submit([[5]], taking(letter)) for letter in "yxy")
    finish(rig, before, offender, after)
    with pytest.raises(RequestError, match=message):
        raise offender.error
    assert fingerprint(before.result(0)) == fingerprint(after.result(0)) == fingerprint(expected)


@pytest.mark.parametrize(("requests", "n"), [(1, 24), (6, 4)])
def test_slow_masks_fail_their_own_requests_however_they_are_spread(tiny, requests, n):
    with open_rig(tiny, threads=2, mask_budget_ms=5) as rig:
        (expected,) = rig.generate([[5]], params(PLAIN))
        ambiguous = params(grammars.AMBIGUOUS, n=n, min_tokens=400, max_tokens=400)
        slow = [rig.submit([[5]], ambiguous) for _ in range(requests)]
        neighbour = rig.submit([[5]], params(PLAIN))
        finish(rig, neighbour, *slow)
    assert fingerprint(neighbour.result(0)) == fingerprint(expected)
    assert sum("--mask-budget-ms" in str(request.error) for request in slow) > requests / 2


@pytest.mark.parametrize(
    "structure",
    [
        {"json": {"type": "array", "items": {"type": "string"}, "minItems": 9}},
        {"regex": r"(\w+\s){30}"},
        {"grammar": 'start: (WORD " ")+ "."\nWORD: /[a-z]+/'},
        {"grammar": 'root ::= "[" item ("," item)* "]"\nitem ::= root | "\\"" [^"]* "\\""'},
    ],
)
def test_ordinary_grammars_may_have_a_thousand_sequences(rig, structure):
    (result,) = rig.generate([[5]], params(structure, n=1000, max_tokens=8))
    assert len(result.outputs) == 1000


def test_the_free_time_of_a_step_does_not_grow_with_its_masks():
    limits = GrammarLimits(1, 1, 1, ordinary_mask_seconds=0.027, most_free_seconds=6, slow_mask_seconds=0.1)
    assert free_seconds_a_mask(limits, 10, model_seconds=0) == 0.027
    totals = [1000 * free_seconds_a_mask(limits, 1000, model_seconds) for model_seconds in (0, 1, 100)]
    assert totals == pytest.approx([0.5, 2, 6])


def test_many_masks_that_would_each_be_free_fail_together(tiny, monkeypatch):
    monkeypatch.setattr(ringmill.startup, "_ORDINARY_MASK_SECONDS", 10)  # as if the vocabulary were huge
    with open_rig(tiny, threads=2, mask_budget_ms=5) as rig:
        request = rig.submit([[5]], params(grammars.AMBIGUOUS, n=24, min_tokens=400, max_tokens=400))
        finish(rig, request)
    assert "--mask-budget-ms" in str(request.error)


def test_unused_grammars_are_kept_only_while_they_fit_in_the_memory_of_one(tiny):
    def heavy(number):
        return params({"regex": "[01][01](y|x" + "(a|b)*" * (30_000 + number) + "c)"}, max_tokens=1)

    with open_rig(tiny, threads=2, max_grammar_memory_mib=150) as rig:
        for number in range(8):
            rig.generate([[5]], heavy(number))
        rig.step_until(lambda: len(keepers()) < 8)
        assert keepers()


def test_those_that_overrun_share_one_allowance_and_the_worst_fail_first():
    budget = MaskBudget(0.1)
    assert not any(budget.charge({1: 0.09, 2: -0.001}) for _ in range(1000))
    assert not budget.charge({1: 0.9, 2: 0.05}), "one slow step is forgiven"
    assert budget.charge({1: 0.5, 2: 0.05}) == [1]
    assert not MaskBudget(0.1).charge(dict.fromkeys(range(500), 0.01)), "many grammars may start at once"

    budget = MaskBudget(0.1)
    overruns = dict.fromkeys(range(500), 0.02)
    for _ in range(500):
        for request in budget.charge(overruns):
            del overruns[request]
    assert len(overruns) == 5

    spares = [1.0]
    for _ in range(99):
        spares.append(spare_after(spares[-1], overrun=spares[-1]))
    assert sum(spares) < 5, "a hundred requests that hang do not get a second each"


def test_masks_are_those_of_the_tokenizer_file_as_it_was_at_the_start(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    reference = LLTokenizer(str(tiny / "tokenizer.json"), eos_token=EOS)
    # llguidance's own reading takes <think> for a special token, so the regex leaves no room for that one.
    regex = "the wheel[a-z ]{3}an added token[^<]{20}"
    with open_rig(folder, max_logprobs=-1) as rig:
        (folder / "tokenizer.json").unlink()
        asked = params({"regex": regex}, logprobs=-1, logprobs_mode="processed_logprobs")
        (output,) = rig.generate([[5]], asked)[0].outputs
    matcher = LLMatcher(reference, LLMatcher.grammar_from_regex(regex))
    logprobs = output.logprobs
    for token, ids, values in zip(output.token_ids, logprobs.column_ids, logprobs.column_values, strict=True):
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        assert sorted(ids[1:][values[1:] > -np.inf]) == allowed.tolist()
        matcher.consume_token(token)


@pytest.mark.parametrize(
    ("generations", "cause"),
    [([2], signal.SIGKILL), ([2], signal.SIGABRT), ([1, 2], signal.SIGKILL), ([0, 1, 2], signal.SIGKILL)],
    ids=["follower", "follower between orders", "keeper", "launcher"],
)
def test_a_request_outlives_its_grammars_processes(rig, generations, cause):
    (expected,) = rig.generate([[5]], params(PLAIN, n=2))
    request = rig.submit([[5]], params(PLAIN, n=2))
    rig.step(10)
    assert not request.done
    family = [launchers(os.getpid())]
    for _ in range(2):
        family.append([child for parent in family[-1] for child in parent.children()])
    victims = [process.pid for generation in generations for process in family[generation]]
    for pid in victims:
        os.kill(pid, cause)
    wait_for(lambda: all(map(is_gone, victims)))
    finish(rig, request)
    assert fingerprint(request.result(0)) == fingerprint(expected)


async def test_grammars_processes_start_with_the_first_grammar_and_end_with_the_engine(tiny):
    async with ringmill.open_engine(tiny) as engine:
        executor = psutil.Process(int(engine.front.ports.counters.actors["pid"][ACTORS.index("executor")]))
        await engine.generate("the")
        assert not executor.children()
        await engine.generate("the", params(PLAIN))
        with engine.running(await engine.prepare(["the"], params(grammars.endless_to_compile()))):
            # They are the launcher, the first grammar's keeper and follower, and the keeper of the second.
            await until(lambda: len(executor.children(recursive=True)) == 4)
            family = executor.children(recursive=True)
            for process in family[1:]:
                process.suspend()  # Otherwise its own limits would end it.
            assert "llguidance" not in str(executor.memory_maps())
    wait_for(lambda: all(is_gone(process.pid) for process in family))


# Orphans come to a subreaper as they do to the first process of a container.
SLEEPS_WITH_NO_INIT = """
import ctypes, sys, psutil, ringmill
from support.live import wait_for
PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
with ringmill.LLM(sys.argv[1]) as llm:
    llm.generate("the", ringmill.SamplingParams(structured_outputs={"regex": "ab"}), progress=False)
    family = [each for actor in psutil.Process().children() for each in actor.children(recursive=True)]
    assert len(family) == 3
    llm.sleep()
    wait_for(lambda: not any(psutil.pid_exists(process.pid) for process in family), 30)
"""


@pytest.mark.slow
def test_grammars_leave_no_zombies_in_a_container_with_no_init(tiny):
    subprocess.run(
        [sys.executable, "-c", SLEEPS_WITH_NO_INIT, tiny], check=True, env=ENVIRONMENT, timeout=300
    )
