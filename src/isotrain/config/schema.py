"""The JSON schema of a config file, for editors. `python -m isotrain.config.schema` prints it."""

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from isotrain.config import commands
from isotrain.config.options import Options
from isotrain.config.preparing import PrepareOptions
from isotrain.config.registry import TRACKERS
from isotrain.config.sweeping import SweepOptions

Schema = dict[str, Any]

GROUPS: dict[str, type[Options]] = {
    "train": commands.TrainOptions,
    "sweep": SweepOptions,
    "plan": commands.PlanOptions,
    "verify": commands.VerifyOptions,
    "prepare": PrepareOptions,
    "evaluate": commands.EvaluateOptions,
    "predict": commands.PredictOptions,
    "replay": commands.ReplayOptions,
}
"""The commands that read a config file."""

# isotrain reads a scalar as text, so 2e-5 is a number whether or not a YAML parser says so.
_AS_TEXT: dict[str, Schema] = {
    "integer": {"type": "string", "pattern": r"^[+-]?\d[\d_]*(\.0*)?$"},
    "number": {"type": "string", "pattern": r"^[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?$"},
    "boolean": {
        "type": ["string", "integer"],
        "pattern": "^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|[01])$",
        "minimum": 0,
        "maximum": 1,
    },
    "string": {"type": ["number", "boolean"]},
    "array": {"type": "string"},
    "object": {"type": "string"},
}
_OTHER_FORMS: dict[str, Schema] = {
    "max_tokens": {"type": "string", "pattern": r"^\d+(\.\d+)?([eE]\+?\d{1,2})?[kmbtKMBT]?$"},
    "decimal": {"enum": [".", ","]},
}
_TRACKER: Schema = {"enum": [*TRACKERS, "none"]}
_OWN_FORMS: dict[str, list[Schema]] = {
    "workers": [
        {"type": "integer", "minimum": 1},
        {"type": "string", "pattern": r"^[1-9]\d*(:[1-9]\d*)?$"},
    ],
    "mix": [{"type": ["string", "object"]}, {"type": "array"}],
    "report_to": [
        _TRACKER,
        {"type": "array", "items": _TRACKER},
        {"type": "string", "pattern": f"^(({'|'.join(TRACKERS)})(, *|$))+$"},
    ],
}


def config_schema() -> Schema:
    """No key is required, since a flag may give it. Options aren't checked against each other."""
    properties: dict[str, Schema] = {}
    for group in GROUPS.values():
        for name, field in group.model_fields.items():
            properties.setdefault(name, _property(name, field))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "isotrain config file",
        "type": "object",
        "properties": properties,
        # As patterns, the keys with dashes are accepted without being offered twice.
        "patternProperties": {
            f"^(?=.*-){name.replace('_', '[-_]')}$": {"$ref": f"#/properties/{name}"}
            for name in properties
            if "_" in name
        },
        "additionalProperties": False,
    }


def _property(name: str, field: FieldInfo) -> Schema:
    users = [command for command, group in GROUPS.items() if name in group.model_fields]
    scope = "" if "train" in users else f" Only for {' and '.join(users)}."
    entry: Schema = {"description": f"{field.description}{scope}"}
    if not field.is_required() and field.default is not None:
        entry["default"] = json.loads(json.dumps(field.default))
    forms = _OWN_FORMS.get(name) or _forms(TypeAdapter(field.rebuild_annotation()).json_schema())
    if {} in forms:  # Data may be a path, a list or a mapping.
        return entry
    others = [_OTHER_FORMS[name]] if name in _OTHER_FORMS else []
    return entry | {"anyOf": [*forms, *others, {"type": "null"}]}


def _forms(schema: Schema) -> list[Schema]:
    """The ways to write a value of pydantic's `schema` in YAML."""
    if "anyOf" in schema:
        forms = [form for each in schema["anyOf"] for form in _forms(each)]
        return [form for index, form in enumerate(forms) if form not in forms[:index]]
    if schema.get("type") == "null":
        return []
    if "enum" in schema or "const" in schema:
        return [{"enum": schema.get("enum") or [schema["const"]]}]
    if pair := schema.pop("prefixItems", None):
        schema["items"] = {"anyOf": _forms(pair[0])}
    return [schema, _AS_TEXT[schema["type"]]] if "type" in schema else [schema]


if __name__ == "__main__":
    print(json.dumps(config_schema(), indent=2))
