"""Convert tool definitions and tool calls to the form that chat templates take."""

import ast
import json
from contextlib import suppress
from typing import Any

from isotrain.data.values import excerpt, is_blank
from isotrain.errors import InputError

Json = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_SCHEMAS = ("parameters", "input_schema", "inputSchema", "args_schema")


def from_cell(value: Any) -> Any:
    """Parse a list or an object in a CSV cell, as JSON or as pandas writes it. Leave the rest."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if value.lstrip().startswith(("[{'", "{'", "[['")):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Parquet gives all objects in a column the same keys, and fills the missing ones with null."""
    if isinstance(value, dict):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def read_tools(value: Any, place: str, *, padded: bool) -> list[Json]:
    """Read a row's tool definitions. `padded` says that its nulls stand for missing keys."""
    tools = []
    for tool in [] if is_blank(value) else _items(value):
        tool = without_nulls(tool, keep=() if padded else ("default", "const"))
        function = _function_of(tool)
        if function is None:
            raise InputError(
                f"{place}: {excerpt(tool)} is not a tool definition. Write each tool as an object "
                'with a "name", a "description" and "parameters".'
            )
        if key := next((key for key in _SCHEMAS if key in function), None):
            function = {"parameters" if k == key else k: part for k, part in function.items()}
            function["parameters"] = from_cell(function["parameters"])
        tools.append(_wrapped(tool, function))
    return tools


def read_calls(value: Any, place: str) -> list[Json]:
    """Read one call or a list of calls. Their arguments become an object."""
    calls = []
    for call in _items(value):
        function = _function_of(call)
        if function is None:
            raise InputError(
                f"{place}: {excerpt(call)} is not a tool call. Write each call as a JSON object "
                'with a "name" and "arguments".'
            )
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
        given = function.pop(key, None)
        others = [k for k, part in function.items() if part and isinstance(from_cell(part), dict)]
        if given is None and others:
            raise InputError(
                f"{place}: the call to {function['name']} has {others[0]!r} but no arguments. "
                'Put its arguments under "arguments".'
            )
        function["arguments"] = {} if is_blank(given) else from_cell(given)
        if not isinstance(function["arguments"], dict):
            raise InputError(
                f"{place}: the arguments of the call to {function['name']} are not a JSON object: "
                f"{excerpt(given)}. Correct them."
            )
        wrapped = _wrapped(call, function)
        if "id" in function:
            wrapped["id"] = function.pop("id")
        calls.append({key: part for key, part in wrapped.items() if part is not None})
    return calls


def _items(value: Any) -> list[Any]:
    value = from_cell(value)
    return [from_cell(item) for item in value] if isinstance(value, list) else [value]


def _function_of(item: Any) -> Json | None:
    """OpenAI nests the name under "function", and ShareGPT doesn't."""
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    return {key: value for key, value in function.items() if key != "type" or function is not item}


def _wrapped(item: Json, function: Json) -> Json:
    outer = item if item.get("function") else {}
    return (outer if outer.get("type") else {"type": "function", **outer}) | {"function": function}
