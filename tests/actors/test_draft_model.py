"""A second model as the drafter: what it proposes, what it remembers, and what is refused."""

import logging
from contextlib import ExitStack

import pytest

from ringmill import EngineOptions, SamplingParams, StartupError
from ringmill.actors.blocks import FREE, IDLE
from ringmill.flags import read_options
from ringmill.startup import load_model
from ringmill.tools.flags import split_engine_flags
from support import oracle
from support.checkpoints import byte_fallback_tokenizer, save_checkpoint
from support.drafters import free_drafts, no_look_up
from support.live import fingerprint
from support.rig import open_rig

SAMPLED = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 2}


def positions_run(draft_model, monkeypatch):
    """A list that will have how many positions each of the draft model's steps has."""
    counts = []
    run = draft_model._run
    monkeypatch.setattr(draft_model, "_run", lambda plan: (counts.append(plan["count"].sum()), run(plan)))
    return counts


@pytest.mark.parametrize("variant", ["llama", "qwen3.5", "mistral"])
def test_a_model_that_drafts_for_itself_is_never_wrong(checkpoint, variant, monkeypatch):
    """That takes the same random numbers and penalties, and keys and states that are exactly right."""
    folder = checkpoint(variant)
    prompts = oracle.random_prompts([70, 9])
    params = SamplingParams(**SAMPLED, n=2, top_p=0.9, repetition_penalty=1.2)
    with (
        open_rig(folder, draft_model=folder, block_size=4, max_num_batched_tokens=48) as rig,
        free_drafts(rig),
        no_look_up(),
    ):
        results = rig.generate(prompts, params)
        counts = positions_run(rig.executor.speculator.draft_model, monkeypatch)
        rig.generate([[*prompts[0], *results[0].outputs[0].token_ids.tolist()]], SamplingParams(**SAMPLED))
        assert rig.totals["tokens_accepted"] == rig.totals["tokens_drafted"] > 100
        # The next turn's 111 tokens were mostly in its prefix cache. A state is kept only for the prompt.
        assert sum(counts[:2]) < (64 if variant == "qwen3.5" else 24)


@pytest.mark.parametrize(("variant", "rows"), [("lfm2", 398), ("llama", 500)])
def test_another_family_with_other_rows_and_little_memory_changes_no_bit(tiny, tmp_path, variant, rows):
    draft = save_checkpoint(
        tmp_path, variant, vocab_size=rows, max_position_embeddings=80, num_hidden_layers=3
    )
    prompts = oracle.random_prompts([50, 9, 30, 20])
    params = SamplingParams(**SAMPLED, logit_bias={402: 8.0})
    with ExitStack() as stack:
        plain = stack.enter_context(open_rig(tiny, speculation="off"))
        rig = stack.enter_context(
            open_rig(tiny, draft_model=draft, block_size=4, kv_cache_memory_bytes=80_000)
        )
        stack.enter_context(free_drafts(rig))
        expected = plain.generate(prompts, params)
        for _ in range(2):
            assert list(map(fingerprint, rig.generate(prompts, params))) == list(map(fingerprint, expected))
        assert rig.totals["tokens_drafted"] > rig.totals["tokens_accepted"] > 0

        rig.generate([[5]], SamplingParams(**SAMPLED))
        memory = rig.executor.speculator.draft_model.memory
        (holder,) = memory.holders[memory.holders["ticket"] > 0]
        assert memory.pool.counts[[FREE, IDLE]].sum() + holder["held"] == len(memory.pool.free)


def test_it_reads_no_long_prompt_for_a_short_reply_and_lets_go_of_a_text_that_outgrows_it(
    tiny, tmp_path, monkeypatch
):
    draft = save_checkpoint(tmp_path, max_position_embeddings=400)
    (prompt,) = oracle.random_prompts([370])
    with open_rig(tiny, draft_model=draft) as rig, no_look_up():
        draft_model = rig.executor.speculator.draft_model
        counts = positions_run(draft_model, monkeypatch)
        rig.generate([prompt], SamplingParams(max_tokens=6, ignore_eos=True))
        assert counts == []
        with free_drafts(rig):
            rig.generate([prompt], SamplingParams(max_tokens=60, ignore_eos=True))
        assert counts[0] == 371
        assert not draft_model.memory.holders["ticket"].any()


def test_a_draft_model_without_a_tokenizer_needs_the_option(tiny, tmp_path):
    (save_checkpoint(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="--tokenizer"):
        load_model(str(tiny), EngineOptions(draft_model=str(tmp_path)), print)
    assert load_model(
        str(tiny), EngineOptions(draft_model=str(tmp_path), tokenizer=str(tiny)), print
    ).config.draft


def test_a_draft_model_with_another_tokenizer_is_refused_by_name(tiny, tmp_path):
    draft = save_checkpoint(tmp_path, tokenizer=byte_fallback_tokenizer())
    with pytest.raises(StartupError, match=f"draft model {draft} has another tokenizer.*id 3 is"):
        load_model(str(tiny), EngineOptions(draft_model=str(draft)), print)


def options_of(*flags):
    return EngineOptions.checked(split_engine_flags(list(flags))[0])


def test_the_false_that_yaml_makes_of_off_is_understood():
    assert read_options({"speculation": False}) == {"speculation": "off"}


def test_vllms_speculative_config_maps_onto_the_options(caplog):
    assert options_of("--speculative-config", '{"method": "ngram"}') == EngineOptions(speculation="auto")
    config = {"model": "a/b", "num_speculative_tokens": 5}
    with caplog.at_level(logging.WARNING):
        assert EngineOptions.checked({"speculative_config": config}) == EngineOptions(draft_model="a/b")
    assert "num_speculative_tokens" in caplog.text
    assert config == {"model": "a/b", "num_speculative_tokens": 5}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speculative-config", '{"method": "eagle3", "model": "a/b"}'], "the method 'eagle3'"),
        (["--speculative-config", "[1]"], "must be a JSON object"),
        (["--speculative-config", "{}"], 'needs a "model"'),
        (["--speculative-config", '{"model": 1}'], "must be a name or a path"),
        (["--speculative-config", '{"model": "ngram"}', "--speculation", "off"], "contradicts --speculation"),
        (["--draft-model", "a/b", "--speculation", "off"], "no use with --speculation off"),
        (["--speculation", "on"], "It can be auto, off"),
    ],
)
def test_bad_options_are_refused_by_name(flags, message):
    with pytest.raises(StartupError, match=message):
        options_of(*flags)
