"""Read and write the files in which sentence-transformers says how a text becomes one vector."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from isotrain.errors import InputError
from isotrain.models.source import Source

MODULES = "modules.json"
_TEXT, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING = "1_Pooling"
Pooling = Literal["mean", "cls", "lasttoken", "max", "weightedmean"]
_SWITCHES: dict[Pooling, str] = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
    "max": "pooling_mode_max_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
_PROMPT_NAMES = {"query": ("query",), "passage": ("document", "passage", "corpus"), "text": ()}


class SentenceEncoder(BaseModel):
    pooling: Pooling = "mean"
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None

    @classmethod
    def of(cls, model: Source) -> "SentenceEncoder":
        if not (model.folder / MODULES).is_file():
            return cls()
        try:
            modules = {_kind(model, m["type"]): m["path"] for m in _read(model, MODULES)}
            if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
                raise _unsupported(model, f"a {others[0]} module")
            pooling = _read(model, f"{modules['Pooling']}/config.json", required=True)
            prompts = _read(model, _PROMPTS)
            encoder = cls(
                pooling=_pooling_mode(model, pooling),
                lower_case=_read(model, _TEXT).get("do_lower_case", False),
                prompts={name: text or "" for name, text in prompts.get("prompts", {}).items()},
                default_prompt_name=prompts.get("default_prompt_name"),
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"Can't read the sentence-transformers settings of {model.name} ({error!r}). "
                f"Fetch or save the model again, or remove {MODULES} to use the mean of its tokens."
            ) from None
        if any(encoder.prompts.values()) and not pooling.get("include_prompt", True):
            raise _unsupported(model, "prompts that are left out of its pooling")
        return encoder

    def prepared(self, text: str, kind: str) -> str:
        """`kind` is "query", "passage" or, for a text that may be either, "text"."""
        text = self._prompt(kind) + text
        return text.lower() if self.lower_case else text

    def _prompt(self, kind: str) -> str:
        names = [*_PROMPT_NAMES[kind], self.default_prompt_name]
        return next((self.prompts[name] for name in names if name in self.prompts), "")

    def pooled(self, states: Tensor, mask: Tensor) -> Tensor:
        """Vectors of length 1, from rows that are padded on the right."""
        positions = mask.cumsum(1) * mask
        if self.pooling == "max":
            vectors = states.masked_fill(mask[:, :, None] == 0, -torch.inf).amax(1)
        else:
            weights = {
                "mean": mask,
                "cls": positions == 1,
                "lasttoken": positions == mask.sum(1, keepdim=True),
                "weightedmean": positions,
            }[self.pooling]
            vectors = (states * weights[:, :, None]).sum(1)
        return torch.nn.functional.normalize(vectors, dim=-1)

    def save(self, folder: Path, size: int, max_length: int) -> None:
        """Write the form that every version of sentence-transformers reads."""
        parts = {"": "Transformer", _POOLING: "Pooling", "2_Normalize": "Normalize"}
        files = {
            MODULES: [
                {
                    "idx": n,
                    "name": str(n),
                    "path": p,
                    "type": f"sentence_transformers.models.{kind}",
                }
                for n, (p, kind) in enumerate(parts.items())
            ],
            f"{_POOLING}/config.json": {"word_embedding_dimension": size}
            | {switch: mode == self.pooling for mode, switch in _SWITCHES.items()},
            _TEXT: {"max_seq_length": max_length, "do_lower_case": self.lower_case},
            _PROMPTS: {
                "prompts": self.prompts
                | {"query": self._prompt("query"), "document": self._prompt("passage")},
                "default_prompt_name": self.default_prompt_name,
                "similarity_fn_name": "cosine",
            },
        }
        (folder / _POOLING).mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def stored_max_length(model: Source) -> int | None:
    """Newer versions of sentence-transformers keep it in the tokenizer's settings."""
    if not (model.folder / MODULES).is_file():
        return None
    length = _read(model, _TEXT).get("max_seq_length")
    return int(length or _read(model, "tokenizer_config.json").get("model_max_length", 0)) or None


def copy_sentence_encoder(source: Path, destination: Path) -> None:
    for path in (
        *map(source.joinpath, (MODULES, _TEXT, _PROMPTS)),
        *source.glob("?_*/config.json"),
    ):
        if path.is_file():
            (copy := destination / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _kind(model: Source, module: str) -> str:
    """A model with remote code may have a module of its own that is also called Transformer."""
    is_its_own = model.code and not module.startswith("sentence_transformers.")
    return module if is_its_own else module.rpartition(".")[2]


def _pooling_mode(model: Source, config: dict[str, Any]) -> Pooling:
    by_switch = {switch: mode for mode, switch in _SWITCHES.items()}
    switched = [by_switch.get(k, k) for k, on in config.items() if "pooling_mode_" in k and on]
    modes = config.get("pooling_mode", switched or "mean")
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) > 1:
        raise _unsupported(model, "several kinds of pooling at once")
    # Dividing by the root of the length changes no cosine.
    mode: Pooling = "mean" if "sqrt" in modes[0] else modes[0]
    return mode


def _read(model: Source, name: str, *, required: bool = False) -> Any:
    path = model.folder / name
    try:
        return json.loads(path.read_bytes()) if required or path.is_file() else {}
    except (OSError, ValueError):
        raise InputError(
            f"{name} of {model.name} is missing or damaged. Fetch or save the model again."
        ) from None


def _unsupported(model: Source, what: str) -> InputError:
    return InputError(
        f"{model.name} has {what}, which isotrain can't run. Choose another model, or remove "
        f"{MODULES} from a copy of it to use the mean of its tokens."
    )
