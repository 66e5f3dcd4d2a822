"""Try a built model on a few made-up rows, on its real device, to see how it may be run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from isotrain.engine.feed import to_device
from isotrain.engine.running_stats import tracking_layers
from isotrain.engine.seeds import generators_restored, numbers_after, scrambled
from isotrain.errors import InputError, IsotrainError
from isotrain.models.dropout import RowMasks
from isotrain.models.experts import balance_loss, balance_summaries
from isotrain.models.fast import (
    depends_on_longest_row,
    is_sped_up,
    next_token_loss_of,
    packer_of,
    restore_stock,
    speed_up,
)
from isotrain.models.fast.families import family_of
from isotrain.models.source import first_line
from isotrain.system.memory import is_out_of_memory
from isotrain.system.overrides import replaced
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel

Run = Callable[[Callable[[], list[Tensor]]], list[Tensor]]
"""Calls a function that uses the model, in the way that the model's strategy requires."""

_TOLERANCES = {"fp32": 1e-3, "tf32": 0.1, "bf16": 0.1}
"""Relative differences. Rounding stays well below them, and a wrong mask or row is far above."""
_FAINT_INTERACTIONS = ("mobilebert", "nystromformer")
"""Padding changes their rows by less than bf16 rounds, and frozen weights may be in bf16."""
_FAIL_THE_TRIAL = ("canine", "convbert", "fnet", "phimoe", "xlnet", "yoso")
_INTERACTS = "a row's dropout or result depends on the other rows in its pass"


def rows_likely_interact(model: Any) -> bool:
    """What `Examiner.why_rows_interact` is known to find, for a model that has no weights."""
    config = model.config.get_text_config()
    return bool(
        _interaction_by_design(model)
        or config.model_type in _FAIL_THE_TRIAL
        or (config.model_type.startswith("deberta") and getattr(config, "relative_attention", 0))
        or getattr(config, "router_jitter_noise", 0)
    )


def _interaction_by_design(model: Any) -> str | None:
    """The interactions that a trial on short rows could miss."""
    if depends_on_longest_row(model.config):
        return "the model changes with the longest row in a pass"
    if tracking_layers(model) or any("BatchNorm" in type(m).__name__ for m in model.modules()):
        return "the model normalises over the rows of a pass"
    return _INTERACTS if model.config.model_type in _FAINT_INTERACTIONS else None


@dataclass(frozen=True)
class Examiner:
    task: Task
    model: Any
    device: torch.device
    precision: str
    run: Run = lambda function: function()
    agree_on: Callable[[str | None], str | None] = lambda complaint: complaint
    """Turns this worker's complaint into that of all the workers that train the model."""

    def check_fast_path(self) -> str | None:
        """If the fast path differs from the stock model, undo it and say what went wrong."""
        if not is_sped_up(self.model):
            return None
        fast, failure = self._attempt(self._outputs)
        restore_stock(self.model)
        if failure is None:
            stock, failure = self._attempt(self._outputs)
            if failure is None and not all(map(self._agree, fast, stock)):
                failure = "it gave other results than the model's own code"
        if (failure := self.agree_on(failure)) is None:
            speed_up(self.model)
        return failure

    def why_rows_interact(self) -> str | None:
        """Say why a row's result depends on its pass, even with dropout keyed by row."""
        if packer_of(self.model):
            return None
        if reason := _interaction_by_design(self.model):
            return reason
        with self._in_fp32_if_possible() as precise:
            return self.agree_on(precise._compare_alone_and_together())

    def check_balance_loss(self) -> None:
        """Refuse a mixture of experts whose balance loss is not the usual one."""

        def both() -> list[Tensor]:
            batch, masks = self._batch([0, 1, 2])
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            with masks.applied():
                output = self.model(**inputs, use_cache=False, output_router_logits=True)
            rows = balance_summaries(
                self.task.config, output.router_logits, batch["attention_mask"]
            )
            return [balance_loss(1.0, rows).mean, output.aux_loss.reshape(())]

        with generators_restored():
            losses, failure = self._attempt(both)
        if failure is None and not self._agree(*losses):
            failure = "the model computes it in an unusual way"
        if failure := self.agree_on(failure):
            raise InputError(
                "The model's config asks for a balance loss, which isotrain can't compute over a "
                f"whole step ({failure}). To train without it, set output_router_logits to false "
                "in config.json."
            )

    @contextmanager
    def _in_fp32_if_possible(self) -> Iterator["Examiner"]:
        """Coarser rounding would hide a small effect of one row on another."""
        stock = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        # fsdp may gather a fast family's weights in bf16.
        if family_of(stock) or any(p.dtype != torch.float32 for p in self.model.parameters()):
            yield self
            return

        def run(function: Callable[[], list[Tensor]]) -> list[Tensor]:
            return self.run(torch.autocast(self.device.type, enabled=False)(function))

        with replaced(torch.backends.cuda.matmul, "allow_tf32", False):
            yield replace(self, precision="fp32", run=run)

    def _compare_alone_and_together(self) -> str | None:
        attempts: list[tuple[list[Tensor], str | None]] = []

        def attempt(rows: Sequence[int]) -> None:
            attempts.append(self._attempt(partial(self._trace, rows)))

        with generators_restored():
            draws = [numbers_after(partial(attempt, rows)) for rows in ([0, 1, 2], [1])]
        (together, failure), (alone, other_failure) = attempts
        if failure := failure or other_failure:
            return f"the model could not be tried on short rows: {failure}"
        if draws[0] != draws[1] or together[0].any():
            return "the model draws random numbers besides dropout's"
        if len(together) != len(alone) or not all(map(self._holds_row, together[1:], alone[1:])):
            return _INTERACTS
        return None

    def _attempt(self, function: Callable[[], list[Tensor]]) -> tuple[list[Tensor], str | None]:
        try:
            with torch.no_grad():
                return self.run(function), None
        except Exception as error:  # A model's own code may raise anything.
            if isinstance(error, IsotrainError) or is_out_of_memory(error):
                raise
            return [], f"{type(error).__name__}: {first_line(error)}"

    def _outputs(self) -> list[Tensor]:
        """A classifier's logits, or a language model's last hidden states and its loss."""
        batch, masks = self._batch([0, 1, 2])
        if isinstance(self.task, CausalLanguageModel) and self.task.by_document:
            batch, masks = self._as_documents(batch, masks)
        real = batch["attention_mask"].bool()
        with masks.applied():
            if self.task.auto_class != "AutoModelForCausalLM":
                logits = logits_of(self.model, batch)
                return [logits[real] if logits.ndim == 3 else logits]
            targets, loss_of = batch["input_ids"][real], next_token_loss_of(self.model)
            if loss_of is None:
                return self._stock_language_outputs(batch, real, targets)
            if packer := packer_of(self.model):
                states = packer.hidden_states(batch)
            else:
                states = loss_of.body(batch["input_ids"], use_cache=False).last_hidden_state[real]
            return [states, loss_of(states, targets)]

    def _as_documents(self, batch: Batch, masks: RowMasks) -> tuple[Batch, RowMasks]:
        """The packed path gets the rows as the documents of one block. Others keep them apart."""
        lengths = batch["lengths"]
        if packer_of(self.model) is None:
            return batch, masks.of_spans(0 * lengths, lengths.cumsum() - lengths)
        ids = batch["input_ids"][batch["attention_mask"].bool()].tolist()
        block = self.task.pad_inputs([{"input_ids": ids}]) | {"documents": lengths}
        return to_device(block, self.device), masks.of_spans([0], [0])

    def _stock_language_outputs(self, batch: Batch, real: Tensor, targets: Tensor) -> list[Tensor]:
        stock = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        seen: list[Tensor] = []
        with stock.base_model.register_forward_hook(lambda _m, _i, out: seen.append(out[0])):
            logits = logits_of(self.model, batch)
        return [seen[0][real], cross_entropy(logits[real], targets, reduction="sum")]

    def _trace(self, rows: Sequence[int]) -> list[Tensor]:
        """Whether the GPU's generator moved, then each dropout's input and the logits, by row."""
        batch, masks = self._batch(rows, _RecordedMasks)
        before = self._device_generator()
        with masks.applied():
            logits = logits_of(self.model, batch)
        assert isinstance(masks, _RecordedMasks)
        masks.record(logits)
        return [self._device_generator() != before, *masks.inputs]

    def _device_generator(self) -> Tensor:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_rng_state(self.device) if on_gpu else torch.zeros(1)

    def _batch(
        self, rows: Sequence[int], kind: type[RowMasks] = RowMasks
    ) -> tuple[Batch, RowMasks]:
        batch = to_device(self.task.trial_batch(rows), self.device)
        return batch, kind(scrambled(0, rows), self.device)

    def _holds_row(self, together: Tensor, alone: Tensor) -> bool:
        if together.ndim != 4 or alone.ndim != 4 or together.shape[1] != alone.shape[1]:
            return False
        return self._agree(together[1:2, :, : alone.shape[2], : alone.shape[3]], alone)

    def _agree(self, values: Tensor, expected: Tensor) -> bool:
        if values.shape != expected.shape:
            return False
        difference = (values.float() - expected.float()).norm()
        return bool(difference <= _TOLERANCES[self.precision] * expected.float().norm())


class _RecordedMasks(RowMasks):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inputs: list[Tensor] = []

    def record(self, values: Tensor) -> bool:
        """Keep `values` by row. If they aren't by row, keep an empty tensor and return False."""
        # Attention in blocks has axes for both heads and blocks. Short rows have only one block,
        # and so would hide that a head's place moves with the number of blocks.
        in_blocks = values.ndim > 4 or (values.ndim == 4 and len(values) != self.rows)
        rows = None if in_blocks else self.by_row(values)
        self.inputs.append(torch.empty(0) if rows is None else rows.clone())
        return rows is not None

    def drop(self, values: Tensor, rate: float) -> Tensor:
        return super().drop(values, rate) if self.record(values) else values
