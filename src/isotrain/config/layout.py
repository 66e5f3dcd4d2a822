"""The layout options, which say where the work runs. None of them changes the result."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import field_validator, model_validator

from isotrain.config.options import Options, option, yaml_problem
from isotrain.config.registry import StrategyName
from isotrain.credentials import remember


class Placement(Options):
    """Workers"""

    workers: int | str | None = option(
        None,
        "Number of workers, or MIN:MAX for an elastic run on Ray. Default: 1, or torchrun's count.",
    )
    launcher: Literal["local", "ray"] | None = option(
        None, "Where workers start. Default: local, or ray if --address is given."
    )
    address: str | None = option(None, "Ray cluster to join: HOST:PORT or auto.")
    runtime_env: dict[str, Any] | None = option(
        None, "Ray runtime environment: JSON, or the path of a JSON or YAML file."
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Device type; auto prefers CUDA.")
    threads_per_worker: int | None = option(
        None,
        "CPU threads for each worker. Default: OMP_NUM_THREADS, or an equal share of the cores.",
        ge=1,
    )
    cluster_timeout: float = option(
        120,
        "Seconds to wait for room on a Ray cluster or, if given, for all of torchrun's workers.",
        gt=0,
    )
    stall_timeout: float | None = option(
        None,
        "Seconds without progress before a worker counts as lost. Default: from the step time.",
        ge=1,
    )

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most workers asked for."""
        fewest, _, most = str(self.workers or 1).partition(":")
        return int(fewest), int(most or fewest)

    @property
    def fixed_threads(self) -> int | None:
        """The number of threads for each worker, or None to leave it to the machine."""
        # Only the training options have `exact`.
        return self.threads_per_worker or (1 if getattr(self, "exact", False) else None)

    @property
    def uses_ray(self) -> bool:
        return self.launcher == "ray" or self.address is not None

    @field_validator("workers", mode="before")
    @classmethod
    def _parse_workers(cls, value: object) -> int | str | None:
        if value is None:
            return None
        match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", str(value).strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("give a count such as 4, or a rising range such as 2:8")
        return int(match[1]) if match[2] in (None, match[1]) else match[0]

    @field_validator("runtime_env", mode="before")
    @classmethod
    def _parse_runtime_env(cls, value: object) -> object:
        if not isinstance(value, str | Path):
            return value
        try:
            if str(value).lstrip().startswith("{"):
                return json.loads(str(value))
            return yaml.safe_load(Path(value).expanduser().read_text(encoding="utf-8"))
        except (OSError, ValueError, yaml.YAMLError) as error:
            # What was taken for a file's name may be NAME=VALUE, so it is not repeated.
            problem = error.strerror if isinstance(error, OSError) else yaml_problem(error)
            raise ValueError(f"give a JSON object, or a JSON or YAML file ({problem})") from None

    @field_validator("runtime_env")
    @classmethod
    def _check_variables(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        """Ray would refuse these too, and quote them."""
        remember(value)
        variables = (value or {}).get("env_vars") or {}
        if not isinstance(variables, dict):
            raise ValueError("write env_vars as an object of names and values")
        for name, content in variables.items():
            if not isinstance(content, str):
                raise ValueError(f"put the value of {name} in env_vars in quotes")
        return value

    @model_validator(mode="after")
    def _check_ray_options(self) -> Self:
        if self.launcher == "local" and self.address is not None:
            raise ValueError("--address joins a Ray cluster; drop it, or drop --launcher local")
        if not self.uses_ray and self.runtime_env is not None:
            raise ValueError("--runtime-env is for Ray; add --launcher ray or --address")
        if not self.uses_ray and isinstance(self.workers, str):
            raise ValueError("a range of --workers needs Ray; add --launcher ray or --address")
        return self


class Layout(Placement):
    """Sharding and recovery"""

    strategy: StrategyName = option(
        "ddp", "How weights, gradients and optimiser state are sharded over workers."
    )
    gradient_checkpointing: bool = option(
        False, "Recompute activations in the backward pass: less memory, more time."
    )
    compile: bool = option(False, "Compile the model's layers: a slower start, and faster steps.")
    max_failures: int = option(
        0, "Restart from the last checkpoint this many times when a worker is lost.", ge=0
    )

    @model_validator(mode="after")
    def _check_exactness(self) -> Self:
        if getattr(self, "exact", False) and self.strategy not in ("ddp", "fsdp"):
            raise ValueError(
                f"--exact needs --strategy ddp or fsdp, as {self.strategy} sums gradients in "
                "floats, in an order that depends on the worker count; drop one of the two"
            )
        if getattr(self, "exact", False) and self.compile:
            raise ValueError(
                "--exact can't be used with --compile, whose kernels round differently from one "
                "run to the next; drop one of the two"
            )
        return self
