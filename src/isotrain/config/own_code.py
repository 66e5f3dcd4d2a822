"""Options for running a user's own code. They are Python keywords only, with no flags."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import model_validator

from isotrain.config.commands import Bookkeeping, Display
from isotrain.config.layout import Layout, Placement
from isotrain.config.options import PathText, option
from isotrain.config.recipe import CustomSettings

Function = Callable[..., Any]


class LaunchOptions(Display, Placement):
    output_dir: PathText | None = option(None, "Folder or URL for checkpoints, history and logs.")
    max_failures: int = option(0, "Start again this many times when a worker is lost.", ge=0)
    keep_checkpoints: int | None = option(None, "Newest checkpoints to keep. Default: all.", ge=1)


class CustomOptions(Display, Layout, Bookkeeping, CustomSettings):
    model: Any = option(None, "A function without arguments that builds the nn.Module.")
    train_data: Any = option(None, "A map-style dataset, a path, a DataFrame or a Ray Dataset.")
    eval_data: Any = option(None, "Data to evaluate on, in any form that train_data takes.")
    loss: Any = option(None, "loss(model, batch) returns (sum, count) or (sum, count, terms).")
    collate: Function | None = option(None, "Makes a batch from a list of rows. Default: torch's.")
    metrics: Function | None = option(None, "Computes metrics from the loss's tensor terms.")
    optimizer: Any = option("adamw", "adamw, sgd, or a function from the model to an optimiser.")
    row_length: Function | None = option(None, "Returns a row's length, to batch by tokens.")
    dataloader_workers: int = option(0, "Processes that read ahead for each worker.", ge=0)

    @model_validator(mode="after")
    def _check_code(self) -> Self:
        if not callable(self.model) or (
            hasattr(self.model, "state_dict") and not isinstance(self.model, type)
        ):
            raise ValueError(
                f"with a loss of your own, model must be a function that builds the module, not "
                f"a {type(self.model).__name__}. Write model=lambda: MyModel(...)"
            )
        if not callable(self.loss) or hasattr(self.loss, "reduction"):
            raise ValueError(
                "a model of your own needs loss, a function from (model, batch) to the summed "
                "loss and the number of targets, such as lambda model, batch: "
                '(F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))'
            )
        if self.train_data is None:
            raise ValueError("give train_data: anything with __len__ and __getitem__")
        if self.gradient_checkpointing:
            raise ValueError(
                "a model of your own chooses what to recompute: drop gradient_checkpointing, and "
                "call torch.utils.checkpoint.checkpoint(..., use_reentrant=False) in its forward"
            )
        return self

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if not callable(self.optimizer) and self.optimizer not in ("adamw", "sgd"):
            raise ValueError(
                'give optimizer as "adamw", "sgd" or a function such as '
                "lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3)"
            )
        for name in ("learning_rate", "weight_decay"):
            if callable(self.optimizer) and getattr(self, name) is not None:
                raise ValueError(f"drop {name}, and set it in your optimizer function instead")
        return self

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        if self.row_length is None and self.micro_batch_tokens:
            raise ValueError("give row_length with micro_batch_tokens, or use micro_batch_size")
        if self.row_length is not None and self.micro_batch_size:
            raise ValueError("with row_length, give micro_batch_tokens and not micro_batch_size")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for name in ("metrics", "eval_steps", "best_metric", "early_stopping"):
            if getattr(self, name) is not None and self.eval_data is None:
                raise ValueError(f"add eval_data, without which {name} has no effect")
        by_loss = self.best_metric in (None, "loss", "eval_loss")
        if not by_loss and self.higher_is_better is None:
            raise ValueError(
                f"say which way {self.best_metric} improves, with higher_is_better=True or False"
            )
        if self.best_metric is None and self.higher_is_better is not None:
            raise ValueError("add best_metric, without which higher_is_better has no effect")
        return self
