"""Translate the options of transformers, TRL, Axolotl and LLaMA-Factory into advice.

They are never accepted as they are: a batch size a device would tie the model to the workers.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase

from isotrain.config import commands
from isotrain.config.foreign import names, rules
from isotrain.config.foreign.advice import (
    OFF,
    Advice,
    Rule,
    Settings,
    absent,
    drop,
    is_on,
    number,
    replace,
    word,
)
from isotrain.config.foreign.values import translate_value
from isotrain.config.options import Options, choices

_OWN = {
    name
    for group in (commands.PlanOptions, commands.EvaluateOptions, commands.PredictOptions)
    for name in group.model_fields
} | {"checkpoint", "config"}


def _renamed(own: str) -> Rule:
    return lambda value, _: replace(**{own: value})


def _not_needed(note: str) -> Rule:
    return lambda *_: drop(note)


def _absent(note: str) -> Rule:
    return lambda value, _: absent(note) if is_on(value) else OFF


RULES: dict[str, Rule] = {
    name: rule
    for listed, rule in [
        *((listed, _renamed(own)) for listed, own in names.RENAMED.items()),
        *names.TRANSLATED.items(),
        *((listed, _not_needed(note)) for listed, note in names.NOT_NEEDED.items()),
        *((listed, _absent(note)) for listed, note in names.ABSENT.items()),
    ]
    for name in listed.split()
}


def translate(
    name: str,
    value: object,
    settings: Settings,
    group: type[Options],
    others: Collection[str] = (),
    *,
    patterns: bool = True,
) -> Advice | None:
    """Advise on an option that `group` lacks. `others` are the command's other parameters."""
    rule = RULES.get(name)
    if name in others or (rule is None and name in _OWN):
        rule = _renamed(name)
    if rule is None and patterns:
        rule = next((its for pattern, its in RULES.items() if fnmatchcase(name, pattern)), None)
    if rule is None:
        return None
    if value is None or (name in names.NEUTRAL_AT_ONE and number(value) == 1):
        return OFF
    advice = rules.beside_others(name, value, settings) or rule(value, settings)
    return _fitted(advice, group, others) if advice.verdict == "replace" else advice


def _fitted(advice: Advice, group: type[Options], others: Collection[str]) -> Advice:
    """Put the advice into the names and the values that this command takes."""
    options: dict[str, object] = {}
    notes = [advice.note]
    for wanted, value in advice.options.items():
        candidates = [wanted, *names.COUNTERPARTS.get(wanted, [])]
        name = next((its for its in candidates if its in group.model_fields or its in others), None)
        if name is None:
            continue
        field = group.model_fields.get(name)
        allowed = choices(field.annotation) if field else ()
        found = translate_value(name, value) or replace(**{name: value})
        if field and field.annotation is bool:
            found = replace(**{name: is_on(value)})
        elif allowed and not {*word(found.options.get(name)).split(",")} <= {*allowed, ""}:
            found = absent(f"The choices are {', '.join(allowed)}.") if is_on(value) else OFF
        if found.verdict != "replace":
            return found
        options |= found.options
        notes.append(found.note)
    return replace(" ".join(filter(None, notes)), **options) if options else drop(advice.otherwise)
