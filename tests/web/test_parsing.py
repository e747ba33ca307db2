"""The parser of what a model says, and the writing of floats as JSON."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.chat.parser import Arguments, Call, Content, Parser
from ringmill.web.openai.json_kernels import JsonTable, TokenLogprobs, write_completion

F = '{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}'
G = '{"arguments": {"b": [1]}, "name": "g"}'
CALL_F = ["f", '{"a": "}\\"</tool_call>"}']
CALL_G = ["g", '{"b": [1]}']


def parse(pieces, call_format, is_thinking=False):
    parser = Parser(may_think=True, is_thinking=is_thinking, call_format=call_format, tools={"f", "g"})
    reasoning = ""
    content = ""
    calls = []
    for number, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, final=number == len(pieces)):
            if isinstance(part, Call):
                calls.append([part.name, ""])
            elif isinstance(part, Arguments):
                calls[part.number][1] += part.text
            elif isinstance(part, Content):
                content += part.text
            else:
                reasoning += part.text
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("call_format", "text", "expected"),
    [
        (None, "\n<think>a < b</think>so <think>", ("a < b", "so <think>", [])),
        (None, "<think>cut short</thi", ("cut short</thi", "", [])),
        (None, " <thin", ("", " <thin", [])),
        (
            "hermes",
            f"Sure.<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            ("", "Sure.", [CALL_F, CALL_G]),
        ),
        ("hermes", f"<think>hm</think><tool_call>{F}</tool_call> done", ("hm", " done", [CALL_F])),
        ("hermes", "<tool_call>oops</tool_call>!", ("", "<tool_call>oops</tool_call>!", [])),
        (
            "hermes",
            '<tool_call>{"name": "h", "arguments": {}}',
            ("", '<tool_call>{"name": "h", "arguments": {}}', []),
        ),
        ("json", '<|python_tag|>{"name": "f", "parameters": {}}; ' + G, ("", "", [["f", "{}"], CALL_G])),
        ("json", f"[{F}, {F}]", ("", "", [CALL_F, CALL_F])),
        ("json", '{"name": "Rome"} is JSON', ("", '{"name": "Rome"} is JSON', [])),
        ("json", "[1] Words", ("", "[1] Words", [])),
    ],
)
def test_whole_or_by_the_character(call_format, text, expected):
    assert parse([text], call_format) == parse(list(text), call_format) == expected


def test_a_prompt_may_have_opened_the_thought():
    assert parse(["hm</think>yes"], None, is_thinking=True) == ("hm", "yes", [])


@settings(max_examples=1000)
@given(
    parts=st.lists(
        st.sampled_from(
            [F, G, "<tool_call>", "</tool_call>", "<think>", "</think>", *" \n<{}x;[", "<|python_tag|>"]
        ),
        max_size=8,
    ),
    call_format=st.sampled_from([None, "hermes", "json"]),
    size=st.integers(1, 9),
)
def test_the_parts_do_not_depend_on_how_the_text_is_cut(parts, call_format, size):
    text = "".join(parts)
    pieces = [text[at : at + size] for at in range(0, len(text) + 1, size)]
    assert parse(pieces, call_format) == parse([text], call_format)


@settings(max_examples=300)
@given(st.lists(st.floats(width=32) | st.floats(-30, 0, width=32), min_size=1))
def test_any_float32_is_written_as_json_that_reads_back_the_same(values):
    values = np.float32([*values, *(-(10.0**power) for power in range(-45, 5))])
    values = np.concatenate([values, np.nextafter(values, np.float32(0))])
    zeros = np.zeros(len(values), np.int32)
    out = np.empty(100 * len(values), np.uint8)
    names = JsonTable(np.array([0, 3]), np.frombuffer(b'"a"', np.uint8))
    size = write_completion(
        out, TokenLogprobs(zeros, zeros.reshape(-1, 1), values.reshape(-1, 1)), names, zeros, 0
    )
    written = json.loads(out[:size].tobytes())
    assert (
        np.float32(written["token_logprobs"]).tolist()
        == np.clip(np.nan_to_num(values, nan=-9999), -9999, 9999).tolist()
    )
    assert list(itertools.chain(*map(dict.values, written["top_logprobs"]))) == written["token_logprobs"]
