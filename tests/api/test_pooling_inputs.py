"""What a model that pools takes and refuses: its files, its options and its texts."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import trio
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ringmill import EngineOptions, RequestError, SamplingParams, StartupError
from ringmill.inputs.pooling.forms import paired
from ringmill.inputs.pooling.options import PoolingOptions
from ringmill.inputs.pooling.processor import PoolingProcessor
from ringmill.loading.division import divide_memory
from ringmill.loading.sizing import PROCESSES_BYTES
from ringmill.startup import load_model
from support.checkpoints import edit_json
from support.gguf_files import write_gguf
from support.poolers import CONTEXT, QUERY, TEXTS, their_embedder
from support.rig import open_rig


def load(folder, **options):
    return load_model(str(folder), EngineOptions.checked({"device": "cpu"} | options), lambda _: None)


def tokenized(model, texts, **options):
    return trio.run(PoolingProcessor(model).process, texts, PoolingOptions(**options), "texts").prompts


@pytest.fixture
def copy_of(pooler, tmp_path):
    return lambda variant: shutil.copytree(pooler(variant), tmp_path / variant)


@pytest.mark.parametrize("variant", ["bert-reranker", "xlm-roberta-reranker"])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(pooler, variant):
    model = load(pooler(variant))
    theirs = transformers.AutoTokenizer.from_pretrained(pooler(variant))
    text = st.text("the river,É🦩", min_size=1, max_size=40)

    @given(st.lists(text, min_size=1, max_size=2), st.integers(6, 30), st.sampled_from(["left", "right"]))
    def check(parts, limit, side):
        theirs.truncation_side = side
        expected = theirs(*parts, truncation=True, max_length=limit)
        given = parts if len(parts) > 1 else parts[0]
        (ours,) = tokenized(model, [given], truncate_prompt_tokens=limit, truncation_side=side)
        assert ours.ids.tolist() == expected["input_ids"]
        types = [int(0 < ours.second_text <= position) for position in range(len(ours.ids))]
        assert types == expected.get("token_type_ids", [0] * len(types))

    check()


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (
            ["a", "a " * 200],
            {},
            r"texts\[1\] has 202 tokens; the limit is 96 .* truncate_prompt_tokens to -1",
        ),
        (["a"] * 3000 + [[5] * 97], {}, r"texts\[3000\] has 97 tokens"),
        (["a" * 10**7], {}, r"texts\[0\] has 10,000,000 characters"),
        (["a", []], {}, r"texts\[1\] is empty"),
        (["a", None], {}, r"texts\[1\] must be text or token ids"),
        ([[5, 10**6]], {}, r"texts\[0\] has the token id 1000000"),
        (["\ud800"], {}, r"texts\[0\] is not valid Unicode"),
        (paired("a", ["b", 3]), {}, r"texts\[1\] must be a string"),
        (["a b c"], {"truncate_prompt_tokens": 2}, "2 special tokens, so it cannot be cut to 2"),
        (["a"], {"truncate_prompt_tokens": 0}, "must be -1, or at least 1"),
        (["a"], {"dimensions": 61}, "the model has only 60"),
        (["a"], {"dimensions": 0}, "dimensions must be at least 1"),
        (["a"], {"normalize": "false"}, "normalize must be true or false"),
        ([[{"role": "user", "content": "a"}]], {}, "needs a chat template"),
        (["a"], {"prompt_name": "qeury"}, "no prompt named 'qeury'. It has .*query"),
    ],
)
def test_a_bad_text_or_option_is_refused_by_name(pooler, texts, options, message):
    with pytest.raises(RequestError, match=message):
        tokenized(load(pooler("bert")), texts, **options)


def test_a_text_may_fill_the_context_and_any_text_can_be_cut_to_it(pooler):
    model = load(pooler("bert"))
    (whole,) = tokenized(model, ["a " * (CONTEXT - 2)])
    (cut,) = tokenized(model, ["a " * 10**7], truncate_prompt_tokens=-1)
    assert cut.ids.tolist() == whole.ids.tolist()
    assert len(cut.ids) == CONTEXT


def test_dimensions_and_normalize(pooler):
    theirs = their_embedder(pooler("bert"))
    with open_rig(pooler("bert")) as rig:
        cut = theirs.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
        np.testing.assert_allclose(rig.pool("embed", TEXTS, dimensions=7), cut, atol=1e-5)
        del theirs[2]
        np.testing.assert_allclose(rig.pool("embed", TEXTS, normalize=False), theirs.encode(TEXTS), atol=1e-4)


def test_a_model_is_not_asked_for_what_it_cannot_do(pooler, llm):
    with pytest.raises(RequestError, match=r"cannot embed\. It can only generate text"):
        llm.embed("a")
    with open_rig(pooler("roberta-labels")) as rig:
        engine = rig.engine
        for call in (
            lambda: engine.generate("a", SamplingParams()),
            lambda: engine.chat([{"role": "user", "content": "a"}]),
            lambda: engine.score("a", ["b"]),
            lambda: engine.embed(["a"]),
            lambda: engine.rerank("a", ["b"]),
        ):
            with pytest.raises(RequestError, match="It can only classify"):
                trio.run(call)


def test_a_folder_as_older_releases_saved_it(copy_of):
    """With a switch for each mode, a norm's gamma and beta, and a setting for lower case."""
    folder = copy_of("xlm-roberta")
    switches = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": True,
        "pooling_mode_cls_token": False,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 60} | switches))
    (folder / "sentence_bert_config.json").unlink()
    (folder / "sentence_xlm-roberta_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(modules))
    theirs = their_embedder(folder).encode(TEXTS)

    def older(name):
        return "roberta." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "Norm.bias", "Norm.beta"
        )

    tensors = load_file(folder / "model.safetensors")
    save_file({older(name): tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    with open_rig(folder) as rig:
        np.testing.assert_allclose(rig.pool("embed", TEXTS, truncate_prompt_tokens=-1), theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "name", "changes"),
    [
        ("xlm-roberta", "tokenizer_config.json", {"add_bos_token": True, "bos_token": "<s>"}),
        ("qwen3", "tokenizer_config.json", {"add_bos_token": False}),
        ("bert", "tokenizer_config.json", {"do_lower_case": False}),
        ("bert", "sentence_bert_config.json", {"do_lower_case": True}),
        (
            "bert",
            "sentence_bert_config.json",
            {"max_seq_length": 50, "tokenizer_args": {"model_max_length": 12}},
        ),
    ],
)
def test_settings_for_the_tokenizer_give_the_ids_of_sentence_transformers(copy_of, variant, name, changes):
    folder = copy_of(variant)
    edit_json(folder / name, **changes)
    theirs = their_embedder(folder)
    ours = tokenized(load(folder), TEXTS, truncate_prompt_tokens=-1)
    assert [each.ids.tolist() for each in ours] == [
        theirs.preprocess([text])["input_ids"][0].tolist() for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        (
            "config.json",
            {"architectures": ["BertForTokenClassification"]},
            "BertForTokenClassification is not",
        ),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling.* makes no sense"),
        ("1_Pooling/config.json", {"pooling_mode": "mean"}, "2_Dense takes 360 values, but is given 60"),
        ("2_Dense/config.json", {"activation_function": "my.Tanh"}, "activation 'my.Tanh'"),
        ("2_Dense/config.json", {"use_residual": True}, "has a residual"),
        ("3_Dense/config.json", {"bias": True}, r"no tensor 3_Dense\.linear\.bias"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "must be positive"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "no prompt 'x'"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(copy_of, name, changes, message):
    folder = copy_of("bert-every-mode")
    edit_json(folder / name, **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda modules: [*modules, {"type": "my.Pooling"}], "has the module 'my.Pooling'"),
        (lambda modules: modules[::-1], "in the order"),
        (lambda modules: [*modules[:2], modules[2] | {"path": "../2_Dense"}], "not a file inside"),
        (lambda modules: [modules[0], modules[1] | {"path": "gone"}], "is missing"),
        (lambda modules: modules[0], "cannot be read as a list of modules"),
    ],
)
def test_modules_that_cannot_be_run_are_refused(copy_of, edit, message):
    path = copy_of("bert-every-mode") / "modules.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    with pytest.raises(StartupError, match=message):
        load(path.parent)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("bert", {"runner": "generate"}, "no head that generates"),
        ("bert", {"enable_lora": True}, "--enable-lora is for one that generates"),
        ("qwen3", {"draft_model": "x"}, "--draft-model is for one that generates"),
        ("qwen3", {"task": "score"}, "no head that classifies or reranks"),
        ("bert-reranker", {"pooling": "mean"}, "Leave out --pooling"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(pooler, variant, options, message):
    with pytest.raises(StartupError, match=message):
        load(pooler(variant), **options)


@torch.no_grad()
def test_a_language_model_embeds_if_an_option_or_its_gguf_file_says_so(tiny, tokenizer, tmp_path):
    ids = tokenizer.encode(QUERY).ids
    model = transformers.AutoModel.from_pretrained(tiny, dtype=torch.float32)
    states = model(torch.tensor([ids])).last_hidden_state[0].numpy()
    path = tmp_path / "embedder.gguf"
    write_gguf(
        shutil.copytree(tiny, tmp_path / "copy"),
        path,
        edit=lambda writer: writer.add_uint32("llama.pooling_type", 3),
    )
    for source, options, expected in (
        (tiny, {"task": "embed"}, states[-1]),
        (tiny, {"pooling": "mean"}, states.mean(0)),
        (path, {}, states[-1] / np.linalg.norm(states[-1])),
    ):
        with open_rig(source, **options) as rig:
            np.testing.assert_allclose(rig.pool("embed", [ids])[0], expected, atol=1e-4)
    assert load(path, runner="generate").tasks == ("generate",)


def test_several_models_divide_the_memory(tiny, pooler):
    given = load(tiny, kv_cache_memory_bytes="24MiB")
    models = [load(tiny), load(pooler("bert")), given, load(tiny), load(pooler("qwen3"))]
    fixed = sum(PROCESSES_BYTES + model.weight_bytes for model in models)

    def kv_bytes(spare):
        return [model.config.kv_bytes for model in divide_memory(models, fixed + spare)]

    assert kv_bytes(1 << 40) == [model.config.kv_bytes for model in models]
    first, encoder, kept, second, decoder = kv_bytes(64 << 20)
    assert (encoder, kept, decoder) == (0, 24 << 20, models[-1].config.kv_bytes)
    assert first + kept + second + decoder <= 64 << 20
    assert min(first, second) > 12 << 20
    with pytest.raises(StartupError, match="beside the other models: Too little memory: --kv-cache-memory"):
        kv_bytes(20 << 20)
    with pytest.raises(StartupError, match="the 5 models and their engines take"):
        kv_bytes(0)
