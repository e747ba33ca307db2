"""Configs and weights as people save them, against transformers."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save, save_file

from ringmill import RequestError, SamplingParams, StartupError
from ringmill.actors.model.stored import StoredTensor
from ringmill.loading.config import interpret_settings
from ringmill.loading.files import read_json
from ringmill.loading.source import open_source
from ringmill.loading.weights import stage
from ringmill.options import EngineOptions
from ringmill.startup import load_model
from support import oracle
from support.checkpoints import EOS, SPECIAL, YARN, edit_json
from support.hub import open_hub
from support.rig import open_rig

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
INDEX = "model.safetensors.index.json"
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=5)


def load(folder):
    return load_model(str(folder), EngineOptions.checked({"kv_cache_memory_bytes": "64MiB"}), print)


def assert_equal_to_transformers(folder):
    with open_rig(folder) as rig:
        oracle.assert_greedy(folder, *rig.generate(oracle.random_prompts([12]), GREEDY))
        return rig.engine.model


@pytest.fixture(scope="module")
def weights(tiny):
    """Those of a model whose config ties its head, so that they have none."""
    return {name: tensor for path in tiny.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.fixture
def save_folder(tiny, weights, tmp_path_factory):
    def save(tensors=weights, **config):
        folder = tmp_path_factory.mktemp("folder")
        shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
        edit_json(folder / "config.json", **config)
        return folder

    return save


@pytest.fixture(scope="module")
def tables(weights):
    """The weights with each of the ways to save a head."""
    table = weights[EMBEDDINGS]
    other = table.clone()
    other[-1] *= 3  # Only the last row differs.
    rest = {name: tensor for name, tensor in weights.items() if name != EMBEDDINGS}
    return {
        "no head": weights,
        "a copy": weights | {HEAD: table},
        "a wider copy": weights | {HEAD: table.float()},
        "only a head": rest | {HEAD: table.flip(0)},
        "one row differs": weights | {HEAD: other},
        "its own head": weights | {HEAD: table.flip(0)},
    }


@pytest.mark.parametrize("case", ["a copy", "a wider copy", "only a head", "one row differs", "its own head"])
def test_a_head_is_tied_where_transformers_ties_it(save_folder, tables, case):
    folder = save_folder(tables[case])
    model = assert_equal_to_transformers(folder)
    theirs = oracle.reference(folder)
    is_tied = theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert len(model.tensors.keys() & {EMBEDDINGS, HEAD}) == (1 if is_tied else 2)


def test_a_quantized_head_is_used_under_a_config_that_ties_it(save_folder, weights):
    head = {HEAD: weights[EMBEDDINGS].to(torch.float8_e4m3fn), "lm_head.weight_scale": torch.ones(1)}
    folder = save_folder(weights | head, quantization_config={"quant_method": "fp8"})
    assert load(folder).tensors[HEAD].dtype == "FP8"


def test_a_copy_is_compared_again_only_once_its_file_has_changed(save_folder, tables, monkeypatch):
    folder = save_folder(tables["a copy"])
    assert open_source(folder).model.tied_embeddings
    with monkeypatch.context() as patch:
        patch.delattr(StoredTensor, "read")
        assert open_source(folder).model.tied_embeddings
    (folder / "model.safetensors").write_bytes(save(tables["its own head"]))
    assert not open_source(folder).model.tied_embeddings


def staged_tables(model, source):
    """The embeddings and the head that an update would serve."""
    with stage(model, source, None) as file:
        tensors = load_file(f"/proc/self/fd/{file.fileno()}")
    assert tensors.keys() == model.tensors.keys()
    embeddings = tensors.get(EMBEDDINGS, tensors.get(HEAD))
    return embeddings.tolist(), tensors.get(HEAD, embeddings).tolist()


@pytest.mark.parametrize("served", ["a copy", "only a head", "one row differs"])
def test_an_update_gives_the_trainers_tables_or_is_refused(save_folder, tables, served):
    model = load(save_folder(tables[served]))
    for case in ("no head", "a wider copy", "only a head", "its own head"):
        folder = save_folder(tables[case])
        theirs = oracle.reference(folder)
        expected = theirs.model.embed_tokens.weight.tolist(), theirs.lm_head.weight.tolist()
        for source in (folder, theirs.state_dict()):
            if case == "its own head" and served != "one row differs":
                with pytest.raises(RequestError, match=r"differs from .* one table for both"):
                    staged_tables(model, source)
            else:
                assert staged_tables(model, source) == expected, case


@pytest.mark.parametrize(
    "prefix", ["", "model.model.", "language_model.model.model.", "model.language_model.language_model."]
)
def test_a_decoder_loads_under_any_wrapper(save_folder, weights, prefix):
    folder = save_folder({prefix + name.removeprefix("model."): weights[name] for name in weights})
    assert load(folder).tensors.keys() == weights.keys()


def test_config_json_may_name_the_file_of_weights(save_folder, tables):
    folder = save_folder(transformers_weights="best.safetensors")
    (folder / "best.safetensors").write_bytes(save(tables["only a head"]))
    assert_equal_to_transformers(folder)


@pytest.mark.parametrize("named_in", [INDEX, "config.json"])
def test_weights_outside_the_folder_are_refused(save_folder, named_in):
    folder = save_folder()
    outside = save_folder() / "model.safetensors"
    (folder / "model.safetensors").unlink()
    for name in (str(outside), f"../{outside.parent.name}/{outside.name}", "", "a\0"):
        if named_in == INDEX:
            (folder / INDEX).write_text(json.dumps({"weight_map": {EMBEDDINGS: name}}))
        else:
            edit_json(folder / "config.json", transformers_weights=name)
        with pytest.raises(StartupError, match=f"{named_in} names .* not a file inside the model's folder"):
            open_source(folder)


@pytest.mark.parametrize(
    ("variant", "changes", "warning"),
    [
        ("llama", {"rope_scaling": YARN | {"attn_factor": 0.5}}, "attn_factor is ignored"),
        ("llama3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_theta is lost"),
        ("olmo3", {"original_max_position_embeddings": 16}, ""),
        ("llama", {"unused": [math.inf, math.nan, {"__float__": "Infinity"}]}, ""),
    ],
)
def test_an_edited_config_means_what_it_does_to_transformers(
    checkpoint, tmp_path, caplog, variant, changes, warning
):
    shutil.copytree(checkpoint(variant), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    assert_equal_to_transformers(tmp_path)
    assert warning in caplog.text


def test_null_kv_heads_are_as_many_as_the_heads(tiny):
    changes = {"model_type": "smollm3", "architectures": None, "num_key_value_heads": None}
    settings = read_json(tiny / "config.json") | changes
    expected = transformers.AutoConfig.for_model(**settings).num_key_value_heads
    assert interpret_settings(settings, tiny).layers[0].kv_heads == expected


def test_one_rope_for_a_family_that_has_two_is_that_of_the_full_layers(checkpoint):
    folder = checkpoint("olmo3")
    settings = read_json(folder / "config.json")
    flat = settings | {"rope_parameters": settings["rope_parameters"]["full_attention"]}
    assert interpret_settings(flat, folder) == interpret_settings(settings, folder)


@pytest.mark.parametrize(("for_generation", "from_configs"), [([6, 7], {6, 7}), (None, {7, 8, 9})])
def test_the_tokenizers_eos_ends_a_turn_beside_the_configs(tiny, save_folder, for_generation, from_configs):
    text = read_json(tiny / "config.json") | {"eos_token_id": [8, 9]}
    folder = save_folder(model_type="mistral3", eos_token_id=7, text_config=text)
    edit_json(folder / "generation_config.json", eos_token_id=for_generation)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": SPECIAL[0]}))
    with open_rig(folder) as rig:
        for token in (6, 7, 8, 9, EOS, 0, 10):
            (result,) = rig.generate([[5]], SamplingParams(max_tokens=2, logit_bias={token: 100}))
            assert (result.outputs[0].finish_reason == "stop") == (token in {*from_configs, EOS, 0}), token


def test_without_a_generation_config_the_defaults_are_those_of_config_json(save_folder):
    folder = save_folder(temperature=0.5, top_k=3, do_sample=True)
    assert load(folder).sampling_defaults["top_k"] == 0
    (folder / "generation_config.json").unlink()
    theirs = oracle.reference(folder).generation_config
    ours = load(folder).sampling_defaults
    assert (ours["temperature"], ours["top_k"]) == (theirs.temperature, theirs.top_k) == (0.5, 3)


def test_an_adapter_is_never_passed_over_in_silence(save_folder, caplog):
    folder = save_folder()
    (folder / "adapter_config.json").write_text("{}")
    open_source(folder)
    assert "is not applied" in caplog.text
    (folder / "config.json").unlink()
    with pytest.raises(StartupError, match="an adapter and not a whole model"):
        open_source(folder)


@pytest.mark.slow
def test_the_download_follows_the_index(tiny, weights, tmp_path):
    small = {path.name: path.read_bytes() for path in tiny.glob("*.json") if path.name != INDEX}
    small |= {"additional_chat_templates/tool_use.jinja": b"for tools", "added_tokens.json": b"{}"}
    names = ["model.safetensors-00001-of-00002.safetensors", "parts [bf16]/2.safetensors"]
    places = {name: names[number % 2] for number, name in enumerate(weights)}
    shards = {file: save({name: weights[name] for name in places if places[name] == file}) for file in names}
    sharded = shards | {INDEX: json.dumps({"weight_map": places}).encode()}
    whole = {"model.safetensors": save(weights)}
    unused = dict.fromkeys(
        ["consolidated.safetensors", "original/model.safetensors", "model-old.safetensors"], b""
    )
    config = read_json(tiny / "config.json") | {"transformers_weights": "best.safetensors.index.json"}
    chosen = shards | {
        "best.safetensors.index.json": sharded[INDEX],
        "config.json": json.dumps(config).encode(),
    }
    repositories = {
        "owner/sharded": small | sharded | unused,
        "owner/both": small | sharded | whole,
        "owner/chosen": small | whole | chosen,
        "owner/unfinished": small | {INDEX: sharded[INDEX], names[0]: shards[names[0]]},
    }
    script = f"""
from ringmill import StartupError
from ringmill.loading.finding import find_model
from ringmill.loading.source import open_source
for name in {list(repositories)}:
    try:
        print(len(open_source(find_model(name, None, lambda _: None)).checkpoint.tensors))
    except StartupError as error:
        print(error)
"""
    with open_hub(repositories, tmp_path) as hub:
        *counts, refusal = hub.run(script)
    assert counts == [str(len(weights))] * 3
    assert f"lacks '{names[1]}', which its index" in refusal
    expected = [*small, *sharded, *small, *whole, *(small | chosen), *small, INDEX]
    assert sorted(filter(None, hub.fetched)) == sorted(expected)


@pytest.mark.slow
def test_an_embedder_that_transformers_cached_gets_the_files_that_say_how_it_pools(pooler, tmp_path):
    def files_of(folder):
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}

    repositories = {
        "owner/dense": files_of(pooler("bert-every-mode")),
        "owner/bare": files_of(pooler("roberta")),
    }
    as_transformers_does = f"""
from huggingface_hub import snapshot_download
for name in {list(repositories)}:
    snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*"])
"""
    script = f"""
from ringmill import EngineOptions
from ringmill.loading.model import Model
for name in {list(repositories)}:
    print(Model.load(name, EngineOptions(), lambda _: None).pooling.size)
"""
    with open_hub(repositories, tmp_path) as hub:
        assert hub.run(as_transformers_does + script) == ["30", "60"]
        hub.fetched.clear()
        assert hub.run(script) == ["30", "60"]
        assert hub.fetched == []
