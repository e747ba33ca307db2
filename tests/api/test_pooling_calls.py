"""Embedding and reranking through each Python face, a batch file, a restart and an update."""

import asyncio
import json
import os
import signal

import numpy as np
import pytest
import trio

import ringmill
import ringmill.vllm
from ringmill import EngineError
from ringmill.vllm import PoolingParams
from support.live import run_command, until
from support.poolers import QUERY, TEXTS, their_embedder, their_reranker

pytestmark = pytest.mark.slow


def test_the_blocking_calls_and_vllms(pooler):
    expected = their_embedder(pooler("bert")).encode(TEXTS)
    face = ringmill.vllm.LLM(pooler("bert"), runner="pooling")
    with face.native as llm:
        vectors = llm.embed(iter(TEXTS))
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        assert llm.embed(TEXTS[1]).tolist() == vectors[1:2].tolist()
        assert llm.embed([]).shape == (0, 60)
        assert llm.embed(["a"] * 5000).tolist() == [vectors[0].tolist()] * 5000
        assert [each.outputs.embedding for each in face.embed(TEXTS)] == vectors.tolist()
        (short,) = face.embed({"prompt": TEXTS[1]}, pooling_params=PoolingParams(dimensions=4))
        assert short.outputs.embedding == llm.embed(TEXTS[1], dimensions=4)[0].tolist()
        assert llm.embed([short.prompt_token_ids]).tolist() == vectors[1:2].tolist()


def test_the_asyncio_calls(pooler):
    async def main():
        async with ringmill.aio.open_engine(pooler("bert-reranker")) as engine:
            return await asyncio.gather(
                engine.rerank(QUERY, TEXTS), engine.classify([(QUERY, text) for text in TEXTS])
            )

    scores, as_labels = asyncio.run(main())
    expected = their_reranker(pooler("bert-reranker")).predict([(QUERY, text) for text in TEXTS])
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert as_labels.tolist() == scores[:, None].tolist()


async def test_a_restart_changes_no_bit_an_abort_gives_no_vector_and_an_update_takes_effect(pooler):
    folder = pooler("bert-every-mode")
    texts = [[5 + number % 50] * (1 + number % 90) for number in range(1500)]
    async with ringmill.open_engine(folder) as engine:
        expected = await engine.embed(texts)

        request = await engine.prepare_pooling("embed", texts, "texts", {})
        with engine.running(request):
            await until(lambda: request.unfinished < len(texts))
            os.kill(int(engine.front.ports.counters.actors["pid"][2]), signal.SIGKILL)
            assert not request.done
            await request.wait_until_done()
        assert engine.statistics().counters["restarts"] == 1
        assert request.vectors().tobytes() == expected.tobytes()

        async def be_aborted():
            with pytest.raises(EngineError, match="aborted"):
                await engine.embed(texts)

        await engine.pause()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(be_aborted)
            await until(lambda: engine.open_request_count)
            await engine.abort_all()
        await engine.resume()

        await engine.update_weights({"3_Dense.linear.weight": np.zeros((40, 50), np.float32)})
        assert not (await engine.embed(texts[:9])).any()
        await engine.update_weights(folder)
        assert (await engine.embed(texts[:9])).tobytes() == expected[:9].tobytes()


def test_a_batch_file_of_embeddings(pooler, tmp_path):
    bodies = [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/embeddings", {"input": ["a", "a " * 500]}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/v1/completions", {"prompt": "a"}),
    ]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies)
    )
    assert run_command("batch", pooler("bert"), "-i", source, "-o", target).returncode == 0
    good, *bad = map(json.loads, target.read_text().splitlines())
    vectors = [item["embedding"] for item in good["response"]["body"]["data"]]
    np.testing.assert_allclose(vectors, their_embedder(pooler("bert")).encode(TEXTS), atol=1e-5)
    for row, cause in zip(bad, ["input[1] has 502 tokens", "cannot rerank", "cannot generate"], strict=True):
        assert cause in row["error"]["message"]
    again = run_command("batch", pooler("bert"), "-i", source, "-o", target, "--pooling", "cls")
    assert "They differ in the pooling" in again.stderr
