"""Build the model that a run started from again, for a task that measures against it."""

from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import TextRecipe, WeightPlan
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.errors import InputError
from isotrain.models.auto_maps import CONFIG
from isotrain.models.building import Architecture, dtype_of
from isotrain.models.deferred import values_of
from isotrain.models.remote_code import code_of
from isotrain.models.saving import Values
from isotrain.models.source import Source, load_config
from isotrain.runs.record import RunRecord
from isotrain.workloads.text.finding import ModelFinder
from isotrain.workloads.text.tasks.base import SETTINGS_FILE, Task
from isotrain.workloads.text.workload import adapt, load

_KEY = "reference"


class StartingModel(BaseModel):
    """Saved in the task's settings. New tokens and 4-bit layers make it differ from its files."""

    choice: ModelChoice
    """It has the model's name, without any credential, and its revision."""
    fingerprint: str
    plan: WeightPlan
    seed: int
    precision: str

    def find(self, finder: ModelFinder) -> Source:
        name, needs = self.choice.model, "The scores compare the model with its starting model"
        try:
            source = finder.stored(name, self.choice.revision, weights=True)
        except InputError as error:
            raise InputError(
                f"{needs}, and {name} can't be opened. {error} Restore it, or give its new place "
                f"as details.{_KEY}.choice.model in the trained model's {SETTINGS_FILE}."
            ) from None
        if source.fingerprint(weights=True) != self.fingerprint:
            raise InputError(f"{needs}, and {name} has changed since. Restore the original.")
        return source

    def load(self, task: Task, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
        """`folder` has the files of the source that `find` returned."""
        # The trained model's config won't do: an adapter may have untied its embeddings.
        code = {CONFIG: own} if (own := code_of(task.config)) else {}
        config = load_config(Source(self.choice.model, folder, None, code=code))
        config.get_text_config().vocab_size = task.config.get_text_config().vocab_size
        with generators_restored():
            seed_everything(self.seed, "weights")
            loaded = load(Architecture(task.auto_class, config), folder, self.plan, self.seed)
            model = adapt(loaded, self.choice, self.plan)
        values = self._values(model)
        for name, parameter in model.named_parameters():
            parameter.data = values(parameter).to(device, dtype_of(name, loaded.model, dtype))
        return model.to(device).eval()

    def _values(self, model: Any) -> Values:
        """Frozen weights are rounded as they were in training, and as they are in the export."""
        frozen = torch.bfloat16 if self.precision == "bf16" else torch.float32

        def values(parameter: Tensor) -> Tensor:
            stored = values_of(parameter)
            return stored if parameter.requires_grad else stored.to(frozen)

        if not self.choice.quantize:
            return values
        from isotrain.models.quantization import with_rounded_layers

        return with_rounded_layers(model, values, frozen)


def save_starting_model(task: Task, record: RunRecord) -> None:
    recipe, fingerprint = record.recipe, record.fingerprints["model"]
    assert isinstance(recipe, TextRecipe)
    assert fingerprint is not None
    start = StartingModel(
        choice=recipe.only(ModelChoice).model_copy(update={"tokenizer": None}),
        fingerprint=fingerprint,
        plan=record.weight_plan,
        seed=recipe.seed,
        precision=recipe.precision,
    )
    task.settings.details = task.settings.details | {_KEY: start.model_dump(mode="json")}


def starting_model_of(task: Task, model: Source) -> StartingModel:
    if _KEY not in task.settings.details:
        raise InputError(
            f"{task.name}'s scores compare a model with the one that it started from, and isotrain "
            f"did not train {model.name} with {task.name}. Give a model that it did, or another "
            "--task."
        )
    try:
        return StartingModel.model_validate(task.settings.details[_KEY])
    except ValidationError:
        raise InputError(
            f"The {SETTINGS_FILE} of {model.name} is damaged. Export the model again."
        ) from None
