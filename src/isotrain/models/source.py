"""Resolve a model's name to a local folder, downloading it if needed. Later steps run offline."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, IsotrainError, did_you_mean
from isotrain.models import auto_maps
from isotrain.models.auto_maps import CONFIG, TOKENIZER
from isotrain.models.configs import drop_hub_kernels
from isotrain.models.remote_code import Code
from isotrain.system.digests import digests
from isotrain.system.hub import why_unreachable

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes"]
_CODE_FILES = ["*.py"]
# In order of preference. torch reads the second kind with weights_only, which runs no code.
_WEIGHT_FILES = [["model.safetensors", "model*-of-*.safetensors"], ["pytorch_model*.bin"]]
_ADAPTER_FILES = [["adapter_model.safetensors"], ["adapter_model.bin"]]
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Source:
    name: str
    """The model's name on the hub, its URL, or the absolute path of a local folder."""
    folder: Path
    revision: str | None
    """The commit on the hub, or None for a local folder."""
    made_from: str | None = None
    """If `folder` was made from a checkpoint or an adapter, a checksum of that."""
    code: Mapping[str, Code] = field(default_factory=dict, hash=False)
    """The code that may be run, by the settings file that names it. See `with_code`."""

    @property
    def is_adapter(self) -> bool:
        """Whether the folder holds a peft adapter, and no whole model beside it."""
        return (self.folder / ADAPTER_CONFIG).is_file() and not self._first_of(_WEIGHT_FILES)

    def weight_files(self) -> list[Path]:
        return self._first_of(_ADAPTER_FILES if self.is_adapter else _WEIGHT_FILES)

    def has_all_weights(self) -> bool:
        """False if the weights were not fetched, or only some of their files were."""
        files = self.weight_files()
        shards = files and re.search(r"-of-(\d+)\.", files[0].name)
        return bool(files) and (self.revision is None or not shards or len(files) >= int(shards[1]))

    def _first_of(self, kinds: list[list[str]]) -> list[Path]:
        for patterns in kinds:
            if files := sorted(f for pattern in patterns for f in self.folder.glob(pattern)):
                return files
        return []

    def fingerprint(self, *, weights: bool) -> str:
        if weights and self.made_from is not None:
            return self.made_from
        if self.revision is not None:
            return self.revision
        config = self.folder / (ADAPTER_CONFIG if self.is_adapter else "config.json")
        each = digests([config, *(self.weight_files() if weights else [])])
        return hashlib.sha256(bytes.fromhex("".join(each))).hexdigest()


def fetch(
    name: str,
    revision: str | None = None,
    *,
    weights: bool,
    option: str,
    vet: Callable[[Source], None] | None = None,
) -> Source:
    """Find or download `name`. `option` is the flag to name in errors, such as "--model".

    `vet` sees the small files before any weight is downloaded, and may raise.
    """
    path = Path(name).expanduser()
    if path.is_file() and path.name in ("config.json", ADAPTER_CONFIG):
        path = path.parent
    if path.is_dir():
        source = Source(str(path.resolve()), path.resolve(), None)
    elif path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{option} {name} is not a folder.{_similar_folder(path)}")
    else:
        source = _download(name, revision, _SMALL_FILES, option)
    if vet is not None:
        vet(source)
    if source.revision is not None:
        kinds = _WEIGHT_FILES + (_ADAPTER_FILES if source.is_adapter else [])
        for patterns in kinds if weights else []:
            if _download(name, source.revision, patterns, option).weight_files():
                break
    lacking = weights and source.revision is not None and not source.has_all_weights()
    if lacking and (reason := why_unreachable(name, "model")):
        raise InputError(
            f"{option} {name} is in the hub's cache without all of its weights, and they can't be "
            f"fetched ({reason}). Try again with a connection."
        )
    if weights and not source.weight_files():
        wanted, remedy = "model.safetensors", "Name a folder that holds them."
        if source.is_adapter:
            wanted = f"adapter_{wanted}"
        elif option == "--model" and (source.folder / "config.json").is_file():
            remedy = "To train it from its config, add --from-scratch."
        raise InputError(f"{option} {name} has no weights ({wanted}). {remedy}")
    return source


def with_code(source: Source, revisions: Mapping[str, str] | None = None) -> Source:
    """Permit the code that comes with `source`. Call this only under --trust-remote-code.

    `revisions` has commits for the other repositories that it may name.
    """

    @cache
    def other(name: str) -> tuple[Path, str | None]:
        if Path(name).is_dir():
            return Path(name), None
        revision = (revisions or {}).get(name)
        found = _download(name, revision, _CODE_FILES, f"{source.name} has code elsewhere, and")
        return found.folder, found.revision

    if source.folder.name == source.revision and auto_maps.names_code(source.folder):
        _download(source.name, source.revision, _CODE_FILES, "The model")
    return replace(source, code=auto_maps.read_code(source.name, source.folder, other))


def is_small_file(name: str) -> bool:
    """Whether a file of a model's folder is a config or part of a tokenizer."""
    return any(fnmatchcase(name, pattern) for pattern in _SMALL_FILES)


def _download(name: str, revision: str | None, patterns: list[str], option: str) -> Source:
    from huggingface_hub import errors

    try:
        downloaded = _snapshot(name, revision, patterns)
    except errors.GatedRepoError:
        raise InputError(
            f"{option} {name} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}. Check --revision.") from None
    except Exception as error:  # The hub's client raises its transport's errors too.
        raise InputError(
            f"{option} {name} is not a folder, and can't be fetched from the Hugging Face hub "
            f"({first_line(error)}). Check the name and the connection; a private model needs "
            f"`hf auth login`.{_similar_folder(Path(name))}"
        ) from None
    return Source(name, Path(downloaded), Path(downloaded).name)


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> str:
    """Download the files. If the hub can't be reached, make do with what the cache has."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    get = partial(
        snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=["[!0-9]*/*", "*/*/*"],  # Every folder but those such as 1_Pooling.
    )
    # A commit never changes, so the hub has nothing to add if the cache has all that it lists.
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            get_cached_repo_tree(name, revision=revision)
            return str(get(local_files_only=True))
    if not (reason := why_unreachable(name, "model")):
        try:
            return str(get())
        except errors.LocalEntryNotFoundError as error:
            reason = first_line(error)
    try:
        return str(get(local_files_only=True))
    except errors.IncompleteSnapshotError as error:
        return str(error.snapshot_path)  # It may still hold all that loading needs.
    except errors.LocalEntryNotFoundError:
        raise ConnectionError(reason) from None


def _similar_folder(path: Path) -> str:
    return did_you_mean(str(path), (str(p) for p in path.parent.glob("*") if p.is_dir()))


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextmanager
def loading_weights(place: str | Path) -> Iterator[None]:
    """Report any failure to read the weights in `place` as bad input."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # safetensors and torch each have errors of their own.
        raise InputError(
            f"Can't load the weights in {place}: {first_line(error)}. If they are damaged, "
            "fetch or save them again."
        ) from error


def load_config(source: Source) -> Any:
    if not (source.folder / CONFIG).is_file():
        raise InputError(f"{source.name} has no config.json, so it is not a Hugging Face model.")
    try:
        config = load_part(source, CONFIG, "AutoConfig")
    except IsotrainError:
        raise
    except Exception as error:  # Each config class validates in its own way.
        raise InputError(
            f"Can't read the config of {source.name}: {first_line(error)}. Correct it or, for a "
            "new type of model, upgrade transformers."
        ) from None
    if getattr(config, "quantization_config", None):
        raise InputError(f"{source.name} is quantised. Use the original, unquantised model.")
    drop_hub_kernels(config)
    return config


def load_tokenizer(source: Source, **settings: Any) -> Any:
    remedy = "Use --tokenizer to name a tokenizer that fits the model."
    try:
        tokenizer = load_part(source, TOKENIZER, "AutoTokenizer", **settings)
    except IsotrainError:
        raise
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        reason = first_line(error)
        raise InputError(f"Can't load a tokenizer from {source.name}: {reason}. {remedy}") from None
    # Given only a config, transformers silently builds a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        _blame_unused_code(source, TOKENIZER, "AutoTokenizer")
        raise InputError(f"{source.name} has no tokenizer files. {remedy}")
    return tokenizer


def load_part(source: Source, file: str, auto_class: str, **settings: Any) -> Any:
    """Load the config, tokenizer or processor that `file` describes, with its code if permitted."""
    import transformers

    if (code := source.code.get(file)) is None:
        auto_maps.require_no_code(source.name, source.folder, file)
    elif auto_class in code.auto_map:
        return code.from_pretrained(auto_class, source.folder, settings)
    try:
        auto = getattr(transformers, auto_class)
        loaded = auto.from_pretrained(source.folder, trust_remote_code=False, **settings)
    except Exception:
        _blame_unused_code(source, file, auto_class)
        raise
    return code.attach(loaded) if code else loaded


def _blame_unused_code(source: Source, file: str, auto_class: str) -> None:
    if file not in source.code and auto_class in auto_maps.auto_map_of(source.folder, file):
        raise auto_maps.untrusted(source.name, source.folder, file) from None


def enclosing_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, special = probe["input_ids"], probe["special_tokens_mask"]
    if all(special):
        return [], []
    return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
