"""Each dialect's parser and grammar, against what its template writes and against the jsonschema package."""

import copy
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import SamplingParams
from support.chats import ASKED, PORT, Chat, calling, calls_in, follows, parse, tool
from support.templates import BY_DIALECT, KNOWS_NO_TOOLS

dialects = pytest.mark.parametrize("dialect", BY_DIALECT)
ONE_CALL_AT_A_TIME = ("llama3", "gpt-oss")
NOTHING_BEFORE_A_CALL = ("llama3", "mistral-list")
BREST = ("tide", {"port": "Brest"})

TEXTS = st.lists(
    st.sampled_from([*"ab7 \n\t\"'\\{}[](),:=<>é🙂", "true", "None", "<tool_call>", "</think>", "\\n"]),
    max_size=6,
).map("".join)
KEYS = st.sampled_from(["a", "B", "port_2", "name", "arguments"])
SCALARS = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.floats(-1e6, 1e6) | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
CALLS = st.lists(
    st.dictionaries(KEYS, st.booleans().flatmap(lambda is_text: TEXTS if is_text else VALUES), max_size=3),
    min_size=1,
    max_size=3,
).map(lambda listed: list(zip(["get", "get_all", "mcp.get-one"], listed, strict=False)))
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null", list: "array"}


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    return {"type": _TYPES[type(value)]}


def check_round_trip(chat, calls, size, is_strict):
    tools = [tool(name, schema_of(arguments), description="", strict=is_strict) for name, arguments in calls]
    text = chat.written(calling(*calls), tools=tools)
    plan = chat.plan(tools=tools)
    message = parse(plan, text)
    assert (calls_in(message), message["content"]) == (calls, None), text
    assert parse(plan, text, size) == message, text
    assert chat.allows(plan, text), text


@dialects
@settings(max_examples=60)
@given(calls=CALLS, size=st.integers(1, 9), is_strict=st.booleans())
def test_calls_that_the_template_writes_are_allowed_and_parse_back(
    chat_with, dialect, calls, size, is_strict
):
    check_round_trip(
        chat_with(dialect), calls[:1] if dialect in ONE_CALL_AT_A_TIME else calls, size, is_strict
    )


@dialects
@settings(max_examples=150)
@given(data=st.data(), size=st.integers(1, 9), finish_reason=st.sampled_from(["stop", "length"]))
def test_any_text_parses_the_same_however_it_is_cut(chat_with, dialect, data, size, finish_reason):
    chat = chat_with(dialect)
    tools = [tool(description="")]
    plan = chat.plan(tools=tools)
    spelling = plan.reply_format.dialect
    call = chat.written(calling(BREST), tools=tools)
    ends = st.integers(0, len(call))
    markers = [
        *spelling.openers,
        spelling.closer,
        *spelling.silent,
        *spelling.thought[:2],
        call,
        *" \n<{}x;[]",
    ]
    piece = st.sampled_from(markers) | st.builds(lambda start, end: call[start:end], ends | st.just(0), ends)
    text = "".join(data.draw(st.lists(piece, max_size=6)))
    assert parse(plan, text, size, finish_reason) == parse(plan, text, None, finish_reason)


TRIP = {
    "properties": {
        "port": {"type": "string", "minLength": 2, "maxLength": 5},
        "code": {"type": "string", "pattern": r"^[A-Z]/\d$"},
        "day": {"type": "string", "format": "date"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "depth": {"type": "integer", "format": "int32", "minimum": 3, "maximum": 9},
        "unit": {"enum": ["m", "7", None, 2.5, [1]]},
        "by_boat": {"type": "boolean"},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/sailor"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False},
        "loads": {
            "type": "object",
            "additionalProperties": {"type": "boolean"},
            "properties": {"a": {"const": 1}},
        },
    },
    "required": ["port", "depth", "crew"],
    "$defs": {
        "named": {"type": "object", "properties": {"name": {"enum": ["Jo"]}}, "required": ["name"]},
        "sailor": {"allOf": [{"$ref": "#/$defs/named"}, {"properties": {"age": {"const": 30}}}]},
    },
}
# A walk that picked only single tokens would never leave a string.
_WAYS_OUT = ['"', "'", '<|"|>', "\n</parameter>", ","]


def random_reply(chat, plan, seed):
    picks = random.Random(seed)
    matcher = chat.matcher(plan)
    ids = []
    for _ in range(3000):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if mask[chat.eos]:
            return chat.tokenizer.decode(np.array(ids))
        step = chat.ids(picks.choice(_WAYS_OUT))
        if not follows(matcher.deep_copy(), step):
            step = [int(picks.choice(np.flatnonzero(mask)))]
        assert follows(matcher, step)
        ids += step
    raise AssertionError("it never ended")


@dialects
def test_whatever_a_forced_call_lets_the_model_write_follows_the_schema(chat_with, dialect):
    closed = copy.deepcopy(TRIP) | {"additionalProperties": False}
    closed["$defs"]["sailor"]["unevaluatedProperties"] = False
    chat = chat_with(dialect)
    tools = [tool("trip", TRIP, description=""), tool(description="")]
    plan = chat.plan(tools=tools, tool_choice={"function": {"name": "trip"}}, thinking_token_budget=0)
    keys = set()
    for seed in range(12):
        text = random_reply(chat, plan, seed)
        ((name, arguments),) = calls_in(parse(plan, text))
        assert name == "trip"
        jsonschema.validate(arguments, closed)
        keys |= arguments.keys()
    assert len(keys) > 6


@dialects
def test_a_call_must_name_a_tool_and_a_strict_one_must_fit_its_schema(chat_with, dialect):
    chat = chat_with(dialect)
    schema = {"properties": {"days": {"type": "integer"}}}
    tools = [tool("strict", schema, description="", strict=True), tool("loose", schema, description="")]
    plan = chat.plan(tools=tools)

    def allows(*call):
        return chat.allows(plan, chat.written(calling(call), tools=tools))

    assert allows("strict", {"days": 7})
    assert not allows("strict", {"days": "some"})
    assert not allows("strict", {"days": 7, "invented": 1})
    # A model whose template knows no tools is held to every schema.
    assert allows("loose", {"days": "some", "invented": 1}) == (dialect != "fallback")
    if dialect == "llama3":  # Without an opener, JSON that names no tool is an answer.
        assert calls_in(parse(plan, '{"name": "other", "parameters": {}}')) == []
        assert chat.allows(plan, '{"name": "other", "age": 7} is JSON')
    else:
        assert not allows("other", {})


@dialects
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_grammar_takes_hundreds_of_tools(chat_with, dialect, is_strict):
    chat = chat_with(dialect)
    tools = [tool(f"mcp__sea__tide_{number}", description="", strict=is_strict) for number in range(300)]
    text = chat.written(calling(("mcp__sea__tide_299", BREST[1])), tools=tools[-1:])
    assert chat.allows(chat.plan(tools=tools), text)


@dialects
def test_free_text_allows_every_token(chat_with, dialect):
    chat = chat_with(dialect)
    matcher = chat.matcher(chat.plan(tools=[tool(description="", strict=True)]))
    for token in [*chat.ids("the 🦩"), 1, 402]:
        assert int.from_bytes(matcher.compute_bitmask(), "little") == 2 ** len(chat.tokenizer.spellings) - 1
        matcher.consume_token(token)


@dialects
def test_tools_work_beside_a_response_format_and_after_a_thought(chat_with, dialect):
    chat = chat_with(dialect)
    tools = [tool(description="")]
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    plan = chat.plan(params=SamplingParams(structured_outputs={"json": schema}), tools=tools)
    answer = {"role": "assistant", "content": '{"name": "<tool_call>[TOOL_CALLS]"}'}
    thoughts = [{}] if dialect in NOTHING_BEFORE_A_CALL else [{}, {"reasoning": "Hm, {"}]
    for thought in thoughts:
        for message in (calling(BREST, **thought), answer | thought):
            text = chat.written(message, tools=tools)
            assert chat.allows(plan, text), text
            parsed = parse(plan, text, 1)
            assert (parsed["content"] or "", parsed.get("reasoning")) == (
                message["content"],
                thought.get("reasoning"),
            )
            assert calls_in(parsed) == calls_in(message)
    assert not chat.allows(plan, chat.written({"role": "assistant", "content": "Words."}, tools=tools))


CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
XML = "<tool_call><function=tide><parameter=port>7</parameter><parameter=days>7</parameter></function>"
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}'


@pytest.mark.parametrize(
    ("dialect", "text", "reasoning", "content", "calls"),
    [
        ("hermes", "\n<think>a < b</think>so <think>", "a < b", "so <think>", []),
        ("hermes", "<think>cut short</thi", "cut short</thi", "", []),
        ("hermes", " <thin", None, " <thin", []),
        ("hermes", f"<think>\nHm\n</think>\n\n{CALL}\n", "Hm", None, [BREST]),
        ("hermes", f"Sure.\n{CALL}\n{CALL} Done. ", None, "Sure. Done. ", [BREST, BREST]),
        ("hermes", f"<think>Use <tool_call>:\n{CALL}\n{CALL}\n", "Use <tool_call>:", None, [BREST, BREST]),
        ("hermes", f"<think>{CALL}</think>No.", CALL, "No.", []),
        ("hermes", f"<think>{CALL} or not", f"{CALL} or not", "", []),
        ("hermes", CALL.replace("Brest", "a\nb"), None, None, [("tide", {"port": "a\nb"})]),
        ("hermes", '<tool_call>[{"arguments": {"port": "Brest"}, "name": "tide"}]', None, None, [BREST]),
        ("hermes", '<tool_call>{"name": "tide"}</tool_call>', None, None, [("tide", {})]),
        ("hermes", "<tool_call>oops</tool_call>!", None, "<tool_call>oops</tool_call>!", []),
        ("hermes", CALL.replace("tide", "other"), None, CALL.replace("tide", "other"), []),
        (
            "llama3",
            '<|python_tag|>{"name": "tide", "parameters": {}}; {"name": "tide"}',
            None,
            None,
            [("tide", {})] * 2,
        ),
        ("llama3", '{"name": "Rome"} is JSON', None, '{"name": "Rome"} is JSON', []),
        ("llama3", "[1] Words", None, "[1] Words", []),
        ("qwen-xml", XML, None, None, [("tide", {"port": "7", "days": 7})]),
        (
            "mistral",
            '[THINK]Hm[/THINK][TOOL_CALLS]tide[CALL_ID]a1[ARGS]{"port":"Brest"}',
            "Hm",
            None,
            [BREST],
        ),
        (
            "lfm2",
            r"<|tool_call_start|>[tide(port='d'Ys\x21', days=(1, 2,))]<|tool_call_end|>Wait.",
            None,
            "Wait.",
            [("tide", {"port": "d'Ys!", "days": [1, 2]})],
        ),
        ("gpt-oss", f"{HARMONY_THOUGHT}<|channel|>final<|message|>Noon.", "Hm", "Noon.", []),
        ("gpt-oss", f"{HARMONY_THOUGHT * 2}<|channel|>final<|message|>Noon.", "Hm\n\nHm", "Noon.", []),
        (
            "gpt-oss",
            f"{HARMONY_THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}",
            "Hm",
            "Wait.",
            [BREST],
        ),
    ],
)
def test_what_models_really_write(chat_with, dialect, text, reasoning, content, calls):
    plan = chat_with(dialect).plan(tools=[tool(description="")])
    message = parse(plan, text)
    assert (message.get("reasoning"), message["content"], calls_in(message)) == (reasoning, content, calls)
    assert parse(plan, text, 1) == message


def test_a_model_that_knows_no_tools_cannot_make_up_a_result(chat_with):
    for dialect in ("hermes", "fallback"):
        chat = chat_with(dialect)
        plan = chat.plan(tools=[tool()])
        assert chat.allows(plan, f"Wait. {CALL}\n{CALL}\n")
        assert chat.allows(plan, f"{CALL}\nIt returned: noon.") == (dialect == "hermes")
        assert chat.allows(plan, f"{CALL}\n\n{CALL}") == (dialect == "hermes")


def test_a_reply_may_end_inside_its_thought_only_after_a_call_that_fits(chat_with):
    chat = chat_with("hermes")
    for options in ({"tools": [tool(strict=True)]}, {"tools": [tool()], "tool_choice": "required"}):
        plan = chat.plan(**options)
        wrong = CALL.replace('"Brest"', "7")
        assert chat.allows(plan, f"<think>A <tool_call> tag, so {CALL}")
        assert not chat.allows(plan, f"<think>{wrong}")
        assert chat.allows(plan, f"<think>{wrong}</think>{CALL}"), "a draft may be anything"
        assert not chat.allows(plan, f"<think>{wrong}\n{CALL}"), "both would count"
        assert chat.allows(plan, f"<think>{wrong} No: {CALL}")
    assert not chat.allows(plan, "<think>No call, then.")
    assert chat.allows(chat.plan(tools=[tool(strict=True)]), "<think>No <tool_call>, then.")


WRONG = '{"name": "tide", "arguments": {"port": 7}}'
WRONG_BACKWARDS = '{"arguments": {"port": 7}, "name": "tide"}'
RIGHT = WRONG.replace("7", '"Brest"')


@pytest.mark.parametrize(
    ("dialect", "structure", "text"),
    [
        ("llama3", None, WRONG_BACKWARDS),
        ("llama3", None, f"[[{WRONG}"),
        ("llama3", None, '{"id": 3, "name": "tide", "height": 5}'),
        ("llama3", None, f"{RIGHT}; {WRONG_BACKWARDS}"),
        ("llama3", {"json_object": True}, WRONG),
        ("llama3", {"json_object": True}, '{"name": "tide", "height": 5}'),
        ("mistral-list", None, f"[TOOL_CALLS][{RIGHT}]\n[{WRONG}]"),
        ("mistral", None, '[TOOL_CALLS]tide[ARGS]{"port": "a"}, tide[ARGS]{"port": 7}'),
        ("hermes", {"regex": "(?s:.*)"}, f"<tool_call>{WRONG}</tool_call>"),
    ],
)
def test_what_the_masks_did_not_check_is_no_call(chat_with, dialect, structure, text):
    chat = chat_with(dialect)
    plan = chat.plan(params=SamplingParams(structured_outputs=structure), tools=[tool(strict=True)])
    assert not chat.allows(plan, text) or parse(plan, text)["content"] == text


STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}


@pytest.mark.parametrize("dialect", ["hermes", "qwen-xml", "lfm2", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (STRINGS, ["a</parameter>b"], [1]),
        ({}, '{"no JSON', '["nor this'),
        ({"anyOf": [STRING, STRINGS]}, ["a"], [1, 2]),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 10}]}, "5", 5),
        (STRING | {"minLength": 1}, 'it\'s\n"C:\\x"', ""),
        ({"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}, "b", "c"),
        ({"allOf": [{"type": "integer", "maximum": 10}, {"type": "number", "maximum": 99}]}, 10, 50),
    ],
)
def test_a_strict_call_that_the_masks_allow_reads_back_valid(chat_with, dialect, schema, right, wrong):
    chat = chat_with(dialect)
    tools = [tool(parameters={"properties": {"v": schema}}, strict=True)]
    plan = chat.plan(tools=tools)
    for value in (wrong, right):
        text = chat.written(calling(("tide", {"v": value})), tools=tools)
        if value is right or chat.allows(plan, text):
            ((_, arguments),) = calls_in(parse(plan, text, 1))
            jsonschema.validate(arguments["v"], schema)
    assert chat.allows(plan, text)
    assert arguments == {"v": right}


def test_arguments_of_any_depth_are_accepted_back(chat_with):
    for arguments in ('{"port": ' + "[" * 300, '{"port": ' + "[" * 300 + "]" * 300 + "}"):
        said = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": arguments}}]}
        assert "[" * 300 in chat_with("hermes").prompt([*ASKED, said, *ASKED])


def test_a_reply_can_reach_min_tokens_after_its_last_call(chat_with):
    chat = chat_with("hermes")
    plan = chat.plan(params=SamplingParams(min_tokens=9), tools=[tool()], parallel_tool_calls=False)
    assert chat.allows(plan, CALL + " " * 99)


@dialects
def test_a_call_that_is_cut_off_anywhere_is_accepted_back(chat_with, dialect):
    chat = chat_with(dialect)
    tools = [tool(description="")]
    plan = chat.plan(tools=tools)
    text = chat.written(calling(BREST), tools=tools)
    for end in range(len(text)):
        message = parse(plan, text[:end], finish_reason="length")
        prompt = chat.prompt([*ASKED, message, {"role": "user", "content": "Go on."}], tools=tools)
        assert ("Bre" in prompt) == ("Bre" in text[:end])


def test_a_response_template_gives_the_markers(model, monkeypatch):
    fields = {
        "thinking": {"open": "<ponder>", "close_pattern": r"</ponder>\s*"},
        "tool_calls": {"open": ["<use>"], "close_pattern": r"<\|used\|>", "content": "json"},
    }
    monkeypatch.setitem(model.tokenizer.config, "response_template", {"fields": fields})
    chat = Chat(model, KNOWS_NO_TOOLS)
    plan = chat.plan(tools=[tool(parameters=PORT)], tool_choice="required")
    text = '<ponder>Hm</ponder><use>{"name": "tide", "arguments": {"port": "Brest"}}<|used|>'
    assert "<use>" in plan.prompt
    assert chat.allows(plan, text)
    assert (parse(plan, text)["reasoning"], calls_in(parse(plan, text))) == ("Hm", [BREST])
