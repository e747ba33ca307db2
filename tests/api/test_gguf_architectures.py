"""The forms in which converters of different ages write an architecture, and headers that do not fit one."""

from contextlib import suppress

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import SamplingParams, StartupError
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.gguf.header import read_gguf_header
from ringmill.actors.model.gguf.tensors import gguf_tensors
from ringmill.loading.gguf.config import gguf_model_config, gguf_settings
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.inventory import Inventory
from support import oracle
from support.checkpoints import YARN, save_checkpoint
from support.gguf_files import AS_LLAMA_CPP_ASSUMES, WIDE, write_gguf
from support.rig import open_rig

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1)


def checkpoint(folder, variant, **overrides):
    return save_checkpoint(folder, variant, **AS_LLAMA_CPP_ASSUMES.get(variant, {}) | overrides)


def run(path):
    with open_rig(path, max_logprobs=-1, max_model_len=100, max_num_seqs=4) as rig:
        return rig.generate(oracle.random_prompts([40]), PARAMS)[0]


def remove(writer, *keys):
    for key in keys:
        del writer.kv_data[0][f"{writer.arch}.{key}"]


def rename(writer, architecture):
    (settings,) = writer.kv_data
    writer.kv_data = [{key.replace(f"{writer.arch}.", f"{architecture}."): settings[key] for key in settings}]
    writer.add_string("general.architecture", architecture)


def with_a_drafting_layer(writer):
    writer.add_block_count(4)
    writer.add_nextn_predict_layers(1)
    writer.add_array("qwen35.attention.recurrent_layers", [True, False, True, False])
    for name in ("nextn.enorm", "attn_norm"):
        writer.add_tensor(f"blk.3.{name}.weight", np.ones(72, "f"))


def with_an_interval_and_the_gate_as_a_vector(writer):
    remove(writer, "attention.recurrent_layers")
    writer.add_full_attention_interval(2)
    for layer in range(2):
        gate = writer.tensors[0][f"blk.{layer}.ffn_gate_inp_shexp.weight"]
        gate.shape = gate.shape[1:]


def with_keys_that_are_never_read(writer):
    for name, shape in {"attn_k": (48, 72), "attn_v": (48, 72), "attn_k_norm": 24}.items():
        writer.add_tensor(f"blk.3.{name}.weight", np.ones(shape, "f"))


def with_the_attention_factor_under_its_old_key(writer):
    remove(writer, "rope.scaling.yarn_attn_factor")
    writer.add_rope_scaling_attn_factors(1.5)


def with_heads_by_layer(writer):
    writer.add_head_count([6, 6])
    writer.add_head_count_kv([2, 2])


# For each: the variant, changes to its config, and changes to the file. All are written with tensors joined.
FORMS = {
    "qwen3.5-drafting": ("qwen3.5", {}, with_a_drafting_layer),
    "qwen3.5-interval": ("qwen3.5-moe", {}, with_an_interval_and_the_gate_as_a_vector),
    "gemma4-unread-keys": ("gemma4", {}, with_keys_that_are_never_read),
    "gpt-oss-no-truncate": ("gpt-oss", {}, lambda writer: remove(writer, "rope.scaling.yarn_truncate")),
    "olmo3-old-factor": (
        "olmo3",
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        with_the_attention_factor_under_its_old_key,
    ),
    "granite4-lists": ("granite", {}, with_heads_by_layer),
    "smollm3-no-pattern": (
        "smollm3",
        {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
        lambda writer: remove(writer, "attention.rope_pattern"),
    ),
    "mistral-small": ("mistral", {}, lambda writer: rename(writer, "mistral3")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_each_form_of_a_file_matches_transformers(tmp_path, form):
    variant, overrides, edit = FORMS[form]
    folder = checkpoint(tmp_path, variant, **overrides)
    oracle.assert_greedy(folder, run(write_gguf(folder, tmp_path / "model.gguf", edit=edit, fuse=True)))


# Every expert is chosen, because rounding could otherwise change the choice, and that is no small change.
@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("qwen3.5", {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 64}),
        ("gemma4", {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 256}),
        ("gpt-oss", {"head_dim": 64, "num_local_experts": 2}),
    ],
    ids=["qwen3.5", "gemma4", "gpt-oss"],
)
@pytest.mark.slow
def test_quantized_matrices_stay_quantized_and_close(tmp_path, caplog, variant, shape):
    def type_of(name):
        if "ffn_gate_inp" in name:
            return Type.F32
        if "_exps" in name:
            return Type.MXFP4
        return Type.Q6_K if any(part in name for part in ("embd", "attn_qkv", "attn_v")) else Type.Q4_K

    folder = checkpoint(tmp_path, variant, **WIDE | shape)
    result = run(write_gguf(folder, tmp_path / "model.gguf", type_of))
    assert "Widened" not in caplog.text
    assert 1e-7 < oracle.mean_divergence(folder, [result]) < 5e-3


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """Each variant's file and its header."""
    found = {}
    for variant in ("qwen3.5-moe", "gemma4", "gemma4-moe", "lfm2-moe", "gpt-oss", "ministral3", "granite"):
        folder = checkpoint(tmp_path_factory.mktemp("header"), variant)
        path = write_gguf(folder, folder / "model.gguf", fuse=variant != "lfm2-moe")
        found[variant] = path, read_gguf_header(path)
    return found


def interpret(path, header, changes):
    """Load all but the tokenizer, with changes to settings whose keys follow the architecture's name."""
    architecture = header.metadata["general.architecture"]
    values = header.metadata | {f"{architecture}.{key}": value for key, value in changes.items()}
    tensors = gguf_tensors([header._replace(metadata=values)], str(path))
    metadata = Metadata(path, values)
    model = gguf_model_config(gguf_settings(metadata, tensors), metadata, tensors)
    Inventory(model, Checkpoint(str(path), tensors))


@pytest.mark.parametrize(
    ("variant", "key", "value", "message"),
    [
        ("qwen3.5-moe", "nextn_predict_layers", 9, "num_hidden_layers is -7"),
        ("qwen3.5-moe", "ssm.time_step_rank", 0, "linear_num_value_heads is 0"),
        ("qwen3.5-moe", "ssm.conv_kernel", None, "qwen35moe.ssm.conv_kernel is missing"),
        ("qwen3.5-moe", "attention.recurrent_layers", np.ones(3, bool), "has 3 numbers, not 2"),
        ("gemma4", "feed_forward_length", np.ones(4), "feed_forward_length is a list of floats"),
        (
            "gemma4",
            "feed_forward_length",
            np.array([100, 100, 100, 100]),
            r"blk.2.ffn_gate.weight .* has the shape",
        ),
        ("gemma4", "attention.shared_kv_layers", 4, "num_kv_shared_layers leaves a type of layer"),
        ("gemma4", "rope.dimension_count_swa", 6, "dimension_count_swa is not the size of a head"),
        ("lfm2-moe", "expert_gating_func", 1, "expert_gating_func is 1, which is not supported"),
        ("lfm2-moe", "attention.sliding_window", 8, "gives LFM2 a window"),
        ("gpt-oss", "attention.sliding_window_pattern", 0, "sliding_window_pattern is 0"),
        ("granite", "rope.scaling.finetuned", False, "turns the rope off"),
        ("granite", "expert_count", 4, "granite has experts"),
    ],
)
def test_settings_that_do_not_fit_are_refused_with_the_cause(headers, variant, key, value, message):
    with pytest.raises(StartupError, match=message):
        interpret(*headers[variant], {key: value})


def test_gemma4s_divisors_must_be_those_of_a_proportional_rope(headers, tmp_path):
    path, header = headers["gemma4"]
    data = bytearray(path.read_bytes())
    offset = header.entries["rope_freqs.weight"].stored.offset
    data[offset + 4 : offset + 8] = np.float32(2).tobytes()
    changed = tmp_path / "model.gguf"
    changed.write_bytes(data)
    with pytest.raises(StartupError, match="not that of a proportional rope"):
        interpret(changed, read_gguf_header(changed), {})


NUMBERS = st.sampled_from([0, 1, 2, 3, 7, -1, (1 << 31) - 1, 1 << 62])
VALUES = (
    NUMBERS
    | st.lists(NUMBERS, min_size=2, max_size=4).map(np.array)
    | st.sampled_from([None, True, "text", 0.0, -1.0, 1e30, float("nan")])
)


@settings(max_examples=200)
@given(st.data())
def test_any_change_to_an_architectures_settings_loads_or_is_refused(headers, data):
    path, header = headers[data.draw(st.sampled_from(sorted(headers)))]
    prefix = header.metadata["general.architecture"] + "."
    keys = [key.removeprefix(prefix) for key in header.metadata if key.startswith(prefix)]
    with suppress(StartupError):
        interpret(path, header, data.draw(st.dictionaries(st.sampled_from(keys), VALUES, max_size=2)))
