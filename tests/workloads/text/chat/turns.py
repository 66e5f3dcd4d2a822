"""Short ways to write chats."""

import json
import re
import shlex

WEATHER = {
    "name": "weather",
    "description": "Get the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def call(city, call_id="call_0123456789abcdef"):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": call_id, "type": "function", "function": function}


def result(content, call_id="call_0123456789abcdef"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def rows(*messages, **columns):
    return [{"messages": list(messages), **columns}]


def advice(error, number=-1):
    """The options that an error suggests, as keywords."""
    words = shlex.split(re.findall(r"(?:--[\w-]+ (?:'[^']*'|[\w-]+) ?)+", str(error.value))[number])
    return {
        flag[2:].replace("-", "_"): value for flag, value in zip(*[iter(words)] * 2, strict=True)
    }
