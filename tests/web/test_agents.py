"""Responses, Messages and tool calls over real sockets, with a model whose wishes a grammar can overrule."""

import asyncio
import json
import uuid

import anthropic
import jsonschema
import pytest
from openai.types.responses import ResponseFailedEvent

from support import checkpoints, plugins
from support.chats import ASKED, PORT, calls_in, tool
from support.live import open_server, run_command, wait_for
from support.protocols import events_in, message, post, respond
from support.templates import THINKS_FIRST

pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
THOUGHT = "Hm 🌊\n</think>\n\n"  # The prompt has opened it.
FUNCTION = {"type": "function", "name": "tide", "parameters": PORT}
ANTHROPICS = {"name": "tide", "input_schema": PORT}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.save_checkpoint(
        tmp_path_factory.mktemp("agent"), template=THINKS_FIRST, max_position_embeddings=4096
    )


@pytest.fixture(scope="module")
def server(folder):
    with open_server(folder, "--logits-processors", *plugins.NAMES) as server:
        yield server


@pytest.fixture(scope="module")
def wish(tokenizer):
    """The field that has the model want this text. It dawdles, so that a stream comes in many pieces."""
    return lambda text, **more: {"vllm_xargs": {"wish": tokenizer.encode(text).ids, "dawdle": 0.001} | more}


def chat(server, **body):
    (choice,) = post(server, "/v1/chat/completions", {"messages": ASKED, "seed": 0} | body)["choices"]
    return choice


def prompt_of(server, tmp_path, tokenizer, path, body):
    record = tmp_path / uuid.uuid4().hex
    post(server, path, body | {"max_tokens": 1, "vllm_xargs": {"record": str(record)}})
    return tokenizer.decode(json.loads(record.read_text().splitlines()[0]), skip_special_tokens=False)


# Responses.


def test_a_response_has_a_thought_text_and_calls_and_takes_them_back(server, wish, tokenizer, tmp_path):
    asked = {"instructions": "Be brief.", "tools": [FUNCTION], "include": ["reasoning.encrypted_content"]}
    response = respond(server, input="When?", **asked, **wish(f"{THOUGHT}Wait.\n{CALL}\n{CALL}"))
    thought, text, *calls = response["output"]
    assert (thought["content"][0]["text"], text["content"][0]["text"]) == ("Hm 🌊", "Wait.")
    assert [(call["name"], call["arguments"]) for call in calls] == [("tide", '{"port": "Brest"}')] * 2
    thought_tokens = len(tokenizer.encode(THOUGHT.rstrip()).ids)
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == thought_tokens

    del thought["content"]  # Some clients keep only what is encrypted.
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Noon"} for call in calls
    ]
    history = [{"role": "user", "content": "When?"}, *response["output"], *results]
    prompt = prompt_of(server, tmp_path, tokenizer, "/v1/responses", asked | {"input": history})
    assert f"<think>\n{THOUGHT}Wait.{CALL}\n{CALL}<|im_end|>\n<|im_start|>tool\nNoon" in prompt


def test_custom_tools_namespaces_and_hosted_tools(server, wish, tokenizer, tmp_path):
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": lark},
        {"type": "namespace", "name": "mcp__sea__", "description": "The sea.", "tools": [FUNCTION]},
    ]
    patch = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\n\\"b"}}\n</tool_call>'
    said = f"{patch}\n{CALL.replace('tide', 'mcp__sea__tide')}"
    _, custom, function = respond(server, input="Go.", tools=tools, **wish(THOUGHT + said))["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", 'a\n"b')
    assert (function["name"], function["namespace"]) == ("tide", "mcp__sea__")
    assert server.log().count("'web_search'") == 1

    picture = [{"type": "input_image", "image_url": "data:,"}]
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": picture}
    searched = {"type": "web_search_call", "action": {"query": "tides of Brest"}}
    history = [{"role": "user", "content": "Go."}, searched, custom, function, result]
    prompt = prompt_of(server, tmp_path, tokenizer, "/v1/responses", {"input": history, "tools": tools})
    for expected in (said, "*** Begin", "The sea.", "tides of Brest", "left out"):
        assert expected in prompt


def test_a_response_follows_its_text_format_and_has_the_logprobs_of_its_text(server, wish):
    text = {"format": {"type": "json_schema", "name": "port", "schema": PORT}}
    response = respond(server, input="Where?", text=text, top_logprobs=2, **wish(THOUGHT + '{"port": "é"}'))
    (part,) = response["output"][1]["content"]
    assert part["text"] == '{"port": "é"}'
    assert bytes(byte for each in part["logprobs"] for byte in each["bytes"]).decode() == part["text"]

    response = respond(server, input="Go.", tools=[FUNCTION], top_logprobs=1, **wish(f"{THOUGHT}a\n{CALL}bc"))
    parts = [item["content"][0] for item in response["output"] if item["type"] == "message"]
    assert ["".join(each["token"] for each in part["logprobs"]) for part in parts] == ["a", "bc"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": "a", "previous_response_id": "resp_1"}, "Send the whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "Send the whole history"),
        ({"input": [{"role": "user"}]}, "input[0] is not valid"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": []}, "input must be"),
        ({"input": "a", "tools": [{"type": "function"}]}, "tools[0] is not valid"),
        ({"input": "a", "tools": [FUNCTION], "tool_choice": {"type": "web_search"}}, "hosted"),
        ({"input": "a", "n": 2}, "one reply"),
    ],
)
def test_responses_names_a_mistake(server, body, cause):
    response = server.http.post("/v1/responses", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


# Messages.


def test_a_message_has_a_thought_text_and_calls_and_takes_them_back(server, wish, tokenizer, tmp_path):
    tools = [ANTHROPICS, {"type": "web_search_20250305", "name": "web_search"}]
    reply = message(server, messages=ASKED, tools=tools, **wish(f"{THOUGHT}Wait.\n{CALL}"))
    thought, text, call = reply["content"]
    assert (thought["thinking"], text["text"], call["input"]) == ("Hm 🌊", "Wait.", {"port": "Brest"})
    assert reply["stop_reason"] == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "No boat", "is_error": True}
    history = [
        *ASKED,
        {"role": "assistant", "content": reply["content"]},
        {"role": "user", "content": [result]},
    ]
    body = {"messages": history, "tools": tools}
    prompt = prompt_of(server, tmp_path, tokenizer, "/v1/messages", body)
    assert f"<think>\n{THOUGHT}Wait.{CALL}<|im_end|>\n<|im_start|>tool\nError: No boat" in prompt
    assert post(server, "/v1/messages/count_tokens", body) == {
        "input_tokens": len(tokenizer.encode(prompt).ids)
    }


def test_a_message_stops_goes_on_from_a_prefill_and_turns_thinking_off(server, wish):
    off = {"thinking": {"type": "disabled"}}
    reply = message(server, messages=ASKED, stop_sequences=["o'clock"], **off, **wish("Two o'clock."))
    assert (reply["content"], reply["stop_reason"], reply["stop_sequence"]) == (
        [{"type": "text", "text": "Two "}],
        "stop_sequence",
        "o'clock",
    )
    begun = [*ASKED, {"role": "assistant", "content": "At"}]
    assert message(server, messages=begun, **wish(" noon."))["content"][0]["text"] == " noon."


def test_messages_has_its_own_errors_and_key(folder):
    with open_server(folder, "--api-key", "secret", "--seed", 0) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0)
        asked = {"model": "tiny", "max_tokens": 1}
        assert client.messages.create(messages=ASKED, **asked).stop_reason == "max_tokens"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.with_options(api_key="wrong").messages.create(messages=ASKED, **asked)
        assert (
            anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type
            == "authentication_error"
        )
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: 5\d+ tokens > 4095 maximum"
        ):
            client.messages.create(messages=[{"role": "user", "content": "q" * 5000}], **asked)


# All three protocols.


def test_a_call_that_is_cut_off_is_marked_and_accepted_back(server, wish, tokenizer):
    limit = len(tokenizer.encode(THOUGHT + CALL[: CALL.index("est")]).ids)
    said = wish(THOUGHT + CALL)
    choice = chat(server, tools=[tool()], max_tokens=limit, **said)
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("length", 1)
    chat(server, messages=[*ASKED, choice["message"], *ASKED], tools=[tool()], max_tokens=1)

    response = respond(server, input=ASKED, tools=[FUNCTION], max_output_tokens=limit, **said)
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
    respond(server, input=[*ASKED, *response["output"], *ASKED], max_output_tokens=1, **said)

    reply = message(server, messages=ASKED, tools=[ANTHROPICS], max_tokens=limit, **said)
    assert (reply["stop_reason"], reply["content"][-1]["type"]) == ("max_tokens", "tool_use")
    message(
        server,
        messages=[*ASKED, {"role": "assistant", "content": reply["content"]}, *ASKED],
        max_tokens=1,
        **said,
    )


def chat_turn(server, history, fields):
    reply = post(server, "/v1/chat/completions", {"messages": history, "tools": [tool()]} | fields)
    said = reply["choices"][0]["message"]
    history += [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Noon"}]
    return reply["usage"]["total_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def responses_turn(server, history, fields):
    changing = {"prompt_cache_key": uuid.uuid4().hex, "metadata": {"turn": uuid.uuid4().hex}}
    response = post(server, "/v1/responses", {"input": history, "tools": [FUNCTION]} | changing | fields)
    result = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "Noon"}
    history += [*response["output"], result, {"role": "developer", "content": "Go on."}]
    return response["usage"]["total_tokens"], response["usage"]["input_tokens_details"]["cached_tokens"]


def messages_turn(server, history, fields):
    texts = [f"x-anthropic-billing-header: cch={uuid.uuid4().hex};", "Be brief."]
    body = {
        "system": [{"type": "text", "text": text} for text in texts],
        "tools": [ANTHROPICS],
        "stream": True,
    }
    events = post(server, "/v1/messages", body | {"messages": history} | fields)
    call = next(event["content_block"] for event in events if "id" in event.get("content_block", ()))
    said = [{"type": "thinking", "thinking": "Hm 🌊"}, call | {"input": {"port": "Brest"}}]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Noon"}
    history += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    history.append({"role": "system", "content": "Go on."})
    usage = events[-2]["usage"]
    assert events[0]["message"]["usage"] == usage | {"output_tokens": 0}
    return sum(usage.values()), usage["cache_read_input_tokens"]


@pytest.mark.parametrize("turn", [chat_turn, responses_turn, messages_turn])
def test_each_of_twenty_turns_computes_only_what_is_new(server, tokenizer, turn):
    fields = {"vllm_xargs": {"wish": tokenizer.encode(THOUGHT + CALL).ids}, "cache_salt": turn.__name__}
    history = list(ASKED)
    known = 0
    for _ in range(20):
        before = server.figures()["counters"]["tokens_computed"]
        total, cached = turn(server, history, fields)
        assert cached >= (known - 1) // 16 * 16, "all the last turn's whole blocks, its reply too"
        # A step that was planned ahead may compute one position past the end.
        assert server.figures()["counters"]["tokens_computed"] - before <= total - cached + 1
        known = total


def test_a_long_wait_has_pings_in_responses_and_messages_alone(server, tmp_path):
    (gate := tmp_path / "gate").touch()
    fields = {"stream": True, "vllm_xargs": {"gate": {"at": 0, "path": str(gate)}, "ban": list(range(403))}}
    # Those that must have no ping start first, so that theirs would be due first.
    bodies = {
        "completions": {"prompt": "a"},
        "chat/completions": {"messages": ASKED},
        "responses": {"input": "a"},
        "messages": {"messages": ASKED},
    }
    streams = {}
    for path, body in bodies.items():
        request = server.http.build_request("POST", f"/v1/{path}", json=body | fields)
        streams[path] = server.http.send(request, stream=True).iter_text()
    texts = dict.fromkeys(bodies, "")
    for path in ("responses", "messages"):
        while "ping" not in texts[path]:
            texts[path] += next(streams[path])
    gate.unlink()
    completions, chats, responses, messages = (texts[path] + "".join(streams[path]) for path in bodies)
    assert "No token" in ResponseFailedEvent.model_validate(events_in(responses)[-1]).response.error.message
    start, ping, *_, error = events_in(messages)
    assert (start["type"], ping) == ("message_start", {"type": "ping"})
    assert "No token" in anthropic.types.ErrorResponse.model_validate(error).error.message
    for text in (completions, chats):
        failure, done = (line.removeprefix("data: ") for line in text.splitlines() if line)
        assert "No token" in json.loads(failure)["error"]["message"]
        assert done == "[DONE]"


def test_a_batch_file_takes_every_protocol(folder, wish, tmp_path):
    said = wish(THOUGHT + CALL) | {"top_k": 40.0}
    bodies = {
        "/v1/chat/completions": {"messages": ASKED, "tools": [tool()]},
        "/v1/responses": {"input": ASKED, "tools": [FUNCTION]},
        "/v1/messages": {"messages": ASKED, "tools": [ANTHROPICS]},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body | said}) for url, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    flags = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--logits-processors", *plugins.NAMES]
    assert run_command("batch", folder, *flags).returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    chats, responses, messages = (
        {row["custom_id"]: row["response"]["body"] for row in rows}[url] for url in bodies
    )
    assert calls_in(chats["choices"][0]["message"]) == [("tide", {"port": "Brest"})]
    assert (responses["output"][1]["name"], messages["content"][1]["name"]) == ("tide", "tide")


# Constraints.


def test_a_model_thinks_before_its_schema_or_its_forced_call(server, wish):
    schema = {"type": "object", "properties": {"depth": {"enum": [3]}}, "required": ["depth"]}
    schema["additionalProperties"] = False
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    said = chat(server, **formatted, **wish(f"{THOUGHT}Three."))["message"]
    assert (said["reasoning"], json.loads(said["content"])) == ("Hm 🌊", {"depth": 3})
    said = chat(server, guided_choice=["yes", "no"], **wish(f"{THOUGHT}no"))["message"]
    assert (said["reasoning"], said["content"]) == ("Hm 🌊", "no")

    forced = {"tools": [tool(parameters=schema)], "tool_choice": "required", "parallel_tool_calls": False}
    choice = chat(server, **forced, **wish(f"{THOUGHT}No call."))
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("Hm 🌊", "tool_calls")
    assert calls_in(choice["message"]) == [("tide", {"depth": 3})]
    assert calls_in(chat(server, tools=[tool()], **formatted, **wish(THOUGHT + CALL))["message"])


def test_a_thought_keeps_to_its_budget_and_can_be_left_out(server, wish, tokenizer):
    wanted = "abcdefghij"
    ids = [tokenizer.token_to_id(letter) for letter in wanted]
    said = chat(server, thinking_token_budget=3, vllm_xargs={"wish": ids})["message"]
    assert (said["reasoning"], said["content"]) == ("abc", "hij")
    thinking = {"type": "enabled", "budget_tokens": 2}
    assert (
        message(server, messages=ASKED, thinking=thinking, vllm_xargs={"wish": ids})["content"][0]["thinking"]
        == "ab"
    )
    said = chat(server, include_reasoning=False, **wish(f"{THOUGHT}Noon."))["message"]
    assert said == {"role": "assistant", "content": "Noon."}


def test_a_schema_that_cannot_be_compiled_loosens_only_its_own_tool(server, wish):
    unreadable = {"properties": {"port": {"type": "string", "pattern": "(?<!a)b"}}}
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(30_000)} | {"d30000": {"type": "null"}}
    crashing = {"properties": {"port": {"$ref": "#/$defs/d0"}}, "$defs": chain}
    port = {"properties": {"port": {"enum": ["Cork"]}}, "required": ["port"], "type": "object"}
    schemas = {"unreadable": unreadable, "crashing": crashing, "malformed": {"properties": 7}, "tide": port}
    tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
    # The prompt could not hold these tools.
    asked = {"tools": tools, "truncate_prompt_tokens": 50}
    for name in ("unreadable", "crashing", "malformed"):
        said = chat(server, **asked, **wish(THOUGHT + CALL.replace("tide", name)))["message"]
        assert calls_in(said) == [(name, {"port": "Brest"})]
        wait_for(lambda name=name: repr(name) in server.log())
    said = chat(server, **asked, parallel_tool_calls=False, **wish(THOUGHT + CALL))["message"]
    jsonschema.validate(calls_in(said)[0][1], port)


def test_a_processor_that_overrules_the_grammar_does_not_fail_a_request_under_auto(server, tokenizer):
    text = CALL.replace("tide", "other")
    said = chat(server, tools=[tool()], vllm_xargs={"script": tokenizer.encode(THOUGHT + text).ids})[
        "message"
    ]
    assert said["content"] == text


def test_tools_that_are_not_called_change_no_sampled_token(server):
    asked = {"tools": [tool(strict=True)], "max_tokens": 60, "return_token_ids": True, "temperature": 2}
    assert chat(server, **asked)["token_ids"] == chat(server, **asked, tool_choice="none")["token_ids"]


def test_numbers_as_other_servers_take_them(server):
    def ids(**fields):
        return chat(server, return_token_ids=True, **{"max_tokens": 8} | fields)["token_ids"]

    assert ids(top_p=0) == ids(temperature=0) != ids()
    assert ids(top_k=4.0, max_tokens=8e0, seed=1.0, stop_token_ids=[5.0]) == ids(
        top_k=4, seed=1, stop_token_ids=[5]
    )
    assert len(ids(max_tokens=-1, min_tokens=20, stop=[*"abcde"])) >= 20


# The agent frameworks.


@pytest.fixture(scope="module")
def event_loop():
    """The Agents SDK keeps its connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("framework", ["agents", "openai", "anthropic"])
def test_a_framework_completes_a_task(server, tokenizer, monkeypatch, event_loop, framework, streams):
    import agents
    import pydantic_ai

    for vendor, url in {"OPENAI": f"{server.url}/v1", "ANTHROPIC": server.url}.items():
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "none")
    # The model answers only once its prompt has the call's result.
    replies = {"before": THOUGHT + CALL, "sign": "@", "after": f"{THOUGHT}At noon."}
    extra = {"vllm_xargs": {"react": {name: tokenizer.encode(text).ids for name, text in replies.items()}}}

    def tide(port: str) -> str:
        """The time of high tide."""
        return "@noon" if port == "Brest" else "never"

    seen = []

    async def drain(_, events):
        seen.extend([event async for event in events])

    async def run():
        if framework != "agents":
            agent = pydantic_ai.Agent(f"{framework}:tiny", tools=[tide], model_settings={"extra_body": extra})
            return (await agent.run("When?", event_stream_handler=drain if streams else None)).output
        settings = agents.ModelSettings(extra_body=extra)
        agent = agents.Agent(
            "pilot", model="tiny", tools=[agents.function_tool(tide)], model_settings=settings
        )
        if not streams:
            return (await agents.Runner.run(agent, "When?")).final_output
        result = agents.Runner.run_streamed(agent, "When?")
        await drain(None, result.stream_events())
        return result.final_output

    assert event_loop.run(run()) == "At noon."
    assert bool(seen) == streams
