"""Shapes, refusals and limits on the wire."""

import base64
import json
import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from ringmill import SamplingParams
from ringmill.tools.inspector.report import full_report
from ringmill.tools.inspector.verdict import observe
from ringmill.web.openai import protocol
from support import oracle
from support.checkpoints import EOS
from support.live import wait_for

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the wheel"}]


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def merged(whole, part):
    """Join a stream's deltas, as a client does."""
    for key, value in part.items():
        if isinstance(whole.get(key), dict):
            merged(whole[key], value)
        elif isinstance(whole.get(key), str | list):
            whole[key] += value
        else:
            whole[key] = value
    return whole


def joined(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = (strict(event.removeprefix("data: ")) for event in events)
    assert last["choices"] == []
    choices = {}
    for chunk in chunks:
        (choice,) = chunk["choices"]
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        assert choices.get(choice["index"], {}).get("finish_reason") is None
        merged(choices.setdefault(choice["index"], {}), choice)
    return chunks[0] | {"choices": [choices[index] for index in sorted(choices)], "usage": last["usage"]}


FIELDS = {
    "n": st.integers(1, 3),
    "max_tokens": st.integers(0, 30),
    "stop": st.lists(st.text("the é", min_size=1, max_size=2), max_size=2),
    "include_stop_str_in_output": st.booleans(),
    "echo": st.booleans(),
    "prompt_logprobs": st.integers(0, 7),
    "logprobs_mode": st.sampled_from(["raw_logprobs", "processed_logprobs"]),
    "top_k": st.integers(1, 3),
    "return_tokens_as_token_ids": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "use_beam_search": st.booleans(),
    "logit_bias": st.just({"1": 4, "2": 3}),
}
PROMPTS = st.text(min_size=1, max_size=8) | st.lists(
    st.lists(st.integers(0, 402), min_size=1, max_size=20), min_size=1, max_size=2
)


@settings(max_examples=150)
@given(
    fields=st.fixed_dictionaries({}, optional=FIELDS),
    prompt=PROMPTS,
    chat=st.booleans(),
    top=st.none() | st.integers(0, 8),
)
def test_the_joined_stream_equals_the_whole_reply(server, fields, prompt, chat, top):
    body = {"seed": 3, "max_tokens": 20, "return_token_ids": True, "vllm_xargs": {"dawdle": 0.0003}, **fields}
    if chat:
        body |= {
            "messages": [{"role": "user", "content": str(prompt)}],
            "logprobs": top is not None,
            "top_logprobs": top,
        }
    else:
        body |= {"prompt": prompt, "logprobs": top}
    path = CHAT if chat else COMPLETIONS
    whole = strict(server.http.post(path, json=body).raise_for_status().text)
    stream = joined(
        server.http.post(path, json=body | {"stream": True, "stream_options": {"include_usage": True}}).text
    )
    for reply in (whole, stream):
        del reply["id"], reply["object"], reply["created"], reply["usage"]["prompt_tokens_details"]
    assert stream == whole
    assert whole["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in whole["choices"])


ODD = st.sampled_from(
    [0, 1, -1, 2, 403, 2**31, 2**63, 10**30, 1e-50, 1e300, 0.5, "", "\ud800", "never", "\0", True, None]
)
JUNK = st.recursive(
    ODD | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "role",
                    "content",
                    "type",
                    "text",
                    "function",
                    "name",
                    "json",
                    "choice",
                    "regex",
                    "5",
                    "-1",
                    "tool_calls",
                    "json_schema",
                    "schema",
                    "parameters",
                    "whitespace_pattern",
                    "ban",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=5,
)
NAMES = sorted({*protocol.Chat.__struct_fields__, *protocol.Tokenize.__struct_fields__, "tokens"})


@settings(max_examples=1500)
@given(
    path=st.sampled_from([COMPLETIONS, COMPLETIONS, CHAT, CHAT, "/tokenize", "/detokenize"]),
    junk=st.dictionaries(st.sampled_from(NAMES), ODD | JUNK, min_size=1, max_size=2),
)
def test_no_body_gives_a_500_or_harms_the_next_request(server, path, junk):
    body = (
        {"max_tokens": 3, "tokens": [5]} | ({"messages": HELLO} if path == CHAT else {"prompt": "the"}) | junk
    )
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    assert response.status_code == 200 or strict(response.text)["error"]["code"] == response.status_code
    assert server.figures()["restarts"] == 0


def test_json_floats_and_base64_are_the_in_process_arrays_bit_for_bit(server, llm):
    (prompt,) = oracle.random_prompts([9])
    fields = {
        "seed": 1,
        "logprobs": 6,
        "max_tokens": 40,
        "temperature": 0.05,
        "logprobs_mode": "temperature_logprobs",
    }
    (output,) = llm.generate(prompt, SamplingParams(**fields))[0].outputs
    listed = server.complete(prompt=prompt, return_tokens_as_token_ids=True, **fields)["choices"][0][
        "logprobs"
    ]
    assert listed["tokens"] == [f"token_id:{id}" for id in output.token_ids]
    assert np.float32(listed["token_logprobs"]).tolist() == output.logprobs.sampled.tolist()
    assert len(listed["top_logprobs"]) == len(output.token_ids) > 0
    for step, top in enumerate(listed["top_logprobs"]):
        assert top[listed["tokens"][step]] == listed["token_logprobs"][step]
        values = [top[f"token_id:{id}"] for id in output.logprobs.top_ids[step]]
        assert np.float32(values).tolist() == output.logprobs.top_logprobs[step].tolist()
    packed = server.complete(prompt=prompt, logprobs_format="base64", **fields)["choices"][0]["logprobs"]
    assert packed["shape"] == list(output.logprobs.top_ids.shape)
    for name in ("sampled", "ranks", "top_ids", "top_logprobs"):
        assert base64.b64decode(packed[name]) == getattr(output.logprobs, name).tobytes()


def test_tokens_that_are_ruled_out_are_floored(server):
    response = server.http.post(
        COMPLETIONS, json={"prompt": "the", "top_k": 1, "logprobs": 3, "logprobs_mode": "processed_logprobs"}
    )
    reply = strict(response.text)
    tops = reply["choices"][0]["logprobs"]["top_logprobs"]
    assert len(tops) == reply["usage"]["completion_tokens"] > 0
    for top in tops:
        assert list(top.values()) == [0.0, -9999.0, -9999.0]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_logprobs_of_the_prompt_and_then_even_of_an_eos(server, tiny, tokenizer, max_tokens):
    text = "the café wheel"
    ids = tokenizer.encode(text).ids
    reply = server.complete(prompt=text, echo=True, logprobs=1, max_tokens=max_tokens, logit_bias={EOS: 100})
    (choice,) = reply["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (text, max_tokens)
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    targets = [*ids[1:], EOS][: len(ids) - 1 + max_tokens]
    expected = oracle.next_logprobs(tiny, ids[:1], targets)[np.arange(len(targets)), targets]
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], expected, atol=1e-3)
    assert logprobs["text_offset"][: len(ids)] == [start for start, _ in tokenizer.encode(text).offsets]


def test_prompt_logprobs_are_on_the_choice_or_at_the_top(server, tokenizer):
    (choice,) = server.complete(prompt=[300, 301, 302], prompt_logprobs=2, max_tokens=1)["choices"]
    assert choice["prompt_logprobs"][0] is None
    assert choice["prompt_logprobs"][2]["302"]["decoded_token"] == tokenizer.decode([302])
    assert {entry["rank"] for entry in choice["prompt_logprobs"][1].values()} >= {1, 2}
    reply = server.http.post(CHAT, json={"messages": HELLO, "prompt_logprobs": 0, "max_tokens": 1}).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_the_older_guided_spellings_are_honoured(server):
    assert server.complete(prompt="the", guided_choice=["wheat", "rye"])["choices"][0]["text"] in (
        "wheat",
        "rye",
    )
    assert server.complete(prompt="the", guided_regex="ab")["choices"][0]["text"] == "ab"
    assert server.complete(prompt="the", guided_json={"const": 7})["choices"][0]["text"] == "7"


def test_null_means_the_default_and_unknown_fields_are_ignored(server):
    nulls = dict.fromkeys(protocol.Completion.__struct_fields__)
    reply = server.complete(
        **nulls | {"prompt": "the", "ignore_eos": True, "user": "u", "request_id": "mine"}
    )
    assert (reply["usage"]["completion_tokens"], reply["id"]) == (16, "cmpl-mine")


def test_truncation_and_cached_tokens(server):
    prompt = oracle.random_prompts([600], seed=9)[0]
    first, second = (
        server.complete(prompt=prompt, truncate_prompt_tokens=40, return_token_ids=True) for _ in range(2)
    )
    assert first["choices"][0]["prompt_token_ids"] == prompt[-40:]
    assert (
        server.complete(prompt=prompt, truncate_prompt_tokens=-1, max_tokens=12)["usage"]["prompt_tokens"]
        == 500
    )
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)] == [0, 32]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b'{"prompt": "the', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b"[" * 100_000, 400, "nested 100,000 deep"),
        (b'{"prompt": [' + b"[]," * 2_000_000 + b"[]]}", 400, "strings, lists and objects"),
        (b" " * (33 << 20), 413, "--max-body-bytes"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [[5], []]}, 400, "empty"),
        ({"prompt": [5] * 512}, 400, "512 tokens; the context limit is 512"),
        ({"prompt": "the " * 1_000_000}, 400, "context limit is 512"),
        (
            {"prompt": [5] * 500, "max_tokens": 13},
            400,
            "500 tokens and max_tokens is 13; the context limit is 512",
        ),
        ({"prompt": [0] * 400 + ["a" * 10_000_000]}, 400, "token ids"),
        ({"prompt": [1, True]}, 400, "token ids"),
        (b'{"prompt": [' + b"1," * 9_000_000 + b"1]}", 400, "values"),
        ({"prompt": [5], "guided_json": "[" + "[]," * 2_000_000 + "[]]"}, 400, "--max-json-items"),
        (
            {"prompt": [5], "response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
            400,
            "json_schema.schema",
        ),
        (
            {
                "messages": HELLO,
                "tools": [{"function": {"name": "f"}}],
                "tool_choice": {"type": "function", "function": {"name": "g"}},
            },
            400,
            "must name one of the functions",
        ),
        ({"prompt": [403]}, 400, "403, outside the vocabulary"),
        ({"prompt": [-1]}, 400, "-1, outside the vocabulary"),
        ({"prompt": [5], "logit_bias": {"403": 1}}, 400, "outside the vocabulary"),
        ({"prompt": [5], "stop_token_ids": [403]}, 400, "outside the vocabulary"),
        ({"prompt": [5], "allowed_token_ids": [403]}, 400, "outside the vocabulary"),
        ({"prompt": [[5]] * 2, "n": 2049}, 400, "4,098 sequences"),
        ({"prompt": [5], "logprobs": 129}, 400, "--max-logprobs"),
        ({"prompt": [5], "logprobs": 128, "n": 500, "max_tokens": 500}, 400, "--max-reply-logprobs"),
        ({"prompt": [5], "stop": ["x" * (2 << 20)]}, 400, "--max-stop-bytes"),
        ({"prompt": [5], "stream": True, "guided_regex": "("}, 400, "grammar"),
        ({"prompt": [5], "suffix": "x"}, 400, "suffix"),
        ({"prompt": [5], "logits_processors": ["os:system"]}, 400, "logits_processors"),
        ({"messages": HELLO, "chat_template": "{{ 1 }}"}, 400, "cannot supply a template"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_one_clear_message_and_the_next_request_works(server, body, status, message):
    path = CHAT if isinstance(body, dict) and "messages" in body else COMPLETIONS
    response = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)
    assert message in response.json()["error"]["message"]
    assert server.complete(prompt="the")["choices"]


def send(server, body):
    connection = socket.create_connection(("127.0.0.1", server.port))
    content = json.dumps(body).encode()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_a_disconnect_aborts_every_sample_within_two_steps(server, tmp_path, stream, queued):
    (gate := tmp_path / "gate").touch()
    wait_for(server.is_idle)
    before = server.figures()["counters"]
    body = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "stream": stream}
    body["vllm_xargs"] = {"gate": {"at": 3, "path": str(gate)}}
    connections = [send(server, body | {"n": 64})]
    wait_for(lambda: server.figures()["counters"]["steps"] == before["steps"] + 3)
    if queued:
        connections.append(send(server, body | {"n": 3}))
        wait_for(lambda: server.figures()["counters"]["requests_queued"])
    for connection in reversed(connections):
        connection.close()
    wait_for(lambda: server.http.get("/load").json() == {"server_load": 0})
    gate.unlink()
    wait_for(server.is_idle)
    after = server.figures()["counters"]
    assert after["steps"] <= before["steps"] + 3 + 2
    assert after["finished_abort"] - before["finished_abort"] == (64 + 3 if queued else 64)


def test_a_connection_is_closed_or_reused_after_every_reply(server):
    for _ in range(50):
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(b"GET /version HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
            assert b'"version"' in connection.makefile("rb").read()


def test_token_routes(server, tokenizer):
    ids = tokenizer.encode("the café").ids
    reply = server.http.post("/tokenize", json={"prompt": "the café"}).json()
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 512)
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "the café"}
    chat = server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert chat == tokenizer.encode("<|im_start|>user\nthe wheel<|im_end|>\n<|im_start|>assistant\n").ids
    info = server.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>"
    assert "add_generation_prompt" in info["chat_template"]
    assert server.http.get("/get_load").json().keys() == {"load"}


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {"tiny"}
    return {sample.name + sample.labels.get("finished_reason", ""): sample.value for sample in samples}


def test_metrics_and_the_load_show_a_request_while_it_runs_and_the_log_that_its_client_left(server, tmp_path):
    (gate := tmp_path / "gate").touch()
    wait_for(server.is_idle)
    steps = server.figures()["counters"]["steps"]
    body = {"prompt": [5], "n": 3, "seed": 0, "ignore_eos": True, "request_id": "left"}
    try:
        with send(server, body | {"vllm_xargs": {"gate": {"at": 3, "path": str(gate)}}}):
            wait_for(lambda: server.figures()["counters"]["steps"] == steps + 3)
            metrics = scrape(server)
            kv = server.figures()["kv"]
            assert (metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]) == (3, 0)
            assert metrics["vllm:kv_cache_usage_perc"] == kv["blocks_used"] / kv["blocks_total"] > 0
            assert server.http.get("/load").json() == {"server_load": 1}
            assert server.http.get("/get_load").json() == {"load": 1}
        wait_for(lambda: "cmpl-left" in server.log())
    finally:
        gate.unlink()
    assert "POST /v1/completions 499 cmpl-left" in server.log()


def test_metrics_and_the_inspector_count_drafted_and_accepted_tokens(server):
    wait_for(server.is_idle)
    before = scrape(server)
    server.complete(prompt=[7] * 20, allowed_token_ids=[7], max_tokens=100)
    after = scrape(server)
    names = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens", "draft_tokens")]
    drafts, accepted, drafted = (after[name] - before[name] for name in names)
    assert 0 < drafts <= accepted == drafted < 100
    gaps = "vllm:inter_token_latency_seconds_count"
    assert after[gaps] - before[gaps] == 99
    report = full_report(observe(server.segment, 0.01, 1))
    assert f"Drafted tokens {after[names[1]]:,.0f} accepted of {after[names[2]]:,.0f}" in report


def test_metrics_count_what_was_served(server):
    wait_for(server.is_idle)
    before = scrape(server)
    server.complete(prompt=[7] * 5, max_tokens=4, ignore_eos=True)
    wait_for(server.is_idle)
    after = scrape(server)
    expected = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 4,
        "request_success_totallength": 1,
        "prefix_cache_queries_total": 5,
        "prefix_cache_hits_total": 0,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 3,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected
    assert (
        after["vllm:num_requests_running"]
        == after["vllm:num_requests_waiting"]
        == after["vllm:kv_cache_usage_perc"]
        == 0
    )
    assert after["vllm:cache_config_info"] == 1
    assert {"ringmill:ring_stalls_total", "ringmill:gc_collections_total"} <= after.keys()


def test_a_request_is_one_log_line_with_no_prompt_and_no_control_characters(server):
    server.complete(prompt="a private matter", request_id="id\n\x1b[2J", max_tokens=2, ignore_eos=True)
    wait_for(lambda: r"POST /v1/completions 200 cmpl-id\n\x1b[2J prompt=" in server.log())
    assert "private" not in server.log()
    assert "\x1b" not in server.log()
