"""Tell the user which weights were drawn at random, and which stored ones are not used."""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate

from isotrain.models.building import Loaded

_MOST_NAMES = 4
# Older versions of transformers saved these constants among the weights.
_OLD_BUFFER = re.compile(r"(inv_freq|position_ids|masked_bias|\.(attn|attention)\.bias)$")


def describe_loading(loaded: Loaded, announced: Collection[str] = ()) -> list[str]:
    """`announced` names the layers that the user already knows to be new."""
    model = loaded.model
    body = f"{model.base_model_prefix}."
    names = set(model.state_dict())
    ignored = ignored_modules(loaded)
    kept = names - set(loaded.new_weights)
    new = [name for name in loaded.new_in_use if name.rpartition(".")[0] not in announced]
    missing = [name for name in new if name not in loaded.stored_shapes]
    misfits = {name: shape for name, shape in loaded.stored_shapes.items() if name in new}
    classifies = model.get_output_embeddings() is None and model.base_model is not model

    def in_head(name: str) -> bool:
        return classifies and (not name.startswith(body) or "pooler" in name)

    notices = []
    if head := _outermost(filter(in_head, missing), kept):
        unused = f", and the stored {listed(ignored)} will not be used" if ignored else ""
        notices.append(f"The head ({listed(head)}) starts from random weights{unused}.")
    elif ignored:
        notices.append(describe_ignored(ignored))
    if others := _outermost((name for name in missing if not in_head(name)), kept):
        notices.append(
            f"The model's files lack {listed(others)}, which will start from random weights. "
            "If you expected trained ones, check --model and its config.json."
        )
    if misfits:
        name, stored = next(iter(misfits.items()))
        notices.append(
            f"The stored weights of {listed(_outermost(misfits, kept))} don't fit, "
            f"and are replaced by random ones: {name} is {stored} in the model's files and "
            f"{tuple(model.state_dict()[name].shape)} in this run."
        )
    return notices


def ignored_modules(loaded: Loaded) -> list[str]:
    names, body = set(loaded.model.state_dict()), f"{loaded.model.base_model_prefix}."
    ignored = (name for name in loaded.ignored_weights if not _OLD_BUFFER.search(name))
    # Files name the body's weights with or without its prefix.
    return _outermost(ignored, names | {name.removeprefix(body) for name in names})


def describe_ignored(modules: list[str]) -> str:
    return f"The model's files hold {listed(modules)}, which will not be used."


def listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    if rest > 1:
        return f"{', '.join(names[:_MOST_NAMES])} and {rest:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _outermost(weights: Iterable[str], others: Collection[str]) -> list[str]:
    """Name the largest modules that hold some of `weights` and none of `others`."""
    shared = {path for name in others for path in _paths(name)}
    found = {next((path for path in _paths(n) if path not in shared), n) for n in weights}
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name))


def _paths(name: str) -> Iterable[str]:
    return accumulate(name.split("."), "{}.{}".format)
