"""Tiny tokenizers with each family's markers, and short templates that have the real ones' habits.

Like the real ones, they drop in silence what they have no place for.
"""

from pathlib import Path

from support.vocabularies import write_json_tokenizer, write_k3_tokenizer

_MIXTRAL = """\
{{- '<s>' }}
{%- for m in messages %}
{%- if m.role == 'system' and loop.first %}[SYS] {{ m.content }}
{%- elif m.role == 'user' %} [INST] {{ m.content }} [/INST]
{%- elif m.role == 'assistant' %} {{ m.content }}</s>
{%- else %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- endfor %}"""

_OLMOE = """\
{%- for m in messages if m.role != 'tool' %}{{ '<|' + m.role + '|>\\n' + m.content + '\\n' }}
{%- endfor %}{{ '<|assistant|>\\n' }}"""

QWEN3_INSTRUCT = """\
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
{{- m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' }}"""
QWEN3_THINKING = QWEN3_INSTRUCT + "{{ '<think>\\n' }}"
QWEN3_HYBRID = QWEN3_INSTRUCT + "{{ '' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"

_HARMONY = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort }}<|end|>
{%- for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{%- set last = namespace(name=none) %}
{%- for m in messages if m.role != 'system' or m == messages[0] %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}<|start|>assistant to={{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ last.name if m.role == 'tool' else m.role }}<|message|>{{ m.content }}<|end|>
{%- endif %}
{%- endfor %}<|start|>assistant"""

_KIMI = """\
{%- if tools %}<|im_system|>tools<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>
{%- if m.role == 'tool' %}{{ m.tool_call_id }} {% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<|tool_call_begin|>{{ c.id }}<|tool_call_end|>{% endfor -%}
<|im_end|>
{%- endfor %}<|im_assistant|>assistant<|im_middle|>"""
_KIMI_CONTROLS = (
    *("[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>"),
    *("<|im_middle|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
)

_HARMONY_NAMES = ("return", "start", "end", "message", "channel", "constrain", "call")
_QWEN3_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# The template, the control tokens from the stop token on, and the markers that count as text.
_FILES = {
    "mixtral": (_MIXTRAL, ("</s>", "<s>"), ()),
    "olmoe": (_OLMOE, ("|||IP_ADDRESS|||",), ()),
    "qwen3_moe": (QWEN3_HYBRID, ("<|im_end|>", "<|im_start|>"), _QWEN3_TAGS),
    "gpt_oss": (_HARMONY, tuple(f"<|{name}|>" for name in _HARMONY_NAMES), ()),
}


def write_chat_files(folder: Path, family: str, vocab_size: int = 768) -> list[int]:
    """Gives the ids that are not ordinary text."""
    if family == "kimi_linear":
        (folder / "chat_template.jinja").write_text(_KIMI)
        return write_k3_tokenizer(folder, vocab_size, dict(enumerate(_KIMI_CONTROLS)))
    return write_json_tokenizer(folder, vocab_size, *_FILES[family])
