"""Make sure that all workers hold the same thing. Each reads its own files, on its own host."""

import socket
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set

from pydantic import BaseModel

from isotrain.config.options import flag
from isotrain.config.resolved import ResolvedRecipe
from isotrain.errors import InputError, IsotrainError, RunError
from isotrain.runs.record import LOCATIONS, library_versions
from isotrain.system.failures import as_failure
from isotrain.workers import group

Facts = Mapping[str, object]
"""What a worker holds, under the names that a user knows. The values are compared as text."""

_SAME_FILES = (
    "Give every host the same files and options. If your script draws a random sample or split, "
    "seed it."
)
_MOST_LISTED = 8
_LONGEST_VALUE = 80


def require_agreement(find: Callable[[], Facts], remedy: str = _SAME_FILES) -> None:
    """Call this on all workers. All raise if `find` fails on one, or its answers differ."""
    if group.world_size() == 1:
        return

    def own() -> tuple[str, dict[str, str]]:
        try:
            return socket.gethostname(), {name: str(value) for name, value in find().items()}
        except Exception as error:
            raise on_host(as_failure(error, f"Worker {group.rank()}")) from error

    if lines := differences(group.on_every_worker(own)):
        listed = "".join(f"  {line}\n" for line in _shortened(lines))
        raise InputError(f"The workers don't hold the same things:\n{listed}{remedy}")


def require_same_libraries() -> None:
    """A library that some hosts lack is left out: if the job needs it, importing it will fail."""
    if group.world_size() > 1:
        versions = library_versions()
        versions["python"] = versions["python"].rpartition(".")[0]
        everywhere = set(versions).intersection(*group.gather(list(versions)))
        facts = {name: version for name, version in versions.items() if name in everywhere}
        require_agreement(lambda: facts, "Install the same versions on every host.")


def differences(views: Sequence[tuple[str, Mapping[str, str]]]) -> list[str]:
    """A line for each fact that differs. `views` has each worker's host and facts, by rank."""
    lines = []
    for name in dict.fromkeys(name for _, facts in views for name in facts):
        holders: dict[str, dict[str, int]] = defaultdict(dict)
        for rank, (host, facts) in enumerate(views):
            holders[facts.get(name, "absent")].setdefault(host, rank)
        if len(holders) > 1:
            groups = (f"{value:.{_LONGEST_VALUE}} on {_places(h)}" for value, h in holders.items())
            lines.append(f"{name}: {'; '.join(_shortened(list(groups)))}")
    return lines


def option_facts(options: BaseModel, leaving_out: Set[str] = frozenset()) -> dict[str, object]:
    values = options.model_dump(exclude=set(leaving_out))
    return {flag(name): "not set" if value is None else value for name, value in values.items()}


def recipe_facts(recipe: ResolvedRecipe) -> dict[str, object]:
    """Hosts may keep their files in different places, so only the files' content is compared."""
    return option_facts(recipe, LOCATIONS)


def on_host(failure: IsotrainError) -> IsotrainError:
    """`failure` with this host's name, for the other hosts to show."""
    kind = InputError if isinstance(failure, InputError) else RunError
    return kind(f"On {socket.gethostname()}: {failure}")


def content(checksum: str) -> str:
    return f"content {checksum[:16]}"


def _places(first_ranks: Mapping[str, int]) -> str:
    return ", ".join(_shortened([f"{host} (worker {n})" for host, n in first_ranks.items()]))


def _shortened(items: list[str]) -> list[str]:
    rest = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"and {rest} more"] if rest > 0 else items
