"""Copy a user's torch optimiser, so that a strategy can rebuild it over its own tensors.

A short trial on small tensors checks that the optimiser can be checkpointed and sharded.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isotrain.errors import InputError
from isotrain.strategies.optimizer import UpdateRule, set_learning_rate, trainable_parameters
from isotrain.system.failures import error_context

# RAdam and Lookahead change behaviour after a few steps, so the trial must run past those.
_TRIAL_STEPS, _TRIAL_RESUME_STEP = 12, 7
_EXAMPLE = "lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3)"


@dataclass(frozen=True)
class OptimizerTemplate:
    kind: type[Optimizer]
    attributes: dict[str, Any]
    """The optimiser's attributes, with an empty state and with names in place of parameters."""
    initial_state: dict[str, dict[str, tuple[float, bool]]]
    """Starting state such as Adagrad's, by parameter and key: (value, is it per element?)."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        return list(self.attributes["param_groups"])

    @property
    def peak_rate(self) -> float:
        return max(float(group["lr"]) for group in self.groups)

    def instantiate(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        """Make an optimiser for `tensors`, whose groups keep the ratios of their learning rates."""
        optimizer = self.kind.__new__(self.kind)
        attributes = copy.deepcopy(self.attributes)
        for group in attributes["param_groups"]:
            group["params"] = [tensors[name] for name in group["params"] if name in tensors]
            group.pop("param_names", None)
        for name in self.initial_state.keys() & tensors.keys():
            attributes["state"][tensors[name]] = {
                key: torch.full_like(tensors[name], value) if per_element else torch.tensor(value)
                for key, (value, per_element) in self.initial_state[name].items()
            }
        optimizer.__setstate__(attributes)
        # The schedule sets the highest group's rate, and this scales it down for the others.
        ratios = [float(group["lr"]) / (self.peak_rate or 1.0) for group in self.groups]
        optimizer.register_step_pre_hook(functools.partial(_scale_rates, ratios))
        return optimizer


@dataclass(frozen=True)
class TemplateRule(UpdateRule):
    template: OptimizerTemplate

    def build_over(self, parts: Mapping[str, tuple[Tensor, int]]) -> Optimizer:
        return self.template.instantiate({name: tensor for name, (tensor, _) in parts.items()})


def make_template(build: Callable[..., Any], model: nn.Module, strategy: str) -> OptimizerTemplate:
    """Raise InputError if the optimiser can't be checkpointed, or can't work under `strategy`."""
    optimizer = _build_optimizer(build, model)
    trainable = trainable_parameters(model)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in names for parameter in held):
        raise InputError(
            "The optimiser holds a tensor that is not a parameter of the model that its function "
            f"was given. Make everything that is trained part of the model, and write {_EXAMPLE}."
        )
    if left_out := sorted(trainable.keys() - {names[id(parameter)] for parameter in held}):
        raise InputError(
            f"The optimiser leaves out {left_out[0]}. Add it, or freeze it in the model's "
            "function with requires_grad_(False)."
        )
    if not all(
        isinstance(group.get("lr"), int | float | Tensor) for group in optimizer.param_groups
    ):
        raise InputError("The optimiser needs a number as its lr, for the schedule to scale.")

    initial = {
        names[id(parameter)]: {
            key: _constant(optimizer, key, value) for key, value in state.items()
        }
        for parameter, state in optimizer.state.items()
    }
    optimizer.state.clear()
    # Passing `names` as deepcopy's memo replaces each parameter with its name.
    attributes = copy.deepcopy(vars(optimizer), dict(names))
    template = OptimizerTemplate(type(optimizer), attributes, initial)
    _check_by_trial(template, trainable, strategy)
    return template


def _build_optimizer(build: Callable[..., Any], model: nn.Module) -> Optimizer:
    kind = build.func if isinstance(build, functools.partial) else build
    takes_parameters = isinstance(kind, type) and issubclass(kind, Optimizer)
    with error_context("The optimizer function"):
        try:
            optimizer = build(trainable_parameters(model).values() if takes_parameters else model)
        except TypeError as error:
            if "not iterable" not in str(error) and "only optimize Tensors" not in str(error):
                raise
            raise InputError(
                f"The optimizer function is given the model, not its parameters. Write {_EXAMPLE}."
            ) from error
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"The optimizer function returned a {type(optimizer).__name__}. Return one torch "
            f"optimiser, and leave the schedule to lr_scheduler: {_EXAMPLE}."
        )
    return optimizer


def _constant(optimizer: Optimizer, key: str, value: Any) -> tuple[float, bool]:
    values = torch.as_tensor(value).unique() if isinstance(value, Tensor | int | float) else []
    if len(values) != 1:
        raise _unsavable(type(optimizer), f"it sets up {key!r} before its first step")
    return float(values[0]), key != "step"


def _check_by_trial(
    template: OptimizerTemplate, trainable: Mapping[str, Tensor], strategy: str
) -> None:
    """Step small tensors three ways, which must agree: straight through, resumed, and sharded."""
    examples = {
        (number, trainable[name].ndim): name
        for number, group in enumerate(template.groups)
        for name in group["params"]
        if name in trainable
    }
    generator = torch.Generator().manual_seed(0)
    # For each trial tensor, row 0 is its initial value and row n is its gradient in step n.
    inputs = {
        name: torch.randn(_TRIAL_STEPS + 1, *[3, 4, 2, 2, 2, 2][:ndim], generator=generator)
        for (_, ndim), name in examples.items()
    }
    try:
        whole = _run_trial(template, inputs)
        resumed = _run_trial(template, inputs, _TRIAL_RESUME_STEP)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{template.kind.__name__} failed when step() was tried with dense gradients and no "
            f"closure, which is how isotrain calls it: {error}"
        ) from error
    if template.peak_rate and all(torch.equal(whole[name], inputs[name][0]) for name in inputs):
        raise _unsavable(template.kind, "it doesn't update the parameters in its own param_groups")
    if not all(torch.equal(whole[name], resumed[name]) for name in inputs):
        raise _unsavable(template.kind, "it draws random numbers, or keeps state somewhere else")
    if strategy != "ddp" and not _is_elementwise(template, inputs, whole):
        raise InputError(
            f"{template.kind.__name__} needs whole weights to compute an update, and {strategy} "
            'gives each worker flat pieces of them. Use strategy="ddp".'
        )


def _is_elementwise(
    template: OptimizerTemplate, inputs: dict[str, Tensor], whole: dict[str, Tensor]
) -> bool:
    for name, values in inputs.items():
        pieces = values.reshape(len(values), -1).split(2, dim=1)
        try:
            ends = [_run_trial(template, {name: piece})[name] for piece in pieces]
        except Exception:
            return False
        start = values[0].flatten()
        moved, expected = torch.cat(ends) - start, whole[name].flatten() - start
        if not torch.allclose(moved, expected, rtol=1e-3, atol=1e-6):
            return False
    return True


def _run_trial(
    template: OptimizerTemplate, inputs: dict[str, Tensor], resume_after: int = 0
) -> dict[str, Tensor]:
    weights = {name: values[0].clone() for name, values in inputs.items()}
    optimizer = template.instantiate(weights)
    for step in range(1, _TRIAL_STEPS + 1):
        for name, tensor in weights.items():
            tensor.grad = inputs[name][step].clone()
        # Use a rate that is large enough to show differences, even if the real one is tiny.
        set_learning_rate(optimizer, 0.01)
        optimizer.step()
        if step == resume_after:
            saved, optimizer = optimizer.state, template.instantiate(weights)
            for tensor, state in saved.items():
                optimizer.state[tensor] = _as_saved(template.kind, state, tensor)
    return weights


def _as_saved(kind: type, state: dict[str, Any], weights: Tensor) -> dict[str, Tensor]:
    for key, value in state.items():
        fits = isinstance(value, Tensor) and value.shape == weights.shape
        if key == "weight" or not (fits or key == "step"):
            raise _unsavable(kind, f"its state {key!r} has another form")
    return {k: torch.tensor(float(v)) if k == "step" else v.clone() for k, v in state.items()}


def _unsavable(kind: type, reason: str) -> InputError:
    return InputError(
        f"{kind.__name__} can't be resumed from a checkpoint, which holds a step count and tensors "
        f"shaped like each parameter: {reason}. Use another optimiser, or run your own loop with "
        "isotrain.launch."
    )


def _scale_rates(ratios: list[float], optimizer: Optimizer, *_: object) -> None:
    for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
        group["lr"] *= ratio
