"""Small chat templates, each of which spells calls as one family does and has that family's blind spots."""

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
_ASSISTANT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def chatml(calls, thought="", before="", opening=_ASSISTANT):
    """`calls` shows those of the message `m`, and `thought` its thought."""
    return (
        f"{before}{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{thought}{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        f"<|im_end|>\n{{% endfor %}}{opening}"
    )


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{% if not loop.first %}}{{{{ {between!r} }}}}{{% endif %}}{call}{{% endfor %}}"
    )


def _python(value):
    return (
        "{{ f.name }}({% for k, v in f.arguments.items() %}"
        f"{{{{ k }}}}={{{{ {value} }}}}{{{{ ', ' if not loop.last }}}}{{% endfor %}})"
    )


_HERMES_CALLS = _each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")
_XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
_GEMMA_VALUE = """{% macro value(v) -%}
{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}"""
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine letters or digits') }}{% endif %}"
_TAKE_TURNS = (
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if not m.content %}{{ raise_exception('a message is empty') }}{% endif %}{% endfor %}"
)
_ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('system comes first') }}{% endfor %}"
)
_OPENS_THE_THOUGHT = (
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"
)

HERMES = chatml(_HERMES_CALLS, _THOUGHT)
THINKS_FIRST = chatml(_HERMES_CALLS, _THOUGHT, opening=_OPENS_THE_THOUGHT)
KNOWS_NO_TOOLS = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + _ASSISTANT
)
HARMONY = (
    "{% if tools %}{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
    "{% endfor %}{% endif %}Reasoning: {{ reasoning_effort | default('medium') }}"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.content %}<|start|>assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
    "{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
LLAMA3 = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}"
    "{{ raise_exception('one call at a time') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}" + _ASSISTANT
)
MISTRAL_LIST = chatml(
    "[TOOL_CALLS][" + _each(_NINE + "{{ dict(f, id=c.id) | tojson }}", ", ") + "]", before=_TAKE_TURNS
).replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")

BY_DIALECT = {
    "hermes": HERMES,
    "qwen-xml": chatml(_each(_XML_CALL, "\n"), _THOUGHT, _ONE_SYSTEM),
    "llama3": LLAMA3,
    "mistral-list": MISTRAL_LIST,
    "mistral": chatml(
        _each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        before=_TAKE_TURNS + "{# [/THINK] #}",
    ),
    "gemma4": chatml(
        _each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        "{% if m.thinking %}<|channel>thought\n{{ m.thinking }}\n<channel|>{% endif %}",
        _GEMMA_VALUE,
    ),
    "lfm2": chatml(
        "<|tool_call_start|>[" + _each(_python("'%r' | format(v)"), ", ") + "]<|tool_call_end|>", _THOUGHT
    ),
    "olmo3": chatml("<function_calls>" + _each(_python("v | tojson"), "\n") + "</function_calls>"),
    "granite3": chatml("", before="{# <|tool_call|> #}"),
    "gpt-oss": HARMONY,
    "fallback": KNOWS_NO_TOOLS,
}
