"""Parse the options that name several sources of data: --mix and --eval-data."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from isotrain.credentials import public, remember

_NAME = r"[^\W_][\w.-]*"
_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]{0,7}){1,2}$")


def parse_mix(value: object) -> object:
    """Take PATH=WEIGHT, a list of those, or a mapping from paths to weights."""
    pairs: list[tuple[object, object]]
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, str | list | tuple):
        items = [value] if isinstance(value, str) else value
        pairs = [pair for item in items for pair in _pairs(item)]
    else:
        return value
    weights: dict[str, float] = {}
    for source, weight in pairs:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ValueError("give each source as PATH=WEIGHT, such as web=0.7")
        remember(location := os.fspath(source))
        if location in weights:
            raise ValueError(f"it names {public(location)} twice; give it once, with one weight")
        weights[location] = _weight(weight, location)
    if not weights:
        raise ValueError("give at least one PATH=WEIGHT")
    return weights


def _pairs(item: object) -> list[tuple[object, object]]:
    if isinstance(item, Mapping):
        return list(item.items())
    location, _, weight = str(item).rpartition("=")
    return [(location, weight)]


def _weight(value: object, location: str) -> float:
    try:
        weight = float(re.sub(r"\s*%$", "e-2", str(value).strip()))  # Dividing would round.
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise ValueError(f"the weight of {public(location)} must be a number above 0, such as 0.7")
    return weight


def parse_eval_data(value: object) -> object:
    """Turn NAME=PATH, or a list with those, into a dict of sources. Leave anything else alone."""
    if isinstance(value, str) and _split_name(value):
        value = Repeated([value])
    if isinstance(value, Repeated) and len(value) == 1 and not _split_name(value[0]):
        return value[0]
    if isinstance(value, Repeated) or _lists_named_sources(value):
        assert isinstance(value, Sequence)
        named = [_split_name(str(item)) or (None, str(item)) for item in value]
        usual = short_names([location for _, location in named])
        names = [name or usual[location] for name, location in named]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two sources are called {twice[0]}; give each as its own NAME=PATH")
        value = {name: location for name, (_, location) in zip(names, named, strict=True)}
    if (sources := named_sources(value)) is not None:
        if not sources or not all(isinstance(name, str) and name for name in sources):
            raise ValueError("give each source a name, as in {'wiki': 'wiki.txt'}")
        remember([source for source in sources.values() if isinstance(source, str | os.PathLike)])
    return value


def named_sources(eval_data: object) -> dict[str, object] | None:
    """A `datasets.DatasetDict` is a dict too, but it is one source with several splits."""
    return eval_data if type(eval_data) is dict else None


class Repeated(list[str]):
    """The values of a flag that may be given several times. A plain list would be read as rows."""


def _lists_named_sources(value: object) -> bool:
    """In YAML, a list of paths is one source, unless its items have names."""
    items = value if isinstance(value, list) and len(value) <= 10_000 else []
    paths = [item for item in items if isinstance(item, str) and isinstance(item, os.PathLike)]
    return len(paths) == len(items) and any(map(_split_name, paths))


def _split_name(text: str) -> tuple[str, str] | None:
    """A path such as lang=en/part-0.parquet has no name, which its folder on disk shows."""
    match = re.fullmatch(rf"({_NAME})=(.+)", text, re.DOTALL)
    if match is None or next(Path().glob(re.sub(r"\*+", "*", text.partition("/")[0])), None):
        return None
    return match[1], match[2]


def short_names(locations: Sequence[str]) -> dict[str, str]:
    """Name each source by its file or folder, as "web" for s3://data/web/*.jsonl.zst.

    Sources that would share a name are called by their whole locations.
    """
    names = {location: _short_name(public(location)) for location in locations}
    counts = Counter(names.values())
    return {where: name if counts[name] == 1 else public(where) for where, name in names.items()}


def _short_name(location: str) -> str:
    parts = location.partition("?")[0].split("/") if "://" in location else location.split("/")
    plain = [part for part in parts if part.strip(".~") and not re.search(r"[*?\[]", part)]
    return _EXTENSIONS.sub("", plain[-1]) if plain else location
