"""Chat templates and special tokens, against transformers."""

import pytest
import transformers

from ringmill import RequestError, SamplingParams
from ringmill.chat.template import ChatTemplate
from ringmill.loading.finding import find_model
from ringmill.loading.tokenizer import Tokenizer, TokenizerFiles
from support import checkpoints
from support.rig import open_rig

DEMANDING = """{{ bos_token }}{{ strftime_now("%Y") }}
{% if tools %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% endif %}
    {% if message.role == "wrong" %}{{ raise_exception("no such role") }}{% endif %}
    [{{ message.role }}] {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ enable_thinking }}{% endif %}
"""
MESSAGES = [
    {"role": "user", "content": "<b>é & ü</b>"},
    {"role": "skip", "content": "x"},
    {"role": "assistant", "content": "So"},
]
TOOLS = [{"type": "function", "function": {"name": "größe", "description": "<a> & 'b'"}}]


@pytest.mark.parametrize("template", [None, DEMANDING, checkpoints.CHATML])
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"add_generation_prompt": True, "tools": TOOLS}, {"enable_thinking": False}),
        ({"continue_final_message": True}, {}),
    ],
)
def test_templates_render_as_in_transformers(template, options, arguments):
    folder = find_model(checkpoints.SMOL, None, print)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(
        MESSAGES, chat_template=template, tokenize=False, **options, **arguments
    )
    ours = ChatTemplate(Tokenizer(TokenizerFiles.read(folder), 10), template)
    assert ours.render(MESSAGES, **options, chat_template_kwargs=arguments) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_template_file_reads_the_same_however_it_was_saved(tiny, tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text(DEMANDING, encoding, newline="\r\n")
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    from_file, literal = (
        ChatTemplate(Tokenizer(TokenizerFiles.read(tiny), 10), given)
        for given in (str(tmp_path / "chat.jinja"), DEMANDING)
    )
    assert from_file.render(parts) == literal.render([{"role": "user", "content": "a\nb"}])
    with pytest.raises(RequestError, match="no such role"):
        from_file.render([{"role": "wrong"}])


def test_a_template_that_writes_bos_gives_one_bos(tmp_path):
    folder = checkpoints.save_checkpoint(
        tmp_path, tokenizer=checkpoints.byte_fallback_tokenizer(), template=DEMANDING
    )
    with open_rig(folder) as rig:
        text = rig.engine.model.chat_template.render(MESSAGES)
        for prompt, chat in ((text, True), ("the", False)):
            ids = rig.submit([prompt], SamplingParams(), chat=chat).prompts[0].ids.tolist()
            assert (ids[0], ids.count(checkpoints.BOS)) == (checkpoints.BOS, 1)
        assert rig.submit([[7]], SamplingParams()).prompts[0].ids.tolist() == [7]
    checkpoints.edit_json(
        folder / "tokenizer_config.json", add_bos_token=False, add_eos_token=True, chat_template=None
    )
    tokenizer = Tokenizer(TokenizerFiles.read(folder), 300)
    assert tokenizer.encode(["the"], add_special_tokens=True) == [[288, checkpoints.EOS]]
    with pytest.raises(RequestError, match="--chat-template"):
        ChatTemplate(tokenizer, None).render(MESSAGES)
