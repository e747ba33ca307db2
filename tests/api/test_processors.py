"""Custom logits processors: what they see, what they change, and how they fail."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import ringmill
from ringmill import RequestError, SamplingParams, StartupError
from ringmill.actors.plugins import resolve_processors
from support import oracle, plugins
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([12])


class Lower(plugins.Keyed):
    """Takes 1 from a token's logit. Unlike a ban, it shows if it is applied twice."""

    key = "lower"

    def change(self, row, token, history, generated):
        row[token] -= 1


def greedy(**args):
    return SamplingParams(temperature=0, ignore_eos=True, extra_args=args)


def test_a_processor_changes_only_the_requests_that_use_it(llm, tiny):
    plain = oracle.greedy(tiny, PROMPT, 16)
    banned, untouched = llm.generate([PROMPT] * 2, [greedy(ban=plain[:2]), greedy()])
    assert banned.outputs[0].token_ids.tolist() == oracle.greedy(tiny, PROMPT, 16, suppress_tokens=plain[:2])
    assert untouched.outputs[0].token_ids.tolist() == plain


@pytest.mark.parametrize(
    ("ban", "message"), [([10**6], "Ban failed: IndexError"), (list(range(403)), "No token is possible")]
)
def test_a_failing_processor_fails_only_its_own_request(tiny, ban, message):
    expected = oracle.greedy(tiny, PROMPT, 16)
    harmless = {"ban": [5]}
    with open_rig(tiny, logits_processors=(plugins.Ban,)) as rig:
        before, bad, after, diverted, plain = (
            rig.submit([PROMPT], greedy(**args))
            for args in (harmless, {"ban": ban}, harmless, {"ban": expected[:1]}, {})
        )
        rig.run_dry()
        assert rig.totals["blocks_used"] == 0
    assert message in str(bad.error)
    for request in (before, after, plain):
        assert request.result(0).outputs[0].token_ids.tolist() == expected
    without_the_first = oracle.greedy(tiny, PROMPT, 16, suppress_tokens=expected[:1])
    assert diverted.result(0).outputs[0].token_ids.tolist() == without_the_first


def test_a_processor_is_applied_once_in_a_step_where_another_fails(tiny):
    (first,) = oracle.greedy(tiny, PROMPT, 1)
    params = replace(greedy(lower=first), max_tokens=1, logprobs=2, logprobs_mode="processed_logprobs")
    with open_rig(tiny, logits_processors=(Lower, plugins.Ban)) as rig:
        good = rig.submit([PROMPT], params)
        bad = rig.submit([PROMPT], greedy(ban=[10**6]))
        rig.run_dry()
    assert "Ban failed" in str(bad.error)
    logits = oracle.logits(tiny, PROMPT)[-1].clone()
    logits[first] -= 1
    expected = logits.log_softmax(-1).topk(2).values.tolist()
    assert good.result(0).outputs[0].logprobs.top_logprobs[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_validate_refuses_a_request_before_it_runs(llm):
    with ThreadPoolExecutor() as threads, pytest.raises(RequestError, match="ban takes ids"):
        threads.submit(llm.generate, PROMPT, greedy(ban="words")).result()


def test_a_processor_sees_real_ids_under_overlap_forks_and_preemption(tiny, tmp_path):
    params = SamplingParams(
        n=4, seed=0, max_tokens=40, ignore_eos=True, extra_args={"record": str(tmp_path / "seen")}
    )
    with open_rig(tiny, logits_processors=[plugins.Record], kv_cache_memory_bytes=8 * 16 * 384) as rig:
        (result,) = rig.generate([PROMPT], params)
        assert rig.totals["preemptions"] > 0
    expected = [PROMPT + output.token_ids[:step].tolist() for output in result.outputs for step in range(40)]
    assert sorted(map(json.loads, (tmp_path / "seen").read_text().splitlines())) == sorted(expected)


def test_names_classes_and_entry_points_resolve_alike(tmp_path, monkeypatch):
    expected = {"support.plugins:Ban": plugins.Ban}
    assert (
        resolve_processors(["support.plugins:Ban"])
        == resolve_processors((plugins.Ban, plugins.Ban))
        == expected
    )
    (package := tmp_path / "banner-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: banner\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[ringmill.logits_processors]\nban = support.plugins:Ban\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert resolve_processors([]) == resolve_processors(["ban"]) == expected


def test_a_bad_processor_stops_the_start(tiny):
    class Local(ringmill.LogitsProcessor):
        """The executor cannot import a class that is defined in a function."""

    for given, message in [
        ("nowhere:Ban", "nowhere:Ban cannot be loaded"),
        ("support.plugins:Bun", "support.plugins:Bun cannot be loaded"),
        ("json:JSONDecoder", "not a subclass"),
        (Local, "cannot import .*Local"),
    ]:
        with pytest.raises(StartupError, match=message):
            ringmill.LLM(tiny, logits_processors=[given])
