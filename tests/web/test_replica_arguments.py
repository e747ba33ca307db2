"""Ray Serve's arguments, as text from `serve run` and typed from a YAML config. Ray is not started."""

from dataclasses import fields
from pathlib import Path

import pytest

from ringmill import EngineOptions, StartupError
from ringmill.options import JSON_OPTIONS
from ringmill.tools.flags import as_flags, split_engine_flags
from ringmill.web.replica_arguments import read_arguments
from support import plugins


def read(**arguments):
    return read_arguments({"model": "m"} | arguments)


def with_types(options):
    """Python holds that 0 == False and 1 == 1.0, so the types are compared too."""
    return {name: (type(value), value) for name, value in options.items()}


def unusual_value(option):
    """A valid value of the option's declared type. Text is all digits where it can be."""
    if option.metadata["choices"]:
        return option.metadata["choices"][-1]
    if option.type is bool:
        return not option.default
    if option.type is float:
        return 0.5
    if option.type in (int, int | None):
        return 32
    if option.name in JSON_OPTIONS:
        return '{"a": 1}'
    others = {"kv_cache_memory_bytes": "2GiB", "logits_processors": ["a:B"], "lora_modules": ["a=b"]}
    return others.get(option.name, "007")


@pytest.mark.parametrize("option", fields(EngineOptions), ids=lambda option: option.name)
def test_every_option_reads_the_same_as_text_typed_and_as_a_flag(option):
    value = unusual_value(option)
    text = value[0] if isinstance(value, list) else str(value)
    expected = with_types({option.name: value})
    assert with_types(read(**{option.name: text}).options) == expected
    assert with_types(read(**{option.name: value}).options) == expected
    assert with_types(split_engine_flags(as_flags({option.name: value}))[0]) == expected


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *[("enable_prefix_caching", no, False) for no in ("false", "FALSE", "no", "off", "0", 0)],
        *[("enforce_eager", yes, True) for yes in ("true", "yes", "on", "1", 1)],
        ("enable_lora", "false", False),
        ("trust_remote_code", "true", True),
        ("tensor_parallel_size", 1, 1),
        ("gpu_memory_utilization", "1", 1.0),
        ("gpu_memory_utilization", "5e-1", 0.5),
        ("max_logprobs", "-1", -1),
        ("seed", "0", 0),
        ("max_model_len", "8K", 8192),
        ("kv_cache_memory_bytes", 1 << 20, 1 << 20),
        ("revision", 1234567, "1234567"),
        ("chat_template", Path("t.jinja"), "t.jinja"),
        ("logits_processors", "a:B, c:D e:F", ["a:B", "c:D", "e:F"]),
        ("logits_processors", (plugins.Dawdle,), [plugins.Dawdle]),
    ],
)
def test_other_spellings(name, given, expected):
    assert with_types(read(**{name: given}).options) == with_types({name: expected})


def test_null_and_auto_ask_for_the_default():
    given = read(threads=None, max_model_len="auto", max_num_batched_tokens=-1, served_model_name=None)
    assert given.options == {}
    assert given.replicas is None
    assert list(given.settings.api_keys) == list(given.settings.served_model_names) == []


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("enforce_eager", "maybe"),
        ("enforce_eager", ""),
        ("enforce_eager", 2),
        ("enable_prompt_embeds", "true"),
        ("threads", "many"),
        ("threads", "1.5"),
        ("threads", 1.5),
        ("threads", True),
        ("max_model_len", "infk"),
        ("gpu_memory_utilization", "half"),
        ("gpu_memory_utilization", "nan"),
        ("gpu_memory_utilization", True),
        ("kv_cache_memory_bytes", "plenty"),
        ("dtype", ["half"]),
        ("dtype", "float8"),
        ("revision", False),
        ("logits_processors", 3),
        ("replicas", "two"),
        ("replicas", -1),
        ("replicas", True),
        ("model", None),
        ("model", ""),
        ("served_model_name", {"a": "b"}),
        ("api-key", "secret"),
        ("max_num_sequences", "8"),
        *[("api_key", key) for key in ("", "  ", 0, 0.0, False, True, [], ["secret"], {})],
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, given):
    with pytest.raises(StartupError, match=name):
        read(**{name: given})


def test_an_unknown_tool_call_parser_is_refused():
    assert read(tool_call_parser="hermes").settings.tool_call_parser == "hermes"
    with pytest.raises(StartupError, match="tool-call-parser pythonic"):
        read(tool_call_parser="pythonic")


@pytest.mark.parametrize("key", ["0000", "0", "007", "false", "secret", 1234, 1.5])
def test_any_key_that_is_given_is_required(key, caplog):
    assert list(read(api_key=key).settings.api_keys) == [str(key)]
    assert ("Put it in quotes" in caplog.text) == (not isinstance(key, str))


def test_a_null_key_is_the_default_with_a_warning(caplog):
    assert list(read(api_key=None).settings.api_keys) == []
    assert "anyone who can reach" in caplog.text


def test_names_of_digits_stay_as_they_were_written():
    given = read(model="007", served_model_name="000", replicas="2")
    assert (given.model, list(given.settings.served_model_names), given.replicas) == ("007", ["000"], 2)
    assert list(read(served_model_name=["a", 7]).settings.served_model_names) == ["a", "7"]
    assert [read(replicas=count).replicas for count in (3, "auto", "0")] == [3, "auto", None]
