"""A tokenizer's files as people save and edit them, against transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers
from llguidance import LLTokenizer

from ringmill import StartupError
from ringmill.chat.template import ChatTemplate
from ringmill.loading.tokenizer import Tokenizer, TokenizerFiles
from support.checkpoints import byte_fallback_tokenizer, edit_json

CONFIG = "tokenizer_config.json"
MAP = "special_tokens_map.json"
ROWS = 403
TEXT = "the <new> mill<other> <|im_end|> wheel <think> round<third>, and an added token"
VARIABLES = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"
MESSAGES = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.fixture
def folder_with(tiny, tmp_path):
    def save(files):
        """An object is merged into the file that is there."""
        shutil.copy(tiny / "tokenizer.json", tmp_path)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
        (tmp_path / CONFIG).write_text(json.dumps(config))
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            if path.exists():
                edit_json(path, **content)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return save


def both(folder):
    return Tokenizer(TokenizerFiles.read(folder), ROWS), transformers.AutoTokenizer.from_pretrained(folder)


def listed(content, **flags):
    return {"content": content, "normalized": False, "special": False} | flags


TOKENS = {
    "only in the config": {
        CONFIG: {"added_tokens_decoder": {"401": listed("<other>", special=True), "400": listed("<new>")}}
    },
    "other flags in the config": {
        CONFIG: {"added_tokens_decoder": {"397": listed("<think>", lstrip=True, rstrip=True, special=True)}}
    },
    "added_tokens.json": {"added_tokens.json": {"<other>": 401, "<new>": 400}, MAP: {"pad_token": "<other>"}},
    "only named": {CONFIG: {"image_token": "<third>", "pad_token": "<new>", "bos_token": "<other>"}},
    "a plain token is named": {CONFIG: {"pad_token": "<think>", "bos_token": "round"}},
    "an extra list": {CONFIG: {"additional_special_tokens": ["<other>", "<think>", "<new>"]}},
    "an extra object": {CONFIG: {"extra_special_tokens": {"image_token": "<new>"}}},
    "the map wins": {MAP: {"eos_token": {"content": "<new>", "lstrip": True}}},
    "the map is superseded": {
        CONFIG: {"added_tokens_decoder": {}},
        MAP: {"bos_token": "<new>"},
        "added_tokens.json": {"<other>": 400},
    },
    "special tokens are split": {CONFIG: {"split_special_tokens": True}},
    "a class's default names": {
        CONFIG: {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|endoftext|>"]}
    },
    "a trainer's truncation and padding": {
        "tokenizer.json": {
            "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 90}, "direction": "Left"}
            | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
        },
        CONFIG: {"pad_token": "<unk>"},
    },
}


@pytest.mark.parametrize("case", TOKENS)
def test_ids_text_and_names_are_those_of_transformers(folder_with, case):
    ours, theirs = both(folder_with(TOKENS[case]))
    ids = theirs.encode(TEXT)
    assert ours.encode([TEXT], add_special_tokens=True) == [ids]
    assert ours.decode(np.array(ids), skip_special_tokens=True) == theirs.decode(
        ids, skip_special_tokens=True
    )
    assert ours.eos_id == theirs.eos_token_id
    expected = theirs.apply_chat_template(MESSAGES, chat_template=VARIABLES, tokenize=False)
    assert ChatTemplate(ours, VARIABLES).render(MESSAGES) == expected
    assert LLTokenizer(ours.definition.decode(), eos_token=ours.eos_id).vocab_size == len(theirs)


def test_a_listed_token_that_the_model_has_no_row_for_stays_text(folder_with, tokenizer):
    folder = folder_with({CONFIG: {"additional_special_tokens": ["<new>", "<other>"]}})
    ours = Tokenizer(TokenizerFiles.read(folder), 401)
    assert ours.encode(["<new><other>"], add_special_tokens=False) == [
        [400, *tokenizer.encode("<other>").ids]
    ]


def test_dropout_is_left_off(folder_with, tokenizer):
    model = json.loads(tokenizer.to_str())["model"] | {"dropout": 0.9}
    ours = Tokenizer(TokenizerFiles.read(folder_with({"tokenizer.json": {"model": model}})), ROWS)
    assert ours.encode([TEXT], add_special_tokens=False) == [tokenizer.encode(TEXT).ids]


def test_a_config_that_asks_for_bos_and_names_none_gets_that_of_tokenizer_json(folder_with):
    folder = folder_with({CONFIG: {"add_bos_token": True}})
    byte_fallback_tokenizer().save(str(folder / "tokenizer.json"))
    ours, theirs = both(folder)
    assert ours.encode(["the"], add_special_tokens=True) == [theirs.encode("the")] == [[1, 288]]


FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
NAMED = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "listed for tools"}]
TEMPLATES = {
    "a list": {CONFIG: {"chat_template": NAMED}},
    "an object": {CONFIG: {"chat_template": {"default": "one", "tool_use": "two"}}},
    "a file over a list": {CONFIG: {"chat_template": NAMED}, "chat_template.jinja": "file"},
    "two files": {"chat_template.jinja": "file", FOR_TOOLS: "file for tools"},
    "beside a processor's": {
        CONFIG: {"chat_template": "own"},
        "chat_template.json": {"chat_template": "other"},
    },
}


@pytest.mark.parametrize("case", TEMPLATES)
def test_the_template_is_the_one_that_transformers_picks(folder_with, case):
    ours, theirs = both(folder_with(TEMPLATES[case]))
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(MESSAGES, tools=tools, tokenize=False)
        assert ChatTemplate(ours, None).render(MESSAGES, tools=tools) == expected


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_where_the_tokenizer_has_none(folder_with, file):
    folder = folder_with({file: {"chat_template": "the processor's"}})
    expected = transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    assert ChatTemplate(Tokenizer(TokenizerFiles.read(folder), ROWS), None).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        ("{{ messages[0].content | trim }}.", {}),
        ("{{ messages[0].content }}.", {}),
        ("{{ messages[0].thinking }}{{ messages[0].content }}", {"reasoning": "Hm."}),
        ("{{ messages[0].reasoning_content }}{{ messages[0].content }}", {"thinking": "Hm."}),
        ("{% generation %}{% set x = 1 %}{% endgeneration %}{{ x }}{{ messages[0].content }}", {}),
    ],
)
def test_a_continued_message_renders_as_in_transformers(folder_with, template, fields):
    ours, theirs = both(folder_with({"chat_template.jinja": template}))
    messages = [{"role": "assistant", "content": "So \n"} | fields]
    expected = theirs.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert ChatTemplate(ours, None).render(messages, continue_final_message=True) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({CONFIG: {"added_tokens_decoder": {"400": {}}}}, "lists a token that makes no sense"),
        ({CONFIG: {"added_tokens_decoder": ["<new>"]}}, "lists a token that makes no sense"),
        ({CONFIG: {"additional_special_tokens": [7]}}, "lists a token that makes no sense"),
        ({CONFIG: {"chat_template": [{"name": "default"}]}}, "chat_template makes no sense"),
    ],
)
def test_a_senseless_entry_is_refused(folder_with, files, message):
    with pytest.raises(StartupError, match=message):
        ChatTemplate(Tokenizer(TokenizerFiles.read(folder_with(files)), ROWS), None)
