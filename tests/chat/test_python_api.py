"""A chat's `message` in Python, with a model whose markers are special tokens."""

import asyncio
import re

import pytest
from tokenizers import AddedToken

import ringmill
from ringmill import SamplingParams
from support import checkpoints, plugins
from support.chats import ASKED, calls_in, tool
from support.templates import BY_DIALECT

MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
SAID = (
    '<|channel>thought\nHm\n<channel|><|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|><|tool_response>'
)
TEXT = "thought\nHm\ncall:tide{port:Brest}"


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens([AddedToken("<table>", special=False)])
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vocabulary):
    path = tmp_path_factory.mktemp("markers")
    return checkpoints.save_checkpoint(path, tokenizer=vocabulary, template=BY_DIALECT["gemma4"])


@pytest.fixture(scope="module")
def llm(folder):
    with ringmill.LLM(folder, logits_processors=[plugins.Wish]) as llm:
        yield llm


def wishing(vocabulary, text, **fields):
    return SamplingParams(max_tokens=None, extra_args={"wish": vocabulary.encode(text).ids}, **fields)


@pytest.mark.parametrize("fields", [{"n": 2}, {"n": 2, "use_beam_search": True, "early_stopping": True}])
def test_a_message_can_be_appended_and_the_text_has_no_special_tokens(llm, vocabulary, fields):
    first, second = llm.chat([ASKED, ASKED], wishing(vocabulary, SAID, **fields), tools=[tool(strict=True)])
    for output in (first.outputs[0], second.outputs[0]):
        assert output.text == TEXT
        assert (output.message["reasoning"], output.message["content"]) == ("Hm", None)
        assert calls_in(output.message) == [("tide", {"port": "Brest"})]
    (again,) = llm.chat([*ASKED, first.outputs[0].message], SamplingParams(max_tokens=1), tools=[tool()])
    prompt = vocabulary.decode(again.prompt_token_ids.tolist(), skip_special_tokens=False)
    assert SAID.removesuffix("<|tool_response>") in prompt
    assert llm.generate("the")[0].outputs[0].message is None


def test_special_tokens_other_than_markers_stay_out_of_a_message(llm, vocabulary):
    (result,) = llm.chat(ASKED, wishing(vocabulary, "<|channel>thought\nHm<channel|>a<|im_start|>b<unk>c"))
    assert result.outputs[0].message == {"role": "assistant", "content": "abc", "reasoning": "Hm"}


@pytest.mark.slow
def test_a_streams_chunks_add_up_to_its_message(folder, vocabulary):
    async def main():
        async with ringmill.aio.open_engine(
            folder, logits_processors=[plugins.Wish, plugins.Dawdle]
        ) as engine:
            params = SamplingParams(
                max_tokens=99, extra_args={"wish": vocabulary.encode(SAID).ids, "dawdle": 0.005}
            )
            async with engine.stream_chat(ASKED, params, tools=[tool()]) as stream:
                return [chunk async for chunk in stream], stream.result().outputs[0]

    chunks, whole = asyncio.run(main())
    assert "".join(chunk.text for chunk in chunks) == whole.text == TEXT
    pieces = [piece for chunk in chunks for piece in chunk.message.get("tool_calls", ())]
    (call,) = whole.message["tool_calls"]
    assert pieces[0]["id"] == call["id"]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == call["function"]["arguments"]


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        ({"regex": "<table>[0-9]"}, "<table>[0-9]"),
        ({"json": {"const": "<table>", "format": "html"}}, '"<table>"'),
        ({"json": {"type": "string", "format": "binary", "maxLength": 0.0}}, '""'),
        ({"grammar": 'start: <table> "a"'}, "<table>a"),
        ({"grammar": 'start: "<table>" <channel|> "a"'}, "<table>a"),
    ],
)
def test_a_grammar_can_produce_an_added_token_and_ignores_an_unknown_format(llm, structure, expected):
    (result,) = llm.generate("the", SamplingParams(structured_outputs=structure, seed=0))
    assert re.fullmatch(expected, result.outputs[0].text)


def test_a_whole_number_is_one_however_it_is_written(llm):
    loose = SamplingParams(top_k=40.0, max_tokens=3.0, seed=7.0, allowed_token_ids=[5.0, 6])
    assert loose == SamplingParams(top_k=40, max_tokens=3, seed=7, allowed_token_ids=[5, 6])
    assert llm.generate([[5.0, 6.0]], loose)[0].prompt_token_ids.tolist() == [5, 6]
    assert SamplingParams(max_tokens=-1).max_tokens is None
