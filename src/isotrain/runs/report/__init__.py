"""report.html: a self-contained page about one run or several."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from typing import Any

from isotrain.errors import RunError
from isotrain.runs.confusions import read_confusions
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import RunRecord, require_record
from isotrain.runs.scrubbing import scrub
from isotrain.runs.speeds import read_slow_workers
from isotrain.runs.storage import Folder

REPORT = "report.html"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666")
_CONFUSIONS_SHOWN = 15
_NOT_CURVES = {"step", "epoch", "tokens", "seconds", "eval_tokens", "eval_majority_accuracy"}
_TITLES = {
    "loss": "Training loss",
    "grad_norm": "Gradient norm, before clipping",
    "throughput": "Tokens a second",
    "learning_rate": "Learning rate",
}


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    folder: Folder
    record: RunRecord
    curves: dict[str, list[tuple[int, float]]]


def write_report(folders: Sequence[Folder], to: Folder) -> None:
    """`to` is the page's own path or URL."""
    import jinja2

    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [
        _Run(name, _COLOURS[index % len(_COLOURS)], folder, require_record(folder), _curves(folder))
        for index, (name, folder) in enumerate(zip(names, folders, strict=True))
    ]
    for folder in folders:
        with suppress(RunError):  # The folder may be read-only.
            scrub(folder)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = _figure
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=runs,
        charts=_charts(runs),
        results=_side_by_side([run.record.metrics for run in runs]),
        recipe=_side_by_side([run.record.recipe.model_dump() for run in runs]),
        slow=[(run, *found) for run in runs for found in read_slow_workers(run.folder)],
        classes=[(run, *found) for run in runs if (found := _classes(run))],
    )
    to.parent.write(to.name, page.encode(errors="replace"))


def _curves(folder: Folder) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in read_metrics(folder):
        if line.get("seconds"):
            line["throughput"] = line["tokens"] / line["seconds"]
        for name, value in line.items():
            if name not in _NOT_CURVES and isinstance(value, int | float):
                curves.setdefault(name, []).append((line["step"], value))
    return curves


def _charts(runs: list[_Run]) -> list[tuple[str, str]]:
    """Each chart's title and SVG. The SVG holds no user text, so the page need not escape it."""
    from isotrain.runs.report.charts import Curve, draw

    names = dict.fromkeys(name for run in runs for name in run.curves)
    charts = []
    for name in sorted(names, key=lambda name: (name != "loss", not name.startswith("eval_"))):
        curves = [
            Curve(run.curves[name], run.colour, [use.first_step for use in run.record.layouts[1:]])
            for run in runs
            if name in run.curves
        ]
        title = _TITLES.get(name, name.replace("eval_", "Evaluation ").replace("_", " "))
        charts.append((title, draw(curves, smoothed=name in ("loss", "grad_norm", "throughput"))))
    return charts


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
