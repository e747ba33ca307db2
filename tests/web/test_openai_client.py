"""The official client against a real server."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from support import oracle
from support.live import open_server, wait_for

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "the wheel"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"city": {"enum": ["Paris", "Köln"]}},
        },
    },
}


def scripted(tokenizer, text, **more):
    return {"vllm_xargs": {"script": tokenizer.encode(text).ids, **more}}


def test_completions_of_batched_id_prompts_match_transformers(server, tiny):
    prompts = oracle.random_prompts([3, 20])
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client.completions.create(
        model="tiny", prompt=prompts, n=2, temperature=0, logprobs=2, extra_body=extra
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice in reply.choices:
        prompt = prompts[choice.index // 2]
        assert (choice.prompt_token_ids, choice.token_ids) == (prompt, oracle.greedy(tiny, prompt, 16))
        expected = oracle.next_logprobs(tiny, prompt, choice.token_ids).max(1)
        np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, atol=1e-3)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        23,
        64,
        87,
    )


def test_streams_of_both_routes(server, tokenizer):
    extra = scripted(tokenizer, "a 🦩 in the river", dawdle=0.005)
    usage = {"include_usage": True}
    chunks = list(
        server.client.completions.create(
            model="tiny", prompt="the", stream=True, stream_options=usage, extra_body=extra
        )
    )
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == "a 🦩 in the river"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("stop", [])
    assert chunks[-1].usage.completion_tokens == len(extra["vllm_xargs"]["script"]) + 1
    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, n=2, logprobs=True, extra_body=extra
    ) as stream:
        final = stream.get_final_completion()
    assert [choice.index for choice in final.choices] == [0, 1]
    for choice in final.choices:
        assert (choice.message.role, choice.message.content) == ("assistant", "a 🦩 in the river")
        assert (
            bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
            == choice.message.content
        )


def test_parse_with_a_pydantic_model(server):
    class Place(pydantic.BaseModel):
        """A nested model, which the schema refers to by $ref."""

        city: Literal["Paris", "Köln"]

    class Trip(pydantic.BaseModel):
        """What the reply must be."""

        to: Place
        by_boat: bool

    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Trip, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Trip)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}, "auto"]
)
def test_a_tool_call_round_trip(server, tokenizer, choice):
    said = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
    extra = scripted(tokenizer, said, dawdle=0.002) if choice == "auto" else {}
    asked = {"model": "tiny", "tools": [WEATHER], "seed": 0, "parallel_tool_calls": False}
    (whole,) = server.client.chat.completions.create(
        messages=HELLO, tool_choice=choice, extra_body=extra, **asked
    ).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Köln")

    chunks = server.client.chat.completions.create(
        messages=HELLO, tool_choice=choice, extra_body=extra, stream=True, **asked
    )
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert [delta.function.name for delta in deltas if delta.id] == ["weather"]
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments

    messages = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    extra = scripted(tokenizer, "It rains.") | {"return_token_ids": True}
    answer = server.client.chat.completions.create(messages=messages, extra_body=extra, **asked)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("It rains.", "stop")
    assert '"arguments": {"city": "' in tokenizer.decode(answer.prompt_token_ids)


def test_thinking_goes_to_reasoning(server, tokenizer):
    extra = scripted(tokenizer, "<think>the wheel</think>turns")
    message = (
        server.client.chat.completions.create(model="tiny", messages=HELLO, extra_body=extra)
        .choices[0]
        .message
    )
    assert (message.reasoning, message.content) == ("the wheel", "turns")


def test_models(server, tiny):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 512)
    assert server.client.models.retrieve("tiny").root == model.root == str(tiny)


def test_each_error_class(tiny, tmp_path):
    flags = ["--api-key", "secret", "--max-num-seqs", 1, "--max-queued-requests", 1, "--max-restarts", 0]
    with open_server(
        tiny, *flags, "--logits-processors", "support.plugins:Gate", "support.plugins:Crash"
    ) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/version", "/x")] == [
            200,
            200,
            401,
            401,
        ]
        create = server.client.with_options(api_key="secret").completions.create
        with pytest.raises(openai.NotFoundError, match="other"):
            create(model="other", prompt="the")
        with pytest.raises(openai.BadRequestError) as refusal:
            create(model="tiny", prompt="the", top_p=2)
        assert (refusal.value.param, refusal.value.type) == ("top_p", "invalid_request_error")

        (gate := tmp_path / "gate").touch()
        held = create(
            model="tiny",
            prompt="the",
            stream=True,
            extra_body={"vllm_xargs": {"gate": {"at": 0, "path": str(gate)}}},
        )
        doomed = create(model="tiny", prompt="the", stream=True, extra_body={"vllm_xargs": {"crash": 0}})
        with pytest.raises(openai.RateLimitError) as refusal:
            create(model="tiny", prompt="the")
        assert refusal.value.response.headers["Retry-After"] == "1"
        gate.unlink()
        assert list(held)[-1].choices[0].finish_reason
        with pytest.raises(openai.APIError, match="a last word from the plugin"):
            list(doomed)
        assert wait_for(server.process.poll) == 1
        assert "a last word from the plugin" in server.log()
