"""A user's own model, data and loss as a workload."""

import copy
import math
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config.resolved import CustomRecipe, ResolvedRecipe
from isotrain.data.indexed import IndexedRows
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.seeds import generators_restored
from isotrain.errors import InputError, did_you_mean
from isotrain.events import Listener
from isotrain.runs.record import RunRecord
from isotrain.strategies.base import Strategy
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers import group
from isotrain.workers.agreement import Facts, content, recipe_facts, require_agreement
from isotrain.workers.base import SharedFolder
from isotrain.workloads.base import Metrics, ModelAndLoss, Split, Traits
from isotrain.workloads.custom.coupled import coupling_of
from isotrain.workloads.custom.dataset import DatasetExamples
from isotrain.workloads.custom.fingerprints import code_hash, content_hash, data_hash, is_sampled
from isotrain.workloads.custom.loss import CheckedLoss
from isotrain.workloads.custom.model import build_model, model_hash
from isotrain.workloads.custom.optimizer import OptimizerTemplate, TemplateRule

_SEED_THE_MODEL = (
    "Create the layers inside the model function, drawing only from random, numpy.random and "
    "torch's global generator, which isotrain seeds. Any file that it loads must be the same on "
    "every host."
)


@dataclass(frozen=True)
class SharedDataset:
    """A dataset for the workers. It is pickled with the job, unless it is stored in `files`."""

    rows: DatasetExamples
    files: SharedFolder | None = None

    def open(self) -> DatasetExamples:
        if self.files is None:
            return self.rows
        return replace(self.rows, dataset=IndexedRows(self.files.local_path()))


@dataclass(frozen=True)
class CustomWorkload:
    record: RunRecord
    model: Callable[[], Any]
    model_is_reused: bool
    loss: Callable[..., Any]
    coupled_loss: Callable[..., Any] | None
    compute_metrics: Callable[[dict[str, Tensor]], Mapping[str, Any]] | None
    template: OptimizerTemplate | None
    splits: Mapping[Split, SharedDataset]
    loader_processes: int
    shards_weights: bool
    needs_reference = False

    def examples(self, split: Split) -> DatasetExamples | None:
        return self.splits[split].open() if split in self.splits else None

    def evaluation_examples(self) -> Mapping[str, DatasetExamples]:
        return {"": self.splits["eval_data"].open()} if "eval_data" in self.splits else {}

    def facts(self) -> Facts:
        checksums = dict(self.record.fingerprints)
        for name, split in self.splits.items():
            if split.files is not None:
                split.files.local_path()  # A host that can't get the rows fails here, by name.
            elif is_sampled(split.rows.dataset):  # It may read this host's own files.
                with generators_restored():
                    checksums[name] = data_hash(split.rows, lambda event: None)
        collate = self.splits["train_data"].rows.collate_function
        functions = {"loss": self.loss, "collate": collate, "coupled_loss": self.coupled_loss}
        for role, function in functions.items():
            checksums[f"the code of {role}"] = code_hash(function, values=False)
        facts = {name: content(checksum) for name, checksum in checksums.items() if checksum}
        return facts | recipe_facts(self.record.recipe)

    def build(self, emit: Listener) -> ModelAndLoss:
        model = build_model(self.model)
        if self.model_is_reused:
            model = copy.deepcopy(model)
        self._require_same_start(model)
        keeps = self.compute_metrics is not None
        loss = CheckedLoss(
            self.loss,
            keeps_outputs=keeps,
            coupled=self.coupled_loss is not None,
            sharded=self.shards_weights,
            emit=emit,
        )
        return ModelAndLoss(model, loss)

    def examine(
        self, strategy: Strategy, strategy_name: str, device: torch.device, emit: Listener
    ) -> Traits:
        return Traits(
            rows_interact="isotrain can't tell how your model and loss treat their rows",
            coupling=coupling_of(self.coupled_loss) if self.coupled_loss else None,
        )

    def flops(self, model: nn.Module) -> None:
        """isotrain can't tell how often your model and loss use each weight."""

    def update_rule(self, recipe: ResolvedRecipe) -> UpdateRule:
        return UpdateRule(recipe) if self.template is None else TemplateRule(recipe, self.template)

    def calibrate(self, evaluation: Evaluation) -> dict[str, Any]:
        return {}

    def metrics(self, evaluation: Evaluation) -> Metrics:
        scores = {"loss": evaluation.loss} | evaluation.terms
        if self.compute_metrics is not None:
            if not evaluation.outputs:
                raise InputError(
                    "metrics has nothing to work on. Return the tensors that it needs from loss, "
                    'as in (sum, count, {"logits": logits, "labels": labels}).'
                )
            scores |= _checked_metrics(self.compute_metrics(evaluation.outputs), scores)
        best = self.record.recipe.best_metric
        if best is not None and best not in scores:
            raise InputError(
                f"best_metric can't be {best!r}: evaluation gives {', '.join(scores)}."
                f"{did_you_mean(best, scores)}"
            )
        return Metrics(scores)

    def higher_is_better(self, metric: str) -> bool:
        assert isinstance(self.record.recipe, CustomRecipe)
        return bool(self.record.recipe.higher_is_better)

    def _require_same_start(self, model: nn.Module) -> None:
        """Each worker builds its own model, and none are copied over."""

        def facts() -> Facts:
            state = model.state_dict()
            return {f"the start of {name}": content(content_hash(state[name])) for name in state}

        require_agreement(facts, _SEED_THE_MODEL)
        group.on_every_worker(partial(self._require_drivers_model, model))

    def _require_drivers_model(self, model: nn.Module) -> None:
        """The driver exports the frozen weights of the model that it built itself."""
        if model_hash(model) != self.record.fingerprints["model"]:
            raise InputError(
                f"The model function built a different model on {socket.gethostname()} (worker "
                f"{group.rank()}) than it did at first. {_SEED_THE_MODEL}"
            )


def _checked_metrics(computed: Any, taken: Mapping[str, float]) -> dict[str, float]:
    try:
        figures = {str(k): math.nan if v is None else float(v) for k, v in computed.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"metrics must return a dict of numbers, but it returned {computed!r:.200}."
        ) from None
    if repeated := sorted(figures.keys() & taken.keys()):
        raise InputError(f"metrics returned {repeated[0]!r}, which loss logs already. Rename one.")
    return figures
