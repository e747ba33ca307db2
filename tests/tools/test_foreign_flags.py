"""The command lines of vLLM's and llama.cpp's servers."""

import json
import pickle
import shlex
from dataclasses import replace

import msgspec
import pytest

from ringmill import SamplingParams, StartupError
from ringmill.loading.config import interpret_settings
from ringmill.loading.model import Model
from ringmill.loading.overrides import overridden
from ringmill.options import EngineOptions
from ringmill.tools.config_file import with_config_file
from ringmill.tools.flags import split_engine_flags
from ringmill.tools.llama_flags import without_llama_flags


def read(command):
    """The engine's options, and the words that are left for the server."""
    options, rest = split_engine_flags(
        with_config_file(without_llama_flags(["serve", *shlex.split(command)]))
    )
    return EngineOptions.checked(options), rest[1:]


def test_a_llama_server_command_is_translated(caplog):
    options, rest = read(
        "-hf owner/repo:Q8_0 -a mill -c 8192 -t 4 -np 2 -ngl 99 -fa on --jinja --no-mmap -ub 512 "
        "-s -1 --port 9 "
        "--temp 0.6 --top-k=20 -n -1 -ctk f16 -md small.gguf --chat-template-kwargs '{\"a\": 1}'"
    )
    assert rest == ["--model=owner/repo:Q8_0", "--served-model-name=mill", "--port", "9"]
    assert options == EngineOptions(
        max_model_len=8192,
        threads=4,
        max_num_seqs=2,
        override_generation_config={"temperature": 0.6, "top_k": 20},
        kv_cache_dtype="float16",
        draft_model="small.gguf",
        default_chat_template_kwargs={"a": 1},
    )
    assert "-ngl, -fa, --jinja, --no-mmap, -ub" in caplog.text
    assert read("-m a.gguf -c 0 -fa -ngl 0") == (EngineOptions(device="cpu"), ["--model=a.gguf"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path, encoding):
    text = """
        model: owner/repo
        api-key: 0123
        served_model_name: [a, b]
        port: 1
        max-model-len: 8k
        speculation: off
        enable-prefix-caching: false
        enforce-eager: true
        enable-admin-api: false
        seed: null
        tensor-parallel-size: 4
        lora-modules: [a=b, {name: c, path: d}]
        hf-overrides: {rope_theta: 5.0}
    """
    (path := tmp_path / "config.yaml").write_text(text, encoding, newline="\r\n")
    options, rest = read(f"--config {path} --port 2 --no-enforce-eager -tp 1")
    assert rest == [
        "--port",
        "2",
        "--model=owner/repo",
        "--api-key=0123",
        "--served-model-name=a",
        "--served-model-name=b",
    ]
    assert options == EngineOptions(
        max_model_len=8000,
        speculation="off",
        enable_prefix_caching=False,
        lora_modules={"a": "b", "c": "d"},
        hf_overrides={"rope_theta": 5.0},
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--lora a.gguf", "--lora cannot be honoured"),
        ("--mmproj a.gguf", "images"),
        ("-ctk q8_0", "-ctk cannot be 'q8_0'"),
        ("--temp warm", "must be a number"),
        ("--temp 1 --override-generation-config {}", "not both"),
        ("-c", "needs a value"),
        ("--config nowhere.yaml", "cannot be read"),
        ("--hf-overrides [1]", "JSON object"),
        ("--logprobs-mode raw_logits", "cannot be 'raw_logits'"),
        ("--kv-transfer-config {}", "--kv-transfer-config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(command, message):
    with pytest.raises(StartupError, match=message):
        read(command)


def test_overrides_reach_the_model_and_its_defaults(tiny):
    def load(**options):
        return Model.load(str(tiny), EngineOptions.checked(options), print)

    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 512}
    model = load(
        hf_overrides=json.dumps({"rope_parameters": rope, "max_position_embeddings": 1024}),
        override_generation_config={"top_k": 7, "eos_token_id": [9]},
        generation_config="vllm",
    )
    assert (model.config.max_model_len, model.config.model.layers[0].rope["rope_type"]) == (1024, "yarn")
    assert (model.sampling_defaults["top_k"], model.config.eos_ids[0]) == (7, 9)
    scaling = {"type": "linear", "factor": 2.0}
    for overrides, expected in [
        ({"rope_theta": 7.0}, ("default", 7.0)),
        ({"rope_scaling": scaling}, ("linear", 5.0)),
        ({"rope_scaling": scaling, "rope_theta": 7.0}, ("linear", 7.0)),
    ]:
        saved = overridden(model.settings, {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}})
        found = interpret_settings(overridden(saved, overrides), tiny).layers[0].rope
        assert (found["rope_type"], found["rope_theta"]) == expected
    for overrides, message in [
        ({"num_beams": 2}, "num_beams"),
        ({"top_p": 5}, "top_p"),
        ({"max_new_tokens": 0}, "above 0"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(override_generation_config=overrides)


def test_the_engines_logprobs_mode_holds_only_where_a_request_has_chosen_none():
    for given, expected in (({}, "the engine's"), ({"logprobs_mode": "raw_logprobs"}, "raw_logprobs")):
        params = SamplingParams(**given)
        assert json.loads(msgspec.json.encode(params))["logprobs_mode"] == "raw_logprobs"
        for each in (params, replace(params, n=2), pickle.loads(pickle.dumps(params))):
            assert each.logprobs_mode_or("the engine's") == expected
