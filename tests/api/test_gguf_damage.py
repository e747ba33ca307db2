"""GGUF files that are damaged, absurd or of another kind get a quick error that names the cause."""

import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import StartupError
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support.checkpoints import byte_fallback_tokenizer, save_checkpoint
from support.gguf_files import write_gguf

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


def load(path, **options):
    return Model.load(str(path), EngineOptions.checked(options), lambda _: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("small"), "llama", **SMALL)


@pytest.fixture(scope="module")
def intact(folder):
    """A file's bytes, and where each of its header's numbers lies, by the name that it belongs to."""
    path = write_gguf(folder, folder / "intact.gguf", lambda name: Type.Q4_0)
    load(path)
    reader = GGUFReader(path)
    places = {}
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        ends = field.offset + np.cumsum([part.nbytes for part in field.parts[:6]])
        places[field.name] = [field.offset, *ends[:-1].tolist()]
    return path.read_bytes(), places, reader.data_offset


def load_bytes(folder, data):
    (folder / "changed.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        return load(folder / "changed.gguf")
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 16 << 20


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("GGUF.version", 0, b"\0\0\0\3", "version 50331648.*little-endian"),
        ("GGUF.tensor_count", 0, 1 << 40, "claims 1,099,511,627,776 tensors"),
        ("GGUF.kv_count", 0, 1 << 63, "claims .* settings"),
        ("general.architecture", 0, 1 << 50, "header claims .* the limit is"),
        ("general.architecture", 3, 1 << 24, "truncated or damaged"),
        ("general.architecture", 4, b"mamba", "architecture 'mamba', which is not supported.*llama, qwen2"),
        ("general.architecture", 4, b"\x1b[2J!", r"architecture '\\x1b\[2J!'"),
        ("llama.block_count", 3, b"\xff\xff\xff\x7f", "num_hidden_layers is 2,147,483,647, but there are"),
        ("llama.block_count", 2, b"\6\0\0\0", "llama.block_count is a float, not a"),
        ("llama.embedding_length", 3, b"\0\0\0\x40", r"shape \[32\], but .* implies \[1073741824\]"),
        ("llama.attention.head_count", 3, b"\0\0\0\0", "num_attention_heads is 0"),
        ("tokenizer.ggml.tokens", 4, 1 << 33, "claims 8,589,934,592 items in 'tokenizer.ggml.tokens'"),
        ("tokenizer.ggml.pre", 4, b"novel", "unknown pre-tokenizer 'novel'.*--tokenizer"),
        ("tokenizer.ggml.pre", 1, b"T", "no name for its pre-tokenizer.*--tokenizer"),
        ("tokenizer.ggml.model", 4, b"rwkv", "vocabulary of the kind 'rwkv'.*--tokenizer"),
        ("token_embd.weight", 2, b"\x09\0\0\0", "claims 9 dimensions"),
        ("token_embd.weight", 3, 1 << 60, "'token_embd.weight' reaches byte"),
        ("token_embd.weight", 3, 33, "not whole blocks of Q4_0"),
        ("token_embd.weight", 4, b"\x63\0\0\0", "type number 99"),
        ("blk.0.ffn_up.weight", 5, 0, "out of its place"),
        ("blk.0.ffn_up.weight", 1, b"blk.0.ffn_on", "no tensor blk.0.ffn_up.weight"),
    ],
)
def test_a_header_that_is_wrong_is_refused_with_the_cause(folder, intact, name, part, value, message):
    data, places, _ = intact
    place = places[name][part]
    value = struct.pack("<Q", value) if isinstance(value, int) else value
    with pytest.raises(StartupError, match=message):
        load_bytes(folder, data[:place] + value + data[place + len(value) :])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_expert_count(8), "Mixtral is not supported"),
        (lambda writer: writer.add_uint32("prism.hadamard.version", 1), "rotated by a Hadamard transform"),
        (lambda writer: writer.add_type("adapter"), "type 'adapter', and not a model"),
        (lambda writer: writer.add_string("general.architecture", "clip"), "is a vision projector"),
        (lambda writer: writer.add_final_logit_softcapping(30), "final_logit_softcapping = 30.0"),
        (lambda writer: writer.add_causal_attention(False), "is_causal = False"),
        (lambda writer: writer.add_rope_freq_base(1), "rope_theta is 1.0"),
        (lambda writer: writer.add_rope_scaling_factor(1e30), "factor is 1e.30"),
        (
            lambda writer: writer.add_rope_scaling_attn_factors(2),
            "attn_factor is 2.0, which is not supported",
        ),
        (lambda writer: writer.add_rope_freq_base(float("nan")), "rope_theta is nan"),
        (
            lambda writer: writer.add_tensor("output.bias", np.ones(4, "f")),
            "tensor 'output.bias', which is no",
        ),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(folder, tmp_path, edit, message):
    with pytest.raises(StartupError, match=message):
        load(write_gguf(folder, tmp_path / "model.gguf", edit=edit))


def test_another_tokenizer_stands_in_for_one_that_cannot_be_read(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "model.gguf", edit=lambda writer: writer.add_tokenizer_pre("novel"))
    other = byte_fallback_tokenizer()
    other.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(path, tokenizer=tmp_path).tokenizer
    assert tokenizer.encode(["the mill"], add_special_tokens=True) == [other.encode("the mill").ids]


@pytest.mark.parametrize("start", [b"", b"GG", b"<!DOCTYPE html>", b"version https://git-lfs"])
def test_a_failed_download_is_not_taken_for_a_model(folder, start):
    with pytest.raises(StartupError, match="is not a GGUF file"):
        load_bytes(folder, start)


@settings(max_examples=25)
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_called_truncated(folder, intact, data):
    whole, _, header_size = intact
    # The last tensor may be followed by padding.
    size = data.draw(st.integers(4, header_size) | st.integers(4, len(whole) - 32))
    with pytest.raises(StartupError, match="truncated"):
        load_bytes(folder, whole[:size])


@settings(max_examples=100)
@given(st.data())
@pytest.mark.slow
def test_any_change_to_a_header_loads_or_is_refused_in_little_memory(folder, intact, data):
    whole, places, header_size = intact
    numbers = st.sampled_from([0, 1, 2, 7, 9, 255, 1 << 15, (1 << 31) - 1, (1 << 32) - 1, 1 << 62])
    values = st.binary(min_size=1, max_size=8) | numbers.flatmap(
        lambda number: st.sampled_from([struct.pack("<Q", number), struct.pack("<Q", number)[:4]])
    )
    anywhere = st.sampled_from([place for each in places.values() for place in each]) | st.integers(
        0, header_size
    )
    changed = bytearray(whole)
    for place, value in data.draw(st.lists(st.tuples(anywhere, values), min_size=1, max_size=2)):
        changed[place : place + len(value)] = value
    # Any other exception fails the test, and so does `load_bytes` if much was allocated.
    with suppress(StartupError):
        assert load_bytes(folder, changed).config.model.hidden_size == SMALL["hidden_size"]
