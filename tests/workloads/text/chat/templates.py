"""Small chat templates, each with one trait that the templates of public models have."""

_PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}<turn>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
_REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_ANSWER_ALONE = "{{ m.content.split('</think>')[-1] }}"


def template(turn=_REASONING + "{{ m.content }}" + _CALLS, before=_TOOLS, after=_PROMPT, where=""):
    loop = "{% for m in messages " + where + " %}<{{ m.role }}>" + turn + "<turn>{% endfor %}"
    return before + loop + after


EVERYTHING = template()
TEXT_ONLY = template("{{ m.content }}", before="")
DATED = template(before="{{ strftime_now('%d %b %Y') }}" + _TOOLS)
NAMES = template("{{ m.name + ': ' if m.name }}{{ m.content }}")
NO_SYSTEM = template(where="if m.role != 'system'")
NO_DEVELOPER = template(where="if m.role != 'developer'")
NO_RESULTS = template(where="if m.role != 'tool'")
NO_DEFINITIONS = template(before="")
ESCAPES_RESULTS = template(
    _REASONING + "{{ m.content | tojson(true) if m.role == 'tool' else m.content | trim }}" + _CALLS
)
NO_STOP_TOKEN = EVERYTHING.replace("<turn>", "\n\n")
FIRST_CALL_ONLY = EVERYTHING.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
ARGUMENTS_AS_TEXT = EVERYTHING.replace("c.function.arguments | tojson", "'' + c.function.arguments")
CALLS_HAVE_OWN_STOP = EVERYTHING.replace(
    "<turn>{% endfor %}{% if add",
    "{{ '<call>' if m.tool_calls else '<turn>' }}{% endfor %}{% if add",
)
SHORT_IDS = template(
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list "
    "+ ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "{{ raise_exception('An id has nine characters') if id | length != 9 }}#{{ id }} {% endfor %}"
    "{{ m.content }}" + _CALLS
)
CUTS_ALL_REASONING = template(_ANSWER_ALONE + _CALLS)
CUTS_EARLIER_REASONING = template(
    "{% if loop.last %}" + _REASONING + "{{ m.content }}{% else %}" + _ANSWER_ALONE + "{% endif %}"
    "" + _CALLS
)
PROMPT_OPENS_REASONING = template(
    _ANSWER_ALONE + _CALLS, after=_PROMPT.replace("<assistant>", "<assistant><think>")
)
REASONING_IS_OFF = template(
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + _CALLS,
    after="{% if add_generation_prompt %}<assistant><think>"
    "{{ '</think>' if not enable_thinking }}{% endif %}",
)
SYSTEM_BEFORE_LAST_TURN = template(
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }}|{% endif %}" + _REASONING + "{{ m.content }}" + _CALLS,
    where="if m.role != 'system'",
)
