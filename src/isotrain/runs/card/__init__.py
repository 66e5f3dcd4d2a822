"""README.md of an exported model: a model card with the Hugging Face hub's metadata.

It is meant to be published. It takes locations only from `public_recipe`, and holds nothing of the
time or the layout.
"""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from isotrain.config.resolved import CustomRecipe
from isotrain.runs.branching import from_python
from isotrain.runs.card.recipe import public_recipe, split_metric
from isotrain.runs.command import as_command, in_order, visible
from isotrain.runs.metrics import metrics_at
from isotrain.runs.saved import SavedStep
from isotrain.runs.starts import base_model_of, hub_model

CARD = "README.md"
_PIPELINES = {
    "AutoModel": "sentence-similarity",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}
"""seq2seq has none, since transformers and the hub have dropped text2text-generation."""
_LABELS_SHOWN = 200
_NOT_SCORES = ("tokens", "majority_accuracy")
_NOT_SETTINGS = ("model", "train_data", "eval_data", "mix")


@dataclass(frozen=True)
class Contents:
    """What is in the folder, if it is a Hugging Face model."""

    auto_class: str
    labels: dict[int, str] = field(default_factory=dict)
    adapter: bool = False
    dtype: str = "float32"


def write_card(folder: Path, saved: SavedStep, contents: Contents | None = None) -> None:
    """`contents` is None for a model from the user's own code."""
    import jinja2

    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"code": _code, "cell": lambda text: _code(text).replace("|", r"\|")}
    template = resources.files(__package__).joinpath("card.md").read_text("utf-8")
    card = _Card(saved, contents)
    text = environment.from_string(template).render(
        card=card, record=saved.record, contents=contents, labels_shown=_LABELS_SHOWN
    )
    (folder / CARD).write_text(f"---\n{_yaml(card.metadata())}---\n\n{text.strip()}\n", "utf-8")


class _Card:
    """The facts that card.md puts into words."""

    def __init__(self, saved: SavedStep, contents: Contents | None) -> None:
        self._saved, self._record, self._contents = saved, saved.record, contents
        self._public = public_recipe(saved.record)
        self.options, self.step = self._public.options, saved.checkpoint.step
        self.is_runs_model = self.step == saved.record.exported_step
        self.is_best = self.step == saved.checkpoint.evaluation_state.best_step
        self.on_hub = hub_model(saved.record)
        # peft would take an earlier ancestor for the model to put the adapter on.
        indirect = contents and contents.adapter and not self.on_hub
        self.base_model = None if indirect else base_model_of(saved.record)
        self.pipeline = contents and _PIPELINES.get(contents.auto_class)
        classifies = contents and contents.auto_class.endswith("Classification")
        labels = contents.labels if contents and classifies else {}
        self.labels = [labels[number] for number in sorted(labels)] if len(labels) > 1 else []

    def metadata(self) -> dict[str, Any]:
        adapter, task = self._contents and self._contents.adapter, self._record.recipe.task
        library = (
            "sentence-transformers" if self.pipeline == "sentence-similarity" else "transformers"
        )
        scores = [each for each in self.scores if each[1] not in _NOT_SCORES]
        trained_on = [place for source in self.sources for place in source["places"]]
        found: dict[str, Any] = {
            "library_name": "peft" if adapter else library if self._contents else "pytorch",
            "pipeline_tag": self.pipeline,
            "base_model": self.base_model,
            "base_model_relation": self.base_model and ("adapter" if adapter else "finetune"),
            "tags": ["isotrain", task, *["custom_code"] * self._record.ran_model_code],
            "datasets": [
                *dict.fromkeys(filter(None, map(self._public.hub_datasets.get, trained_on)))
            ],
            "metrics": [*dict.fromkeys(visible(metric) for _, metric, _ in scores)],
        }
        results = [
            {
                "task": {"type": self.pipeline or task},
                "dataset": self._dataset(source),
                "metrics": [{"type": visible(m), "value": v} for s, m, v in scores if s == source],
            }
            for source in dict.fromkeys(source for source, _, _ in scores)
        ]
        found["model-index"] = results and [{"name": self.name, "results": results}]
        return {name: value for name, value in found.items() if value}

    @property
    def name(self) -> str:
        base = (self.base_model or "isotrain").rpartition("/")[2]
        return _slug(f"{base}-{self._record.recipe.task}")

    @cached_property
    def scores(self) -> list[tuple[str, str, float]]:
        """Source, metric and value. Four digits hide the rounding that a layout can change."""
        return [
            (*split_metric(name.removeprefix("eval_"), self._public.source_names), _rounded(value))
            for name, value in metrics_at(self._saved.run, self.step).items()
            if name.startswith("eval_") and isinstance(value, int | float) and math.isfinite(value)
        ]

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        """Older runs list no sources, so their size is unknown."""
        places = [*self.options.get("mix", ())] or [self.options.get("train_data")]
        uses = [use for use in self._record.sources if use.weight]
        return [
            {"places": _listed(place), "use": uses[number] if len(uses) == len(places) else None}
            for number, place in enumerate(places)
        ]

    @property
    def held_out(self) -> dict[str, list[str]]:
        given = self.options.get("eval_data")
        named = given if isinstance(given, dict) else {"": given} if given else {}
        return {name: _listed(place) for name, place in named.items()}

    @property
    def settings(self) -> str:
        """The recipe with the defaults that isotrain chose, as a config file would have it."""
        recipe = self._record.recipe
        chosen = (
            "optimizer",
            "lr_scheduler",
            "weight_decay",
            "max_grad_norm",
            "seed",
            "max_length",
        )
        columns = recipe.named_columns() if hasattr(recipe, "named_columns") else {}
        values = {name: getattr(recipe, name, None) for name in (*chosen, "lora_alpha")}
        values |= {f"{role}_column": column for role, column in columns.items()} | self.options
        shown = {
            n: v for n, v in in_order(values).items() if v is not None and n not in _NOT_SETTINGS
        }
        return _fenced(_yaml(shown), "yaml")

    @property
    def commands(self) -> str | None:
        if self._contents is None or from_python(self.options):
            return None
        options, exported = self.options | {"output_dir": "run"}, "run"
        if not self.is_runs_model:
            options |= {"save_steps": self.step, "keep_checkpoints": self._record.total_steps}
            exported = f"run/checkpoints/step-{self.step}"
        lines = [as_command(options)]
        dtype = {"bfloat16": " --dtype bf16", "float16": " --dtype fp16"}.get(
            self._contents.dtype, ""
        )
        if dtype or not self.is_runs_model:
            only = " --adapter-only" * self._contents.adapter
            lines.append(f"isotrain export {exported} --output exported{dtype}{only}")
        return _fenced("\n".join(lines) + "\n", "sh")

    @property
    def own_model(self) -> bool:
        return isinstance(self._record.recipe, CustomRecipe)

    def _dataset(self, source: str) -> dict[str, str]:
        trained_on = [place for each in self.sources for place in each["places"]]
        places = self.held_out.get(source) or [p for each in self.held_out.values() for p in each]
        name = ", ".join(place.removeprefix("./") for place in places or trained_on) or "data"
        found = {
            "name": visible(source or name),
            "type": self._public.hub_datasets.get(name) or _slug(name),
        }
        if "eval_fraction" in self.options:
            found["name"] += " (held-out rows)"
        extra = {
            "config": self.options.get("dataset_config"),
            "split": self.options.get("eval_split"),
        }
        return found | {key: visible(value) for key, value in extra.items() if value}


def _listed(places: str | list[str] | None) -> list[str]:
    return [places] if isinstance(places, str) else places or []


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.4g}")


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-.") or "data"


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=math.inf)


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, *(len(run) + 1 for run in re.findall("`*", text)))


def _fenced(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}{_fence(text, 3)}"


def _code(value: object) -> str:
    """A code span, in which Markdown and HTML are only text."""
    text = visible(str(value)) or " "
    padding = " " * bool(text.strip() and (text[0] in "` " or text[-1] in "` "))
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"
