"""Vectors and scores against sentence-transformers and transformers, and the invariants for pooled texts."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.marks import exhaustive_except
from support.poolers import (
    CONTEXT,
    EMBEDDERS,
    MINILM,
    MS_MARCO,
    QUERY,
    RERANKERS,
    TEXTS,
    their_embedder,
    their_reranker,
)
from support.rig import open_rig

TOO_LONG = "the river turns, " * 60
CUT = {"truncate_prompt_tokens": -1}
REAL_TEXTS = [
    "",
    *TEXTS,
    TOO_LONG * 3,
    "Привет, мир! مرحبا ﬁ İß\u200b",
    *topics["assignment"].split("\n\n")[:8],
]


def assert_close(ours, theirs, tolerance=1e-4):
    assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("variant", EMBEDDERS)
def test_embeddings_equal_those_of_sentence_transformers(pooler, variant):
    theirs = their_embedder(pooler(variant))
    texts = [*TEXTS, TOO_LONG]
    with open_rig(pooler(variant), max_num_batched_tokens=32) as rig:
        assert rig.engine.max_model_len == CONTEXT
        assert_close(rig.pool("embed", texts, **CUT), theirs.encode(texts))
        if theirs.prompts["query"]:
            ours = rig.pool("embed", texts, prompt_name="query", **CUT)
            assert_close(ours, theirs.encode(texts, prompt_name="query"))


@pytest.mark.parametrize("variant", RERANKERS)
def test_scores_equal_those_of_a_cross_encoder(pooler, variant):
    pairs = [(QUERY, text) for text in [*TEXTS, TOO_LONG]] + [(TOO_LONG, QUERY), (TOO_LONG + "a", TOO_LONG)]
    theirs = their_reranker(pooler(variant))
    with open_rig(pooler(variant)) as rig:
        assert_close(rig.pool("rerank", pairs, **CUT)[:, 0], theirs.predict(pairs))
        logits = theirs.predict(pairs, activation_fn=torch.nn.Identity())
        assert_close(rig.pool("rerank", pairs, use_activation=False, **CUT)[:, 0], logits)


@torch.no_grad()
def test_a_classifier_gives_the_probabilities_of_transformers(pooler):
    folder = pooler("roberta-labels")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [(text,) for text in TEXTS] + [(QUERY, TEXTS[1])]
    logits = torch.cat([model(**tokenizer(*each, return_tensors="pt")).logits for each in texts])
    with open_rig(folder) as rig:
        assert rig.engine.model.pooling.labels == ("no", "maybe", "yes")
        assert_close(rig.pool("classify", [*TEXTS, (QUERY, TEXTS[1])]), logits.softmax(-1).numpy())


@torch.no_grad()
def test_a_reward_model_scores_a_conversation_at_its_last_token_that_is_not_padding(pooler):
    folder = pooler("llama-reward")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": TEXTS[1]}]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    padded = [*ids, model.config.pad_token_id]
    rewards = torch.cat([model(torch.tensor([each])).logits for each in (ids, padded)])
    with open_rig(folder) as rig:
        assert_close(rig.pool("classify", [chat, padded], use_activation=False), rewards.numpy())


@pytest.mark.parametrize("variant", ["bert-every-mode", "roberta", "qwen3"])
def test_the_torch_backend_agrees(pooler, variant):
    with open_rig(pooler(variant), backend="torch", max_num_batched_tokens=32) as rig:
        assert_close(rig.pool("embed", TEXTS, **CUT), their_embedder(pooler(variant)).encode(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        [MINILM],
        [MINILM, "intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
    ),
)
def test_published_embedders(name):
    theirs = their_embedder(name).encode(REAL_TEXTS)
    with open_rig(name) as rig:
        ours = rig.pool("embed", REAL_TEXTS, **CUT)
        assert rig.pool("embed", REAL_TEXTS[2:3]).tobytes() == ours[2].tobytes()
    assert_close(ours, theirs)
    with open_rig(name, quantization="int8") as rig:
        rounded = rig.pool("embed", REAL_TEXTS, normalize=True, **CUT)
    assert 0.999 < (rounded * theirs / np.linalg.norm(theirs, axis=1, keepdims=True)).sum(1).min() < 1 - 1e-6


@pytest.mark.slow
def test_a_published_reranker():
    pairs = [("how is a list assigned to?", text) for text in REAL_TEXTS]
    with open_rig(MS_MARCO) as rig:
        assert_close(rig.pool("rerank", pairs, **CUT)[:, 0], their_reranker(MS_MARCO).predict(pairs))


@pytest.mark.parametrize(
    ("variant", "options"),
    [("bert-every-mode", {}), ("bert", {"quantization": "int8"}), ("llama-every-mode", {}), ("lfm2", {})],
)
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(pooler, variant, options):
    """The crowded engine has other threads, steps and blocks too, and gets its texts at any moment."""
    cramped = {"threads": 2, "max_num_batched_tokens": 24, "max_num_seqs": 5, "block_size": 8}
    texts = st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=CONTEXT), min_size=1, max_size=8)
    with (
        open_rig(pooler(variant), **options) as alone,
        open_rig(pooler(variant), kv_cache_memory_bytes=None, **cramped, **options) as crowded,
    ):

        @settings(max_examples=15)
        @given(st.lists(st.tuples(texts, st.integers(1, 3), st.booleans()), min_size=1, max_size=4))
        def check(arrivals):
            kept = []
            for ids, steps, is_aborted in arrivals:
                request = crowded.submit_pooling("embed", ids)
                crowded.step(steps)
                if is_aborted:
                    crowded.front.abort(request)
                else:
                    kept.append((ids, request))
            crowded.run_dry()
            for ids, request in kept:
                assert request.done
                assert request.vectors().tobytes() == b"".join(alone.pool("embed", [one]) for one in ids)
            assert crowded.front.slots.is_empty()
            assert crowded.totals["blocks_used"] == crowded.totals["blocks_cached"] == 0

        check()


def test_texts_are_packed_with_no_padding_and_an_encoder_has_no_kv_memory(pooler):
    lengths = [3, 40, 1, 17, 90, 6]
    with open_rig(pooler("bert"), kv_cache_memory_bytes=None) as rig:
        rig.pool("embed", [[7] * length for length in lengths])
        assert (rig.totals["steps"], rig.totals["tokens_computed"]) == (1, sum(lengths))
        assert rig.engine.model.config.kv_bytes == 0


def test_a_query_does_not_wait_for_all_of_an_earlier_requests_documents(pooler):
    with open_rig(pooler("bert"), max_num_batched_tokens=16) as rig:
        documents = rig.submit_pooling("embed", [[7] * 8] * 100)
        rig.step(2)
        query = rig.submit_pooling("embed", [QUERY])
        rig.step(6)
        assert query.done
        assert documents.unfinished > 80
        rig.run_dry()
        assert len(np.unique(documents.vectors(), axis=0)) == 1
