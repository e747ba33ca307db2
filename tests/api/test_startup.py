import shutil

import pytest

import ringmill
from ringmill import StartupError
from ringmill.loading import machine
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support.checkpoints import edit_json


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def load(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), print)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mpnet", "architectures": ["MPNetModel"]}, "MPNetModel is not supported"),
        (
            {"architectures": ["LlamaForTokenClassification"]},
            "LlamaForTokenClassification is not supported",
        ),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic is not supported"),
        ({"rope_parameters": {"rope_type": "yarn", "alpha": 2}}, "alpha = 2 is not supported"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping = 30 is not supported"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types = 'linear_attention' is not supported"),
        ({"model_type": "own", "architectures": ["Own"], "auto_map": {}}, "never a model's own code"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "by bitsandbytes.*--quantization int4"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "awq with the version 'gemv'"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "format 'marlin'"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"u": 1}}},
            "with the transform_config",
        ),
        ({"hidden_size": None}, "lacks the setting 'hidden_size'"),
        ({"num_key_value_heads": 4}, "multiple of KV heads"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 101}, r"\[100, 72\], but the model's config implies \[101, 72\]"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        ringmill.LLM(folder)


@pytest.mark.parametrize("name", ["model-00002-*", "config.json", "tokenizer.json", "*.index.json"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (path,) = folder.glob(name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=path.name):
        ringmill.LLM(folder)
    path.unlink()
    with pytest.raises(StartupError, match=path.name):
        ringmill.LLM(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_memory_bytes": "9000TiB"}, "Too little memory"),
        ({"kv_cache_memory_bytes": 100}, "does not hold one block"),
        ({"kv_cache_memory_bytes": "20KiB", "max_model_len": 512}, "512 tokens take 192.0 KiB"),
        ({"kv_cache_memory_bytes": "lots"}, "like 2GiB"),
        ({"max_model_len": 513}, "limit is 512"),
        ({"max_num_seq": 1}, "Did you mean max_num_seqs"),
        ({"backend": "triton", "device": "cpu", "dtype": "bfloat16"}, "--device cpu --dtype float32"),
        ({"backend": "torch", "quantization": "int8"}, "torch backend has no --quantization"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"threads": 0}, "threads must be"),
        ({"tensor_parallel_size": 2}, "tensor parallelism"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        ringmill.LLM(tiny, **options)


def test_pickles_are_refused_with_what_to_use(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(StartupError, match="never pickles"):
        load(folder)


def test_harmless_vllm_options_get_one_warning(tiny, caplog):
    load(tiny, trust_remote_code=True, swap_space=4, tensor_parallel_size=1)
    assert caplog.messages == [
        "Ignoring --trust-remote-code, --swap-space, --tensor-parallel-size: no meaning in ringmill."
    ]


def test_sampling_defaults_come_from_the_model_unless_neutral_ones_are_asked_for(folder):
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20)
    assert load(folder).sampling_defaults.items() >= {"temperature": 0.6, "top_k": 20, "top_p": 1}.items()
    assert (
        load(folder, generation_config="vllm").sampling_defaults.items()
        >= {"temperature": 1, "top_k": 0}.items()
    )


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "50000 100000",
                "pod/app/cpu.max": "max 100000",
                "pod/memory.max": "300000000",
                "pod/app/memory.stat": "anon 1000",
            },
        ),
        (
            "3:cpu,cpuacct:/\n2:memory:/",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "300000000",
                "memory/memory.stat": "total_rss 1000",
            },
        ),
    ],
)
def test_container_limits_are_respected(tiny, tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 299_999_000)
    with pytest.raises(StartupError, match="Too little memory"):
        load(tiny)
