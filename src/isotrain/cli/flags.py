"""Build a command's flags from its options class, so that each option is defined only once."""

from collections.abc import Callable, Collection
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from isotrain.config.options import Options, Repeatable, flag
from isotrain.config.sources import Repeated

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def command(
    group: type[Options], positional: Collection[str] = ()
) -> Callable[[Callable[..., None]], click.Command]:
    """Add a flag for each field of `group`. Values stay text or None until `group` parses them."""

    def decorate(function: Callable[..., None]) -> click.Command:
        made: click.Command = click.command(cls=_SectionedCommand)(function)
        for name, field in group.model_fields.items():
            if name not in positional:
                made.params.append(_Flag(name, field, _section(group, name)))
        return made

    return decorate


class _Flag(click.Option):
    def __init__(self, name: str, field: FieldInfo, section: str) -> None:
        self.section = section
        switch = field.annotation is bool
        has_default = not (switch or field.is_required() or field.default is None)
        repeats = any(isinstance(each, Repeatable) for each in field.metadata)
        default = ",".join(map(str, d)) if isinstance(d := field.default, tuple) else d
        super().__init__(
            [f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name), name],
            default=None,
            multiple=repeats,
            callback=(lambda _, __, values: Repeated(values) or None) if repeats else None,
            type=None if switch else str,
            metavar=None if switch else _metavar(field.annotation),
            help=f"{field.description}{f' Default: {default}.' if has_default else ''}",
        )

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        # Leave the --no- form out of the help. It is only needed to override a config file.
        record = super().get_help_record(ctx)
        return record and (record[0].partition(" / ")[0], record[1])


class _SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in sorted(self.get_params(ctx), key=lambda p: not isinstance(p, _Flag)):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Output"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=28)


def _section(group: type[Options], name: str) -> str:
    owner = next(base for base in group.__mro__ if name in vars(base).get("__annotations__", {}))
    return owner.__doc__ or "Options"


def _metavar(annotation: Any) -> str:
    kinds = [annotation, *get_args(annotation)]
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "|".join(get_args(kind))
    return "N" if int in kinds else "X" if float in kinds else "TEXT"
