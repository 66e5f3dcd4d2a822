"""The chat templates that come with isotrain. Both write tools, calls, results and reasoning."""

from typing import Any

from isotrain.models.source import enclosing_tokens

_BODY = """\
{%- if tools %}
    {{- opening('system') + 'You can call these tools:\\n' }}
    {%- for tool in tools %}
        {{- tool.function | tojson + '\\n' }}
    {%- endfor %}
    {{- 'To call one, write its name and arguments as JSON in tool_call tags.' }}
    {{- closing('system') }}
{%- endif %}
{%- for message in messages %}
    {{- opening(message.role) }}
    {%- if message.reasoning_content %}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\\n' if message.content or not loop.first }}
        {%- set arguments = call.function.arguments %}
        {{- '<tool_call>\\n{"name": ' + call.function.name | tojson + ', "arguments": ' }}
        {{- (arguments if arguments is string else arguments | tojson) + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- closing(message.role) }}
{%- endfor %}
{{- opening('assistant') if add_generation_prompt -}}
"""
_FRAMES = {
    "plain": ("role | capitalize + ':\\n'", "(eos_token if role == 'assistant' else '') + '\\n'"),
    "chatml": ("'<|im_start|>' + role + '\\n'", "'<|im_end|>\\n'"),
}
NAMES = tuple(_FRAMES)


def builtin_template(name: str, tokenizer: Any) -> str:
    start = "".join(tokenizer.convert_ids_to_tokens(enclosing_tokens(tokenizer)[0]))
    macros = [
        f"{{%- macro {macro}(role) %}}{{{{ {expression} }}}}{{% endmacro %}}\n"
        for macro, expression in zip(("opening", "closing"), _FRAMES[name], strict=True)
    ]
    return start + "".join(macros) + _BODY


def suitable_builtin(tokenizer: Any) -> str:
    return "chatml" if "<|im_end|>" in tokenizer.get_added_vocab() else "plain"
