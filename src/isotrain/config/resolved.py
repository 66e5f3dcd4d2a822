"""The recipe with every default filled in, as workers use it and as run.json stores it.

These classes inherit the option groups, so a new option needs no change here. A run that was
stored before an option existed opens with that option's default.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from isotrain.config.recipe import Batching, CustomSettings, Optimization, Precision, Recipe
from isotrain.credentials import withhold

OWN_MODEL = "own-model"
"""The task of a run whose model, data and loss are the user's own code."""
FIXED_CUT_TOKENS = {"cpu": 640, "cuda": 4096}
"""Results depend on these, so they can't follow the free memory. See `NUMERICS_VERSION`."""
EXACT_CUT_TOKENS = FIXED_CUT_TOKENS | {"cpu": 2048}
"""For a built-in task with --exact, whose workers exchange gradients after every micro-batch."""


class ResolvedRecipe(Optimization, Batching):
    """The settings that every run has, whether it trains a built-in task or a user's model."""

    task: str
    model: str
    train_data: str | None
    """None with --mix."""
    eval_data: str | dict[str, str] | None
    precision: Precision
    global_batch_size: int
    optimizer: str  # type: ignore[assignment]
    """"adamw", "sgd", or the class name of a user's own optimiser."""
    learning_rate: float
    warmup_steps: int
    eval_steps: int | None
    """Set only with `best_metric`, because the evaluation steps then affect what is exported."""
    device_type: str
    numerics_version: int

    @field_validator(
        "model", "tokenizer", "train_data", "eval_data", "mix", "branch_from", check_fields=False
    )
    @classmethod
    def _drop_credentials(cls, location: Any) -> Any:
        """A recipe is stored and shown. Data and models are opened from the options instead."""
        if isinstance(location, dict):  # Paths with their weights, or names with their paths.
            return {withhold(k): cls._drop_credentials(v) for k, v in location.items()}
        return withhold(location) if isinstance(location, str) else location

    @property
    def micro_batch_limit(self) -> int:
        """Under a fixed cut, the limit on the total padded length of a micro-batch's rows."""
        return self.micro_batch_tokens or FIXED_CUT_TOKENS[self.device_type]


class TextRecipe(ResolvedRecipe, Recipe):
    """The recipe of a built-in task."""

    # A later release may store more settings in the same format.
    model_config = ConfigDict(extra="allow")

    head_ids: list[int | None] | None = Field(None, exclude_if=lambda ids: ids is None)
    """Where the rows of the base model's head went. See `models.heads`."""
    pooling: str | None = Field(None, exclude_if=lambda pooling: pooling is None)
    """It comes from the model's files, but not from those in the model's fingerprint."""
    code_revisions: dict[str, str] | None = Field(None, exclude_if=lambda commits: not commits)
    """The commit of each other repository that has code for the model. It permits nothing."""


class CustomRecipe(ResolvedRecipe, CustomSettings):
    """The recipe of a user's own module, dataset and loss."""

    model_config = TextRecipe.model_config

    @property
    def micro_batch_limit(self) -> int:
        # Without row_length, every row has length 1, so the limit counts rows.
        return self.micro_batch_size or super().micro_batch_limit


class WeightPlan(BaseModel):
    """What isotrain decided about a model's weights. A run keeps it for resuming and exporting."""

    stored_vocab_size: int | None = None
    """If the embeddings grow, the number of rows that they have in the model's files."""
    fresh_rows: dict[str, list[int]] = {}
    """For each embedding table, the tokens whose rows are new or blank, and get a start."""
    learnt_tokens: list[int] = []
    """Under LoRA, the tokens whose embeddings are trained."""
    lora_skipped: list[str] = []
    """The modules whose linear layers get no adapters. A * stands for a layer's number."""
    lora_experts: list[str] = []
    """The routed experts' weights that get adapters."""
    seed_per_weight: bool = False
    """Under --from-scratch, whether each weight has its own seed. Older runs drew all from one,
    and their frozen weights, which no checkpoint holds, must be drawn that way again."""


NO_PLAN = WeightPlan()
"""An ordinary model needs nothing more, and a run that stores no plan was trained this way."""


def parse_recipe(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    return (CustomRecipe if stored.get("task") == OWN_MODEL else TextRecipe).model_validate(stored)
