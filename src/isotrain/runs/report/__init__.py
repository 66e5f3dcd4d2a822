"""report.html: a self-contained page about one run or several."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from itertools import product
from typing import Any

from isotrain.errors import RunError
from isotrain.events import share_of_peak
from isotrain.runs.confusions import read_confusions
from isotrain.runs.error_rows import read_errors
from isotrain.runs.liveness import state_of
from isotrain.runs.metrics import counted_unit, read_metrics, with_tokens_seen
from isotrain.runs.record import RunRecord, require_record
from isotrain.runs.scrubbing import scrub
from isotrain.runs.speeds import read_slow_workers
from isotrain.runs.storage import Folder

REPORT = "report.html"
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666"),
    *("#6a3d9a", "#8c510a", "#a6b800", "#b2182b", "#35c4b5", "#1b2a49", "#f4a582"),
)
_MOST_SIDE_BY_SIDE = 4
"""With more runs, each has a row in the tables, and only the first has its details open."""
_CONFUSIONS_SHOWN = 15
_NOT_CURVES = ("step", "epoch", "tokens", "tokens_seen", "seconds")
_CONSTANT_METRICS = ("tokens", "majority_accuracy")
_TITLES = {
    "loss": "Training loss",
    "grad_norm": "Gradient norm, before clipping",
    "tokens/s": "Tokens a second",
    "rows/s": "Rows a second",
    "mfu": "Share of the devices' peak rate (MFU)",
    "learning_rate": "Learning rate",
}
_SMOOTHED = ("loss", "grad_norm", "tokens/s", "rows/s", "mfu")

Line = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    folder: Folder
    record: RunRecord
    curves: dict[str, list[tuple[int, float]]]
    totals: dict[str, str]
    sources: list[tuple[str, int, float]]
    """With --mix, each source's name, its tokens in the logged steps, and its share of them."""
    steps: range
    state: str


@dataclass(frozen=True)
class Ranking:
    """A sweep's table, which heads its report."""

    rows: list[list[str]]
    """The first is the heading."""
    runs: list[str]
    """For each later row, the name of its run's folder."""
    notes: list[str]


def write_report(folders: Sequence[Folder], to: Folder, ranking: Ranking | None = None) -> None:
    """`to` is the page's own path or URL."""
    import jinja2

    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [
        _open_run(name, _COLOURS[index % len(_COLOURS)], folder)
        for index, (name, folder) in enumerate(zip(names, folders, strict=True))
    ]
    for folder in folders:
        with suppress(RunError):  # The folder may be read-only.
            scrub(folder)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = _figure
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        title=to.parent.name if ranking else ", ".join(names),
        ranking=ranking,
        colours={run.folder.name: run.colour for run in runs},
        many=len(runs) > _MOST_SIDE_BY_SIDE,
        runs=runs,
        charts=_charts(runs),
        results=_side_by_side([run.totals | run.record.metrics for run in runs]),
        recipe=_side_by_side([run.record.recipe.model_dump() for run in runs]),
        slow=[(run, *found) for run in runs for found in read_slow_workers(run.folder)],
        classes=[(run, *found) for run in runs if (found := _classes(run))],
        errors=[(run, rows) for run in runs if (rows := read_errors(run.folder, run.record))],
    )
    to.parent.write(to.name, page.encode(errors="replace"))


def _open_run(name: str, colour: str, folder: Folder) -> _Run:
    record, lines = require_record(folder), list(with_tokens_seen(read_metrics(folder)))
    unit, steps = counted_unit(record.recipe), [line for line in lines if "tokens" in line]
    totals = {f"{unit}s seen": f"{steps[-1]['tokens_seen']:,}"} if steps else {}
    if (share := share_of_peak(steps)) is not None:
        totals["share of peak rate"] = f"{share:.1%}"
    tokens = Counter[str]()
    for line in steps:
        tokens.update(line.get("tokens_by_source", {}))
    sources = [(source, count, count / (tokens.total() or 1)) for source, count in tokens.items()]
    span = range(steps[0]["step"], steps[-1]["step"] + 1) if steps else range(0)
    state = "died" if (found := state_of(folder, record)) == "dead" else found
    return _Run(name, colour, folder, record, _curves(lines, unit), totals, sources, span, state)


def _curves(lines: list[Line], unit: str) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in lines:
        if line.get("seconds"):
            line[f"{unit}s/s"] = line["tokens"] / line["seconds"]
        for name, value in line.items():
            if name not in _NOT_CURVES and isinstance(value, int | float):
                curves.setdefault(name, []).append((line["step"], value))
    # Each named source of evaluation data has the metrics of the whole, after its own prefix.
    prefixes = [name.removesuffix("loss") for name in curves if re.match("eval_(.+_)?loss$", name)]
    for prefix, metric in product(prefixes, _CONSTANT_METRICS):
        curves.pop(prefix + metric, None)
    return curves


def _charts(runs: list[_Run]) -> list[tuple[str, str]]:
    """Each chart's title and SVG. The SVG holds no user text, so the page need not escape it."""
    from isotrain.runs.report.charts import Curve, draw

    names = dict.fromkeys(name for run in runs for name in run.curves)
    charts, few = [], len(runs) <= _MOST_SIDE_BY_SIDE
    for name in sorted(names, key=_place):
        curves = [
            Curve(run.curves[name], run.colour, _restarts(run) if few else [])
            for run in runs
            if name in run.curves
        ]
        charts.append((_title(name, names), draw(curves, smoothed=name in _SMOOTHED)))
    return charts


def _restarts(run: _Run) -> list[int]:
    return [use.first_step for use in run.record.layouts[1:]]


def _place(name: str) -> tuple[bool, ...]:
    """The training loss comes first, then the evaluation losses, and then the other metrics."""
    evaluated = name.startswith("eval_")
    is_loss = evaluated and name.endswith("_loss")
    return name != "loss", name != "eval_loss", not is_loss, not evaluated


def _title(name: str, names: Iterable[str]) -> str:
    if not name.startswith("eval_"):
        return _TITLES.get(name, name.replace("_", " "))
    # A source's name is shown as it was given, with its underscores.
    losses = [each for each in names if each.endswith("_loss") and name.startswith(each[:-4])]
    prefix = max(losses, key=len, default="eval_loss").removesuffix("loss")
    words = "Evaluation", prefix[len("eval_") : -1], name.removeprefix(prefix).replace("_", " ")
    return " ".join(filter(None, words))


def _side_by_side(tables: list[dict[str, Any]]) -> list[tuple[str, list[Any], bool]]:
    """For each name that any table sets: the name, its values, and whether they differ."""
    names = dict.fromkeys(name for table in tables for name in table if table[name] is not None)
    rows = {name: [table.get(name) for table in tables] for name in names}
    return [(name, row, any(value != row[0] for value in row)) for name, row in rows.items()]


def _classes(run: _Run) -> tuple[int, object, object] | None:
    found = read_confusions(run.folder, run.record.exported_step)
    if found is None:
        return None
    step, confusions = found
    return step, confusions.scores(), confusions.most_common(_CONFUSIONS_SHOWN)


def _figure(value: object) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
