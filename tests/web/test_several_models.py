"""One server with a chat model, an embedder, a reranker and a classifier."""

import base64
import json
import os
import signal

import anthropic
import numpy as np
import openai
import psutil
import pytest
import yaml
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from ringmill.shm.counters import IDLED_THREADS
from ringmill.shm.snapshot import snapshot
from ringmill.tools.inspector.finder import attach
from support import plugins
from support.browser import open_browser
from support.live import open_server, run_command, wait_for
from support.poolers import QUERY, TEXTS, their_embedder, their_reranker

pytestmark = pytest.mark.slow

NAMES = ["tiny", "embedder", "reranker", "classifier"]
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def several(tiny, pooler, tmp_path_factory):
    """The command line names two of the models, and the file has options for one of those and two more."""
    entries = [
        {"model": str(pooler("bert-reranker")), "served-model-name": "reranker", "max_model_len": 80},
        {"model": str(pooler("bert")), "served-model-name": ["embedder", "alias"]},
        {"model": str(pooler("roberta-labels")), "served-model-name": "classifier", "max-restarts": 0},
    ]
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(yaml.safe_dump({"max-num-seqs": 16, "enable-admin-api": True, "models": entries}))
    flags = ["--config", config, "--max-model-len", 300, "--logits-processors", *plugins.NAMES]
    with open_server([tiny, pooler("bert")], *flags) as server:
        yield server


def post(server, path, status=200, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def test_each_route_reaches_the_model_that_it_names(several, pooler):
    cards = several.client.models.list().data
    assert [(card.id, card.max_model_len, card.tasks) for card in cards] == [
        ("tiny", 300, ["generate"]),
        ("embedder", 96, ["embed"]),
        ("alias", 96, ["embed"]),
        ("reranker", 80, ["rerank", "classify"]),
        ("classifier", 96, ["classify"]),
    ]
    assert several.client.models.retrieve("reranker").root == str(pooler("bert-reranker"))
    assert post(several, "/v1/chat/completions", **CHAT)["model"] == "tiny"
    ids = post(several, "/tokenize", model="alias", prompt="The mill")["tokens"]
    assert post(several, "/detokenize", model="alias", tokens=ids)["prompt"] == "[CLS] the mill [SEP]"
    (item,) = post(several, "/classify", model="classifier", input="a")["data"]
    assert item["label"] == ["no", "maybe", "yes"][np.argmax(item["probs"])]
    assert sum(item["probs"]) == pytest.approx(1)


def test_embeddings_through_the_openai_client(several, pooler):
    theirs = their_embedder(pooler("bert"))
    create = several.client.embeddings.create
    reply = create(model="alias", input=TEXTS)
    vectors = np.float32([item.embedding for item in reply.data])
    np.testing.assert_allclose(vectors, theirs.encode(TEXTS), atol=1e-5)
    ids = theirs.tokenizer(TEXTS)["input_ids"]
    assert (reply.model, reply.usage.prompt_tokens) == ("alias", sum(map(len, ids)))
    openai.types.CreateEmbeddingResponse.model_validate(
        post(several, "/v1/embeddings", model="alias", input="a")
    )

    for given, expected in (
        (ids, vectors),
        (ids[1], vectors[1:2]),
        (TEXTS * 150, np.tile(vectors, (150, 1))),
    ):
        data = create(model="embedder", input=given, encoding_format="float").data
        assert [item.index for item in data] == list(range(len(expected)))
        assert np.float32([item.embedding for item in data]).tobytes() == expected.tobytes()
    (item,) = create(model="embedder", input=TEXTS[1], dimensions=8, encoding_format="base64").data
    short = np.frombuffer(base64.b64decode(item.embedding), np.float32)
    np.testing.assert_allclose(short, vectors[1, :8] / np.linalg.norm(vectors[1, :8]), atol=1e-6)


def test_rerank_and_score(several, pooler):
    expected = their_reranker(pooler("bert-reranker")).predict([(QUERY, text) for text in TEXTS])
    best = np.argsort(-expected).tolist()
    asked = {"model": "reranker", "query": QUERY}
    results = post(several, "/v1/rerank", **asked, documents=TEXTS)["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, TEXTS[at]) for at in best]
    np.testing.assert_allclose([each["relevance_score"] for each in results], expected[best], atol=1e-5)
    objects = [{"text": text} for text in TEXTS]
    top = post(several, "/v2/rerank", **asked, documents=objects, top_n=2, return_documents=False)["results"]
    assert top == [
        {"index": each["index"], "relevance_score": each["relevance_score"]} for each in results[:2]
    ]
    assert post(several, "/v1/rerank", **asked, documents=[])["results"] == []
    for body in ({"query": QUERY, "documents": TEXTS}, {"text_1": [QUERY] * len(TEXTS), "text_2": TEXTS}):
        data = post(several, "/v1/score", model="reranker", **body)["data"]
        assert [data[at]["score"] for at in best] == [each["relevance_score"] for each in results]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            "/v1/embeddings",
            {"input": "a"},
            "tiny cannot embed. It can only generate text. Set model to embedder.",
        ),
        (
            "/v1/chat/completions",
            CHAT | {"model": "alias"},
            "alias cannot generate text. It can only embed. Set",
        ),
        ("/classify", {"model": "embedder", "input": "a"}, "Set model to reranker or classifier."),
        ("/v1/rerank", {"model": "classifier", "query": "a", "documents": ["b"]}, "Set model to reranker."),
        (
            "/v1/embeddings",
            {"model": "alias", "input": ["a", "a " * 99]},
            "input[1] has 101 tokens; the limit",
        ),
        (
            "/v1/rerank",
            {"model": "reranker", "query": "a", "documents": ["a", "a " * 77]},
            "documents[1], with",
        ),
        ("/v1/embeddings", {"model": "alias", "input": []}, "input is an empty list"),
        ("/v1/embeddings", {"model": "alias", "input": ["a"] * 4097}, "the limit is 4,096"),
        ("/v1/embeddings", {"model": "alias", "input": "a", "embed_dtype": "fp8"}, "not support embed_dtype"),
        ("/v1/embeddings", {"model": 7, "input": "a"}, "Expected `str | null`, got `int`"),
        (
            "/v1/score",
            {"model": "reranker", "text_1": ["a", "b"], "text_2": "c"},
            "There are 2 for 1",
        ),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": [], "top_n": -1}, "top_n must be"),
    ],
)
def test_a_refusal_names_its_cause_and_its_cure(several, path, body, message):
    assert message in post(several, path, 400, **body)["error"]["message"]


def test_a_wrong_model_in_each_protocols_own_shape(several):
    unknown = post(several, "/v1/embeddings", 404, model="ada", input="a")["error"]["message"]
    assert unknown.endswith("This server has tiny, embedder, reranker, classifier.")
    with pytest.raises(anthropic.BadRequestError, match="Set model to tiny"):
        anthropic.Anthropic(base_url=several.url, api_key="none").messages.create(model="embedder", **CHAT)


def test_metrics_the_inspector_and_the_admin_routes_know_each_model(several, pooler):
    def prompt_tokens():
        families = {
            each.name: each for each in text_string_to_metric_families(several.http.get("/metrics").text)
        }
        return {
            sample.labels["model_name"]: sample.value for sample in families["vllm:prompt_tokens"].samples
        }

    before = prompt_tokens()
    post(several, "/v1/embeddings", model="embedder", input=[5, 6, 7])
    assert list(before) == NAMES
    assert prompt_tokens() == before | {"embedder": before["embedder"] + 3}

    pid = several.process.pid
    reports = json.loads(run_command("inspect", pid, "--json").stdout)
    assert [report["model"] for report in reports[1:3]] == [str(pooler("bert")), str(pooler("bert-reranker"))]
    one = run_command("inspect", pid, "--model", "roberta-labels").stdout
    assert (one.count("ACTOR"), one.count("tokens computed")) == (1, 1)

    post(several, "/pause", model="embedder")
    paused = [several.http.get("/is_paused", params={"model": name}).json()["is_paused"] for name in NAMES]
    post(several, "/resume", model="embedder")
    assert paused == [False, True, False, False]


def test_busy_models_divide_the_cores_and_idle_ones_sleep(several, tmp_path):
    pid = several.process.pid
    chat_team = several.segment.arrays["counters.team"]
    cores = several.segment.facts["threads"]
    embedder = psutil.Process(snapshot(attach(pid, "2"))["actors"]["executor"]["pid"])
    (gate := tmp_path / "gate").touch()
    body = {"prompt": "the", "stream": True, "vllm_xargs": {"gate": {"at": 0, "path": str(gate)}}}
    documents = json.dumps({"model": "embedder", "input": "a"}).encode()
    with several.http.stream("POST", "/v1/completions", json=body), several.connect() as connection:
        assert chat_team[IDLED_THREADS] == 0
        embedder.suspend()
        try:
            connection.sendall(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(documents)
            )
            connection.sendall(documents)
            wait_for(lambda: chat_team[IDLED_THREADS] == cores - max(1, cores // 2))
        finally:
            embedder.resume()
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: chat_team[IDLED_THREADS] == 0)
        gate.unlink()

    def switches():
        return [
            thread.num_ctx_switches() for thread in map(psutil.Process, (t.id for t in embedder.threads()))
        ]

    def is_at_rest():
        before = switches()
        several.complete(prompt="the", max_tokens=200, ignore_eos=True)
        return switches() == before

    wait_for(is_at_rest, 30)


def test_the_page_offers_every_model(several):
    with open_browser() as browser, browser.new_page() as page:
        page.goto(several.url)
        expect(page.locator("#choice option")).to_have_text(["tiny", "embedder", "alias", *NAMES[2:]])
        documents = ["<b>a wheel</b>", "the river"]
        for name in ("alias", "reranker"):
            page.select_option("#choice", name)
            expect(page.locator("#temperature")).to_be_hidden()
            page.fill("#prompt", "\n".join(["the river", *documents]))
            page.click("#send")
            expect(page.locator("#log table")).to_have_count(1)
            rows = [row.split("\t") for row in page.locator("#log tr").all_inner_texts()[1:]]
            assert sorted(text for _, text in rows) == documents
            assert float(rows[0][0]) >= float(rows[1][0])
            assert name != "alias" or rows[0] == ["1.000", "the river"]
            page.click("#clear")
        expect(page.locator("#figures dt")).to_have_text(["tokens/s", "running", "waiting", "restarts"])


def test_one_models_failure_leaves_the_others_serving(tiny, pooler):
    with open_server(
        [tiny, pooler("bert")], "--served-model-name", "embedder", "--max-restarts", 0
    ) as server:
        assert server.http.get("/health").json() == {
            "status": "ok",
            "models": {"tiny": "ok", "embedder": "ok"},
        }
        os.kill(server.pids()["executor"], signal.SIGKILL)
        wait_for(lambda: "tiny is served no more" in server.log())
        assert "gave up" in post(server, "/v1/chat/completions", 503, **CHAT)["error"]["message"]
        assert len(post(server, "/v1/embeddings", model="embedder", input="a")["data"]) == 1
        health = server.http.get("/health")
        assert health.status_code == 503
        assert health.json() == {"status": "degraded", "models": {"tiny": "failed", "embedder": "ok"}}
        assert server.http.get("/health?model=embedder").status_code == 200
        assert 'model_name="embedder"' in server.http.get("/metrics").text

        os.kill(snapshot(attach(server.process.pid, "2"))["actors"]["scheduler"]["pid"], signal.SIGKILL)
        assert server.process.wait(60) == 1


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        (["a", "a"], {}, "Two models have the name a"),
        (["a", "b", "--served-model-name", "x", "y", "z"], {}, "3 names for 2 models"),
        ([], {"models": [{"model": "a", "port": 1}]}, "port is no option of a model"),
        ([], {"models": [{"threads": 1}]}, "needs its `model`"),
        ([], {"models": [{"model": "a", "threads": "x"}]}, "In the `models` of --config: Argument --threads"),
        (["a", "--api-key", "secret", "second"], {}, "A word follows --api-key's key"),
        ([], {"models": {"a": {}}}, "must be a list"),
        (["--port", 0], {"models": ["a", {"model": "b", "threads": 0}]}, "b: threads must be an integer"),
    ],
)
def test_a_mistake_among_the_models_is_refused_at_once(tmp_path, words, config, message):
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    done = run_command("serve", *words, "--config", path)
    assert done.returncode == 1
    assert message in done.stderr
