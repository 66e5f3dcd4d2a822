"""Build a command's flags from its options class, so that each option is defined only once."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_args

import click
from click.shell_completion import CompletionItem
from pydantic.fields import FieldInfo

from isotrain.config.foreign import RULES
from isotrain.config.loading import checked_names, read_entries
from isotrain.config.mistakes import FLAGS, Given, Spelling
from isotrain.config.options import Options, Repeatable, choices, flag
from isotrain.config.sources import Repeated

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def command(
    group: type[Options], positional: Collection[str] = ()
) -> Callable[[Callable[..., None]], click.Command]:
    """Add a flag for each field of `group`. Values stay text or None until `group` parses them."""

    def decorate(function: Callable[..., None]) -> click.Command:
        made = click.command(cls=_Command)(function)
        made.group = group
        for name, field in group.model_fields.items():
            if name not in positional:
                made.params.append(_Flag(name, field, _section(group, name)))
        return made

    return decorate


class Text(click.types.StringParamType):
    """Takes any text. The shell completes it from `words`, or else from the names of files."""

    def __init__(self, words: Collection[str] | None = None) -> None:
        self.words = words

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if self.words is None:
            return [CompletionItem(incomplete, type="file")]
        return [CompletionItem(word) for word in self.words if word.startswith(incomplete)]


class _Flag(click.Option):
    def __init__(self, name: str, field: FieldInfo, section: str) -> None:
        self.section = section
        switch = field.annotation is bool
        has_default = not (switch or field.is_required() or field.default is None)
        repeats = any(isinstance(each, Repeatable) for each in field.metadata)
        default = ",".join(map(str, d)) if isinstance(d := field.default, tuple) else d
        metavar, words = _metavar(field.annotation), choices(field.annotation)
        super().__init__(
            [f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name), name],
            default=None,
            multiple=repeats,
            callback=(lambda _, __, values: Repeated(values) or None) if repeats else None,
            type=None if switch else Text(None if metavar == "TEXT" else words),
            metavar=None if switch else metavar,
            help=f"{field.description}{f' Default: {default}.' if has_default else ''}",
        )

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        # Leave the --no- form out of the help. It is only needed to override a config file.
        record = super().get_help_record(ctx)
        return record and (record[0].partition(" / ")[0], record[1])


class _Command(click.Command):
    group: type[Options]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would stop at the first unknown flag, and never see its value."""
        params = self.get_params(ctx)
        flags = {
            spelt: param
            for param in params
            if isinstance(param, click.Option)
            for spelt in (*param.opts, *param.secondary_opts)
        }
        known, unknown = _sort_words(args, flags)
        if not unknown or ctx.resilient_parsing or {*known} & {*ctx.help_option_names}:
            return super().parse_args(ctx, known)

        values = self.make_context(self.name, known, ctx.parent, resilient_parsing=True).params
        spelling = Spelling(
            "flag",
            frozenset(spelt.lstrip("-").replace("-", "_") for spelt in flags),
            frozenset(str(param.name) for param in params if isinstance(param, click.Argument)),
        )
        config = values.get("config")  # It may be a stray value of some flag.
        entries = (
            read_entries(config) if config and os.path.lexists(Path(config).expanduser()) else []
        )
        entries += [Given(n, v, FLAGS) for n, v in values.items() if n in self.group.model_fields]
        entries += [Given(written, value, spelling) for written, value in unknown]
        checked_names(entries, self.group)
        raise click.NoSuchOption(unknown[0][0], ctx=ctx)  # An option that has no flag here.

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in sorted(self.get_params(ctx), key=lambda p: not isinstance(p, _Flag)):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Output"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=28)


def _sort_words(
    words: list[str], flags: dict[str, click.Option]
) -> tuple[list[str], list[tuple[str, object]]]:
    """Take out the unknown flags with their values, and turn `--compile true` into `--compile`."""
    known: list[str] = []
    unknown: list[tuple[str, object]] = []
    rest = list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        written, equals, attached = word.partition("=")
        option = flags.get(written.replace("_", "-"))
        if option is None and re.match(r"--?[A-Za-z]", word):
            values = [attached] if equals else []
            while rest and not equals and not _ends_values(rest[0], written):
                values.append(rest.pop(0))
            unknown.append((written, values if len(values) > 1 else (*values, True)[0]))
        elif equals and (flag(written) in flags or written in RULES) and not os.path.lexists(word):
            unknown.append((f"{written}=", attached))  # LLaMA-Factory's way to override its file.
        elif option is not None and option.secondary_opts:
            truth = (attached if equals else "".join(rest[:1])).lower()
            if truth in ("true", "false"):  # As Trainer's scripts take a switch.
                rest = rest if equals else rest[1:]
                is_on = (truth == "true") == (written.replace("_", "-") in option.opts)
                word = (option.opts if is_on else option.secondary_opts)[0]
            known.append(word)
        else:
            known.append(word)
            if option is not None and not option.is_flag and not equals and rest:
                known.append(rest.pop(0))
    return known + rest, unknown


def _ends_values(word: str, written: str) -> bool:
    is_config = word.endswith((".yaml", ".yml")) and "config" not in written
    return is_config or word.startswith("--") or word == "-h"


def _section(group: type[Options], name: str) -> str:
    owner = next(base for base in group.__mro__ if name in vars(base).get("__annotations__", {}))
    return owner.__doc__ or "Options"


def _metavar(annotation: Any) -> str:
    if words := choices(annotation):
        return "|".join(words)
    kinds = [annotation, *get_args(annotation)]
    return "N" if int in kinds else "X" if float in kinds else "TEXT"
