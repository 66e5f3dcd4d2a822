"""Explain all that is wrong with a command's options in one error."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from isotrain.config.foreign import RULES, translate
from isotrain.config.foreign.advice import Advice, Settings, drop, replace
from isotrain.config.foreign.values import translate_value
from isotrain.config.options import Options, flag
from isotrain.credentials import public
from isotrain.errors import InputError

_HEADINGS = {
    "replace": "Write these as isotrain does:",
    "drop": "Leave these out, as they aren't needed:",
    "absent": "Leave these out, as isotrain has no such option:",
}
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Spelling:
    """One of the three ways to give an option. Advice uses the way that the user did."""

    form: Literal["flag", "key", "keyword"]
    flags: frozenset[str] = frozenset()
    """The command's flags, some of which are not options."""
    arguments: frozenset[str] = frozenset()
    """What the command takes without a flag."""

    def name(self, name: str) -> str:
        return flag(name) if self.form == "flag" else name

    def setting(self, name: str, value: object) -> str:
        value = _showable(value)
        if self.form == "keyword":
            return f"{name}={'...' if value is ... else repr(value)}"
        if self.form == "key":
            return f"{name}: {_as_yaml(value)}"
        if isinstance(value, bool):
            return flag(name if value else f"no_{name}")
        text = ",".join(value) if isinstance(value, list) else str(value)
        text = "..." if value is ... else shlex.quote(text)
        if name in self.arguments:
            return f"{text} as the first argument, without a flag"
        return f"{flag(name)} {text}"


FLAGS, KEYS, KEYWORDS = Spelling("flag"), Spelling("key"), Spelling("keyword")


@dataclass(frozen=True)
class Given:
    """One option, as the user gave it."""

    written: str
    value: Any
    spelling: Spelling
    file: str = ""
    line: int = 0

    @property
    def name(self) -> str:
        if self.spelling.form == "keyword":
            return self.written
        return self.written.strip("-=" if self.spelling.form == "flag" else "").replace("-", "_")

    @property
    def shown(self) -> str:
        """A flag that click has read is known only by its option's name."""
        return self.spelling.name(self.written) if self.written.isidentifier() else self.written

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}: " if self.file else ""

    def is_in(self, group: type[Options]) -> bool:
        if self.file and self.name in group.passed_over:
            return True
        is_misplaced = self.name in self.spelling.arguments or self.written.endswith("=")
        return self.name in group.model_fields and not is_misplaced


def mistakes_in(
    given: Sequence[Given], group: type[Options], error: ValidationError | None = None
) -> InputError:
    """`error` is what `group` has said of the options, if it knows all their names."""
    settings = {each.name: each.value for each in given if each.value is not None}
    advised: list[tuple[Given, Advice]] = []
    plain = list(_repetitions(given))
    for each in given:
        is_last = each.value is settings.get(each.name)  # A flag may override the file's value.
        if not each.is_in(group):
            advice = _advise(each.name, each.value, settings, group, each.spelling)
            if isinstance(advice, str):
                unknown = f"{each.place}{'unknown' if each.file else 'Unknown'} option"
                hint = advice or " See --help for the options."
                plain.append(f"{unknown} {each.written!r}.{hint}")
                continue
            advised.append((each, advice))
        elif is_last and (found := translate_value(each.name, each.value)):
            advised.append((each, found))

    problems = error.errors() if error else _bad_values(given, group)
    translated = {each.name for each, _ in advised}
    plain += [_explain(p) for p in problems if not p["loc"] or p["loc"][0] not in translated]
    if not advised:
        return InputError("\n".join(plain))
    files = dict.fromkeys(each.file for each, _ in advised if each.file)
    lines = ["Some options can't be used as they are."]
    lines[0] += "".join(f" The line numbers are those of {file}." for file in files)
    rows = _rows(advised, [each for each in given if each.is_in(group)])
    sections = {heading: rows[verdict] for verdict, heading in _HEADINGS.items()}
    for heading, its in (sections | {"Correct these too:": plain}).items():
        lines += ["", heading, *(f"  {row}" for row in its)] if its else []
    return InputError("\n".join(lines))


def hint_for(name: str, group: type[Options]) -> str:
    """A sentence about an unknown option whose value isn't at hand, after a space; or else ""."""
    advice = _advise(name.replace("-", "_"), ..., {}, group, KEYS)
    if isinstance(advice, str):
        return advice
    if advice.options:
        return f" Use {' and '.join(advice.options)}."
    return f" {advice.note or 'isotrain has no such option.'}"


def _advise(
    name: str, value: object, settings: Settings, group: type[Options], spelling: Spelling
) -> Advice | str:
    """Advice on a name that `group` lacks, or else the hint for a slip of the finger."""
    others = spelling.flags | spelling.arguments
    if advice := translate(name, value, settings, group, others, patterns=False):
        return advice
    if name.removeprefix("no_") in RULES and value is True:  # Trainer's way to say false.
        return _advise(name.removeprefix("no_"), False, settings, group, spelling)
    own = {*group.model_fields, *spelling.flags} - spelling.arguments
    # A looser match would offer `micro_batch_tokens` for `micro_batch_size`.
    close = difflib.get_close_matches(name, [*own, *RULES], n=1, cutoff=0.85)
    if close and close[0] in own:
        return f" Did you mean {spelling.name(close[0])!r}?"
    if advice := translate(name, value, settings, group, others):
        return advice
    # Only the name is offered, since the value could be anything, even a secret.
    if close and (advice := translate(close[0], ..., {}, group, others)) and advice.options:
        return f" Did you mean {spelling.name(next(iter(advice.options)))!r}?"
    longer = sorted(its for its in own if f"_{name}_" in f"_{its}_")
    if close := longer or difflib.get_close_matches(name, own, n=1, cutoff=0.8):
        return f" Did you mean {' or '.join(repr(spelling.name(its)) for its in close[:3])}?"
    return ""


def _rows(advised: list[tuple[Given, Advice]], known: list[Given]) -> dict[str, list[str]]:
    """Options with the same advice share a row, and no option is to be set twice in one place."""
    changed = [each for each, _ in advised]
    setters = {
        (each.file, each.name): each.shown
        for each in known
        if each.value is not None and not any(each is other for other in changed)
    }
    groups: dict[tuple[str, str, str], tuple[Advice, list[Given]]] = {}
    for each, advice in advised:
        key = advice.verdict, advice.note, repr(_settings(advice, each.spelling))
        groups.setdefault(key, (advice, []))[1].append(each)

    rows: dict[str, list[str]] = {verdict: [] for verdict in _HEADINGS}
    for advice, members in groups.values():
        lead = members[0]
        free = {n: value for n, value in advice.options.items() if (lead.file, n) not in setters}
        if advice.options and not free:
            advice = drop(f"{setters[lead.file, next(iter(advice.options))]} sets this already.")
        elif advice.options:
            advice = replace(advice.note, **free)
            setters |= {(lead.file, name): lead.shown for name in free}
        names = ", ".join(
            f"{each.shown} (line {each.line})" if each.line else each.shown for each in members
        )
        if advice.options:
            separator = " " if lead.spelling.form == "flag" else ", "
            names += f"  ->  {separator.join(_settings(advice, lead.spelling))}"
        rows[advice.verdict].append(names + (f"\n      {advice.note}" if advice.note else ""))
    return rows


def _settings(advice: Advice, spelling: Spelling) -> list[str]:
    return [spelling.setting(name, value) for name, value in advice.options.items()]


def _repetitions(given: Sequence[Given]) -> Iterator[str]:
    seen = set()
    for each in given:
        if each.file and each.name in seen:
            yield f"{each.place}{each.written!r} is set twice. Remove one of them."
        seen.add(each.name if each.file else "")


def _bad_values(given: Sequence[Given], group: type[Options]) -> list[Any]:
    """What is missing or at odds can't be judged while some options aren't understood."""
    values = {its.name: its.value for its in given if its.is_in(group) and its.value is not None}
    try:
        group.model_validate({name: values[name] for name in values.keys() & group.model_fields})
    except ValidationError as error:
        return [its for its in error.errors() if its["loc"] and its["type"] != "missing"]
    return []


def _explain(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{reason[0].upper()}{reason[1:]}."
    name = flag(str(problem["loc"][0]))
    if problem["type"] == "missing":
        return f"{name} is required."
    if name in ("--runtime-env", "--mix", "--eval-data"):  # Any part may be a credential.
        return f"{name} can't be used: {reason[0].lower()}{reason[1:]}."
    return f"{name} can't be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."


def _showable(value: object) -> object:
    """A value that is short and plain, without its credentials; or else `...`."""
    if isinstance(value, str | os.PathLike):
        text = public(str(os.fspath(value)))
        return text if len(text) <= _LONGEST_VALUE and text.isprintable() else ...
    if isinstance(value, list | tuple) and len(value) <= 20:
        items = [_showable(item) for item in value]
        return items if all(isinstance(item, str) for item in items) else ...
    return value if isinstance(value, int | float) else ...


def _as_yaml(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(json.dumps(v) if ',' in v else _as_yaml(v) for v in value)}]"
    if isinstance(value, str) and re.fullmatch(r"[\w./][\w./,+=-]*", value):
        return value
    return "..." if value is ... else json.dumps(value, ensure_ascii=False)
