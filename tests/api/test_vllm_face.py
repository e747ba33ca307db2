"""ringmill.vllm, used as scripts use vLLM."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from ringmill import RequestError
from ringmill.vllm import LLM, BeamSearchParams, EngineArgs, LLMEngine, SamplingParams, TokensPrompt
from ringmill.vllm.lora.request import LoRARequest
from ringmill.vllm.sampling_params import StructuredOutputsParams
from ringmill.vllm.utils.argparse_utils import FlexibleArgumentParser
from support import oracle
from support.adapters import merged, save_adapter

pytestmark = pytest.mark.slow

(IDS,) = oracle.random_prompts([9])
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def face(tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=tiny)
    defaults = json.dumps({"temperature": 0.5, "max_new_tokens": 40})
    flags = ["--enable-lora", "--max_loras", "1", "-tp", "1", "--override-generation-config", defaults]
    face = LLM(**vars(parser.parse_args(flags)), dtype=torch.float32)
    with face.native:
        yield face


def test_prompts_of_every_form_give_lists_and_dicts_that_equal_transformers(face, tiny):
    params = face.get_default_sampling_params()
    assert (params.temperature, params.max_tokens) == (0.5, 40)
    params.max_tokens = 3
    params.logprobs = params.prompt_logprobs = 2
    params.ignore_eos = True
    text = "the miller grinds"
    results = face.generate([text, {"prompt": text}, TokensPrompt(prompt_token_ids=IDS), IDS], params)
    assert [result.prompt for result in results] == [text, text, None, None]
    assert results[0].prompt_token_ids == face.get_tokenizer().encode(text)
    assert "logprobs" not in vars(results[0].outputs[0])
    for result in pickle.loads(pickle.dumps(results)):
        (output,) = result.outputs
        ids = result.prompt_token_ids + output.token_ids
        expected = oracle.logits(tiny, ids).log_softmax(-1).numpy()
        first, *positions = result.prompt_logprobs + output.logprobs
        assert first is None
        for token, row, position in zip(ids[1:], expected[:-1], positions, strict=True):
            order = np.argsort(-row).tolist()
            assert list(position) == list(dict.fromkeys([token, *order[:2]]))
            for each, entry in position.items():
                assert (entry.logprob, entry.rank) == (
                    pytest.approx(row[each], abs=1e-3),
                    1 + order.index(each),
                )
        assert output.cumulative_logprob == pytest.approx(
            expected[range(len(ids) - 4, len(ids) - 1), ids[-3:]].sum(), abs=1e-3
        )
    (long,) = face.generate({"prompt_token_ids": IDS}, SamplingParams(max_tokens=99, ignore_eos=True))
    assert (len(long.outputs[0].token_ids), long.outputs[0].cumulative_logprob) == (40, None)


def test_chat_renders_as_transformers_does_and_takes_a_structure(face):
    conversation = [{"role": "user", "content": "the wheel"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["grain", "river"]))
    for template in (None, "{{ messages[0].content }}!"):
        results = face.chat([conversation] * 2, params, use_tqdm=False, chat_template=template)
        rendered = face.get_tokenizer().apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=True, chat_template=template
        )
        assert [result.prompt for result in results] == [rendered] * 2
        assert {result.outputs[0].text for result in results} <= {"grain", "river"}


def test_beams_begin_with_their_prompt_and_equal_transformers(face, tiny):
    (found,) = face.beam_search([{"prompt_token_ids": IDS}], BeamSearchParams(3, 4, ignore_eos=True))
    expected = oracle.generate(
        tiny, IDS, max_new_tokens=4, num_beams=3, num_return_sequences=3, eos_token_id=None
    )
    assert [beam.tokens for beam in found.sequences] == expected.tolist()
    best = found.sequences[0]
    assert best.text == face.get_tokenizer().decode(best.tokens, skip_special_tokens=True)
    logprobs = oracle.next_logprobs(tiny, IDS, best.tokens[-4:])[range(4), best.tokens[-4:]]
    assert best.cum_logprob == pytest.approx(logprobs.sum(), abs=1e-3)


def test_lora_requests_load_their_adapters_and_outlast_sleep(face, tiny, tmp_path):
    folders = [save_adapter(tiny, tmp_path / str(seed), seed, lora_alpha=40) for seed in (1, 2)]
    # A trainer often gives each version the same name and a new id.
    loras = [LoRARequest("policy", number, str(folder)) for number, folder in enumerate(folders, 1)] + [None]
    models = [*(merged(tiny, folder) for folder in folders), oracle.reference(tiny)]
    expected = [
        model.generate(torch.tensor([IDS]), max_new_tokens=4, eos_token_id=None)[0, -4:].tolist()
        for model in models
    ]
    assert len(set(map(tuple, expected))) == 3
    results = face.generate([IDS] * 3, SamplingParams(**GREEDY), lora_request=loras)
    assert [result.outputs[0].token_ids for result in results] == expected

    face.sleep(level=2)
    face.wake_up(tags=["weights"])
    engine = LLMEngine(face)
    for number, lora in enumerate(loras):
        engine.add_request(str(number), IDS, SamplingParams(**GREEDY), lora_request=lora)
    finished = {}
    while engine.has_unfinished_requests():
        finished |= {result.request_id: result.outputs[0].token_ids for result in engine.step()}
    assert finished == dict(zip("012", expected, strict=True))

    shutil.copytree(folders[1], folders[0], dirs_exist_ok=True)
    for lora, tokens in zip(
        (loras[0], replace(loras[0], load_inplace=True), loras[0]), (0, 1, 1), strict=True
    ):
        (result,) = face.generate(IDS, SamplingParams(**GREEDY), lora_request=lora)
        assert result.outputs[0].token_ids == expected[tokens]

    for number in range(3, 25):
        face.generate(
            IDS, SamplingParams(max_tokens=1), lora_request=LoRARequest("policy", number, str(folders[0]))
        )
    assert len(face.native.adapters) == 17


def test_what_it_lacks_is_refused_by_name(face):
    for call, name in [
        (lambda: SamplingParams(logits_processors=[print]), "logits_processors"),
        (lambda: SamplingParams(top_p=2), "top_p"),
        (lambda: face.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda: face.generate({}), "needs prompt"),
        (lambda: face.generate(["a", "b"], [SamplingParams()]), "sampling_params has 1"),
        (lambda: face.generate("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda: face.embed(["a"]), "cannot embed"),
    ]:
        with pytest.raises(RequestError, match=name):
            call()
