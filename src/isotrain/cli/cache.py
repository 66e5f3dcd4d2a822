"""The command `isotrain cache`."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

import click

from isotrain.commands.cache import Entry, linked_folders, survey
from isotrain.errors import RunError
from isotrain.progress.formatting import printable
from isotrain.system.scratch import cache_root


@click.command()
@click.option("--prune", is_flag=True, help="Delete what no running command uses.")
def cache(prune: bool) -> None:
    """List what isotrain's cache folder holds. The variable ISOTRAIN_CACHE names that folder."""
    entries = survey(prune=prune)
    lines = [*_table(entries), ""] if entries else []
    lines += [f"{folder} is a link, which was not followed." for folder in linked_folders()]
    for line in [*lines, *_totals(entries, prune)]:
        click.echo(printable(line).replace("\n", "\\n"))
    if prune and (failed := next((entry for entry in entries if entry.problem), None)):
        raise RunError(
            f"Can't delete {failed.path}: {failed.problem}. Delete it yourself if no run uses it."
        )


def _table(entries: Sequence[Entry]) -> Iterator[str]:
    def group(entry: Entry) -> tuple[str, ...]:
        return (
            entry.kind.folder,
            entry.state,
            entry.subject,
            "" if entry.kind.is_note else str(entry.path),
        )

    groups = [list(each) for _, each in groupby(sorted(entries, key=group), group)]
    rows = [("Entry", "Size", "Last used", "State", "Of")]
    for same in sorted(groups, key=_bytes, reverse=True):
        first, used_at = same[0], max(entry.used_at for entry in same)
        name = f"{first.kind.folder}/{first.path.name if first.kind.kept else first.path.name[:11]}"
        if first.kind.is_note:
            name = f"{first.kind.folder} ({len(same):,})"
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(used_at))
        when = "now" if first.state == "in use" else when
        rows.append((name, _size(same), when, first.state, first.subject))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, size, when, state, subject in rows:
        cells = name.ljust(widths[0]), size.rjust(widths[1]), when.ljust(widths[2])
        yield "  ".join([*cells, state.ljust(widths[3]), subject])


def _totals(entries: Sequence[Entry], pruned: bool) -> Iterator[str]:
    def having(*states: str) -> list[Entry]:
        return [entry for entry in entries if entry.state in states]

    if pruned:
        yield f"Freed {_size(having('freed'))}."
    if not (left := having("in use", "unused", "kept")):
        yield f"The cache in {cache_root()} is empty."
        return
    in_use = f", of which {_size(used)} is in use" if (used := having("in use")) else ""
    yield f"The cache in {cache_root()} holds {_size(left)}{in_use}."
    if having("unused") and not pruned:
        yield f"`isotrain cache --prune` would free {_size(having('unused'))}."
    if having("kept"):
        yield "A kept entry may be the only copy, so only you can delete it."


def _bytes(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _size(entries: Sequence[Entry]) -> str:
    size = _bytes(entries)
    power = sum(size >= 1024**each for each in range(1, 5))
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"
