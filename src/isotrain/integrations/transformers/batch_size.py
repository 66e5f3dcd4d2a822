"""The global batch size of a script that doesn't give one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from isotrain.integrations.steps import NEW_RUN, announce
from isotrain.runs.resume import WAS_NOW, check_resume

_KEY = "batch_arguments"
_PRODUCT = "per_device_train_batch_size x gradient_accumulation_steps"


@dataclass(frozen=True)
class BatchArguments:
    """The factors of the batch that `transformers.Trainer` would take a step with."""

    per_device: int
    accumulation: int
    workers: int
    gpus: int
    """Above 1 if Trainer would spread this one process over several GPUs."""

    @property
    def total(self) -> int:
        return self.per_device * self.accumulation * self.workers * self.gpus

    @property
    def record(self) -> dict[str, Any]:
        return {_KEY: [self.per_device, self.accumulation]}

    def __str__(self) -> str:
        devices = f"{self.workers} worker{'s' * (self.workers > 1)}"
        return (
            f"per_device_train_batch_size {self.per_device} x gradient_accumulation_steps "
            f"{self.accumulation} x {f'{self.gpus} GPUs' if self.gpus > 1 else devices}"
        )

    def choose(self, saved: Mapping[str, Any] | None) -> int:
        """Announce and return the global batch size. `saved` is a resumed checkpoint's recipe."""
        if saved is None:
            instead = " in place of gradient_accumulation_steps" * (self.accumulation > 1)
            announce(
                f"The global batch size is {self.total} ({self}). A resume keeps it. To get the "
                "same model from a new run on any number of workers, give the Trainer "
                f"global_batch_size={self.total}{instead}."
            )
            return self.total
        kept: int = saved["global_batch_size"]
        if kept == self.total:
            announce(f"Keeping the checkpoint's global batch size of {kept} ({self}).")
            return kept
        before = saved.get(_KEY)
        if before and before[0] * before[1] != self.per_device * self.accumulation:
            # Not just other workers: the user asked for another batch, which we must not ignore.
            sizes = f"{before[0]} x {before[1]}", f"{self.per_device} x {self.accumulation}"
            line = (
                f"{WAS_NOW.format(_PRODUCT, *sizes)}, which would change the global batch size "
                f"from {kept} to {self.total} (to save memory, lower the first and raise the other)"
            )
            check_resume({"global_batch_size": line}, "The checkpoint", NEW_RUN)
        announce(
            f"Keeping the checkpoint's global batch size of {kept}, so that the model stays the "
            f"same. A new run would have {self.total} ({self})."
        )
        return kept
