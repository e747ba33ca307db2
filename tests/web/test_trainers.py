"""A server as trainers and vLLM's users start it and call it."""

import json

import numpy as np
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families
from trl.generation import vllm_client

from support import oracle
from support.adapters import merged, save_adapter
from support.live import open_server

pytestmark = pytest.mark.slow

(IDS,) = oracle.random_prompts([12])
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
TEMPLATE = "{{ greeting }} {{ messages[0].content }}"


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [save_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed, lora_alpha=40) for seed in (1, 2)]


@pytest.fixture(scope="module")
def served(tiny, adapters, tmp_path_factory):
    settings = {
        "lora-modules": [f"first={adapters[0]}"],
        "enable_admin_api": True,
        "root-path": "/llm",
        "port": 1,  # The command line has another.
        "logprobs-mode": "temperature_logprobs",
        "return-tokens-as-token-ids": True,
        "chat-template": TEMPLATE,
        "default-chat-template-kwargs": {"greeting": "the river"},
        "hf-overrides": {"max_position_embeddings": 600},
    }
    (path := tmp_path_factory.mktemp("config") / "config.yaml").write_text(yaml.dump(settings))
    with open_server(tiny, "--config", path, "-np", 8, "--jinja") as server:
        yield server


@pytest.fixture
def client(served, monkeypatch):
    """TRL's. It insists on vLLM, which it needs only to send weights over NCCL."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    return vllm_client.VLLMClient(base_url=served.url)


def greedy(model):
    return model.generate(torch.tensor([IDS]), max_new_tokens=4, eos_token_id=None)[0, -4:].tolist()


def test_a_requests_model_picks_an_adapter_that_trls_client_loads_and_unloads(served, client, tiny, adapters):
    def tokens(model):
        return served.complete(model=model, prompt=IDS, return_token_ids=True, **GREEDY)["choices"][0][
            "token_ids"
        ]

    client.load_lora_adapter("second", str(adapters[1]))
    cards = [(card.id, card.parent) for card in served.client.models.list()]
    assert cards == [("tiny", None), ("first", "tiny"), ("second", "tiny")]
    assert served.client.models.retrieve("second").root == str(adapters[1])
    expected = [greedy(oracle.reference(tiny)), *(greedy(merged(tiny, folder)) for folder in adapters)]
    assert [tokens(name) for name, _ in cards] == expected
    assert len(set(map(tuple, expected))) == 3

    client.load_lora_adapter("second", str(adapters[0]))
    assert tokens("second") == expected[1]
    for body, status in [
        ({"lora_name": "second", "lora_path": str(tiny)}, 400),
        ({"lora_name": "tiny", "lora_path": str(adapters[0])}, 400),
        ({"lora_name": "second"}, 400),
    ]:
        assert served.http.post("/v1/load_lora_adapter", json=body).status_code == status
    assert tokens("second") == expected[1]
    client.unload_lora_adapter("second")
    assert served.http.post("/v1/completions", json={"model": "second", "prompt": IDS}).status_code == 404
    assert served.http.post("/v1/unload_lora_adapter", json={"lora_name": "second"}).status_code == 404


def test_every_chat_protocol_reaches_the_adapter(served):
    messages = [{"role": "user", "content": "turns"}]

    def texts(model):
        asked = {"model": model, "temperature": 0}
        chat = served.client.chat.completions.create(**asked, messages=messages, max_tokens=16)
        response = served.client.responses.create(**asked, input=messages, max_output_tokens=16)
        message = served.http.post(
            "/v1/messages", json=asked | {"messages": messages, "max_tokens": 16}
        ).json()
        assert chat.model == response.model == message["model"] == model
        return {
            text.strip()
            for text in (chat.choices[0].message.content, response.output_text, message["content"][0]["text"])
        }

    (adapted,) = texts("first")
    assert (
        adapted
        == served.complete(model="first", prompt="the river turns", temperature=0)["choices"][0][
            "text"
        ].strip()
    )
    assert texts("tiny") != {adapted}


def test_ids_in_and_ids_out_as_trls_client_reads_them(served, client, tiny):
    params = {"n": 2, "temperature": 0.5, "max_tokens": 5, "logprobs": 3, "seed": 0, "ignore_eos": True}
    # That is the client's own way to the route.
    found = client._generate_from_token_ids([IDS], None, params, False)
    for ids, top_ids, logprobs in zip(
        found["completion_ids"], found["logprob_token_ids"], found["logprobs"], strict=True
    ):
        expected = (oracle.logits(tiny, IDS + ids)[len(IDS) - 1 : -1] / 0.5).log_softmax(-1).numpy()
        for token, listed, values, row in zip(ids, top_ids, logprobs, expected, strict=True):
            assert set(listed) == {token, *np.argsort(-row)[:3]}
            np.testing.assert_allclose(values, row[listed], atol=1e-3)

    body = {"token_ids": IDS, "sampling_params": params, "request_id": "mine"}
    whole = served.http.post("/inference/v1/generate", json=body).json()
    assert (whole["request_id"], whole["usage"]["completion_tokens"]) == ("mine", 10)
    read_by_later_clients = vllm_client.parse_generate_logprobs(
        [choice["logprobs"] for choice in whole["choices"]]
    )
    assert read_by_later_clients == (found["logprobs"], found["logprob_token_ids"])
    *events, done = served.http.post("/inference/v1/generate", json=body | {"stream": True}).text.split(
        "data: "
    )[1:]
    chunks = [json.loads(event)["choices"][0] for event in events]
    assert [token for chunk in chunks if chunk["index"] == 1 for token in chunk["token_ids"]] == found[
        "completion_ids"
    ][1]
    assert done.strip() == "[DONE]"
    for bad, name in [
        ({"features": {"a": 1}}, "features"),
        ({"token_ids": [10**6]}, "vocabulary"),
        ({"token_ids": []}, "empty"),
    ]:
        response = served.http.post("/inference/v1/generate", json=body | bad)
        assert (response.status_code, name in response.text) == (400, True)


def test_the_flags_set_defaults_that_a_request_can_override(served, tiny):
    assert served.http.get("/llm/v1/models").json()["data"][0]["max_model_len"] == 600
    asked = {
        "prompt": IDS,
        "max_tokens": 1,
        "temperature": 0.5,
        "seed": 0,
        "logprobs": 0,
        "return_token_ids": True,
    }
    (default,) = served.complete(**asked)["choices"]
    (own,) = served.complete(**asked, logprobs_mode="raw_logprobs", return_tokens_as_token_ids=False)[
        "choices"
    ]
    (token,) = default["token_ids"]
    logits = oracle.logits(tiny, IDS)[-1]
    assert default["logprobs"]["tokens"] == [f"token_id:{token}"] != own["logprobs"]["tokens"]
    for choice, temperature in ((default, 0.5), (own, 1)):
        assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(
            (logits / temperature).log_softmax(-1)[token].item(), abs=1e-3
        )
    messages = [{"role": "user", "content": "turns"}]
    for variables, text in ((None, "the river turns"), ({"greeting": "she"}, "she turns")):
        tokens = served.http.post(
            "/tokenize", json={"messages": messages, "chat_template_kwargs": variables}
        ).json()
        assert served.http.post("/detokenize", json=tokens).json()["prompt"] == text


def test_a_prompt_is_cut_on_the_side_asked_for_and_other_fields_of_vllms_are_refused(served):
    for side, kept in ((None, IDS[-3:]), ("left", IDS[-3:]), ("right", IDS[:3])):
        reply = served.complete(
            prompt=IDS, truncate_prompt_tokens=3, truncation_side=side, return_token_ids=True
        )
        assert reply["choices"][0]["prompt_token_ids"] == kept
    for name in (
        "logprob_token_ids",
        "repetition_detection",
        "watermarking",
        "adapter",
        "thinking_token_budget",
    ):
        response = served.http.post("/v1/completions", json={"prompt": IDS, name: 1})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_the_histograms_of_vllms_dashboard_count_each_sequence(served):
    def samples():
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        return {
            (each.name.removeprefix("vllm:"), each.labels.get("le")): each.value
            for family in families
            for each in family.samples
        }

    before = samples()
    served.complete(prompt=IDS, n=2, cache_salt="new", **GREEDY)
    rise = {key: value - before[key] for key, value in samples().items()}
    for name, count, total in [
        ("request_prompt_tokens", 1, 12),
        ("request_generation_tokens", 2, 8),
        ("request_max_num_generation_tokens", 1, 4),
    ]:
        assert (rise[f"{name}_count", None], rise[f"{name}_sum", None]) == (count, total)
    assert [rise["request_prompt_tokens_bucket", bound] for bound in ("10.0", "20.0")] == [0, 1]
    assert rise["iteration_tokens_total_sum", None] == 11 + 2 * 4
    for name in ("prefill_time", "decode_time", "time_per_output_token"):
        assert rise[f"request_{name}_seconds_count", None] == 2
    decode = rise["request_decode_time_seconds_sum", None]
    assert decode == pytest.approx(3 * rise["request_time_per_output_token_seconds_sum", None])
    assert decode == pytest.approx(rise["inter_token_latency_seconds_sum", None])
