"""The Python code that comes with a model or a tokenizer: importing it, sending it and saving it.

Holding a `Code` is the permission to run it. Only `source.with_code` reads one from a folder, and
no JSON can stand for one. What a `Code` loads keeps it, and so takes it to workers and to exports.
transformers itself is never told to trust a folder: it would look the code up again on each worker.
"""

import copyreg
import hashlib
import importlib.machinery
import importlib.util
import json
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, IsotrainError
from isotrain.system.files import writing
from isotrain.system.memory import is_out_of_memory

PACKAGE_PREFIX = "isotrain_remote_code_"
NEEDS_CODE = "needs_remote_code"
"""A key beside a saved auto_map. transformers may have a class of that type, but another one."""


@dataclass(frozen=True)
class Code:
    """The classes that one settings file, such as config.json, names in its auto_map."""

    owner: str
    """The name of the model that it came with."""
    settings_file: str
    auto_map: Mapping[str, Any]
    """As in the file, but no reference names another repository."""
    files: Mapping[str, bytes] = field(repr=False)
    revisions: Mapping[str, str]
    """The commit of each other repository that gave some of the files."""

    @cached_property
    def digest(self) -> str:
        files = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        identity = json.dumps([self.auto_map, files], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()

    @property
    def model_classes(self) -> dict[str, str]:
        """The names of its models, such as {"AutoModel": "MyModel"}."""
        return {
            auto_class: reference.partition(".")[2]
            for auto_class, reference in self.auto_map.items()
            if auto_class.startswith("AutoModel") and isinstance(reference, str)
        }

    def auto_class_of(self, names: Collection[str]) -> str | None:
        """An auto class that builds a model with one of these names."""
        return next((auto for auto, name in self.model_classes.items() if name in names), None)

    def load(self, reference: str) -> Any:
        """Import a class, given as "module.Class"."""
        module, _, name = reference.partition(".")
        if f"{module}.py" not in self.files:
            raise InputError(
                f"The {self.settings_file} of {self.owner} names code in {module}.py, and that "
                "file is missing. Restore it. If transformers knows this kind of model, you can "
                "drop --trust-remote-code instead."
            )
        with self.failures_explained("be imported"):
            return getattr(importlib.import_module(f"{self._package()}.{module}"), name)

    def from_pretrained(self, auto_class: str, folder: Path, settings: dict[str, Any]) -> Any:
        """The config, tokenizer or image processor that transformers' `auto_class` would give."""
        named, settings = self.auto_map[auto_class], settings.copy()
        backend = settings.pop("backend", None)
        if isinstance(named, dict):
            named = named.get(backend) or [*named.values()]
        if isinstance(named, list):  # A slow class and a fast one. Images need the slow one, PIL's.
            named = next(filter(None, named if backend else reversed(named)), "")
        if auto_class == "AutoTokenizer":
            _restore_older_tokenizer_names(folder / self.settings_file)
            settings["trust_remote_code"] = True  # It then keeps the rules of its tokenizer.json.
        elif auto_class == "AutoConfig":
            settings["name_or_path"] = str(folder)
        kind = self.load(named)
        with self.failures_explained(f"load its {self.settings_file}"):
            return self.attach(kind.from_pretrained(folder, **settings))

    def model_class(self, auto_class: str) -> Any:
        """What transformers' `auto_class` would build, if it were told to trust the code."""
        from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

        if auto_class not in self.model_classes:
            raise InputError(
                f"The code of {self.owner} has no class for {auto_class}, only for "
                f"{', '.join(self.model_classes)}. Choose another model, or another --task."
            )
        kind = self.load(self.auto_map[auto_class])
        with self.failures_explained("be used"):
            kind.register_for_auto_class(auto_class)  # transformers then assumes less of it.
            return add_generation_mixin_to_remote_model(kind)

    def attach(self, loaded: Any) -> Any:
        """Have a config, a tokenizer or a processor keep this code, also when it is pickled."""
        loaded.auto_map = _AutoMap(self.auto_map)
        loaded.auto_map.code = self
        _pickle_with(self, loaded)
        return loaded

    def save(self, folder: Path) -> None:
        """Add the code to a folder that has its settings file, for `from_pretrained` to find."""
        for name, text in self.files.items():
            if (folder / name).is_file() and (folder / name).read_bytes() != text:
                raise name_clash(self.owner, name)
            (folder / name).write_bytes(text)
        _edit(folder / self.settings_file, {"auto_map": self.auto_map, NEEDS_CODE: True})

    @contextmanager
    def failures_explained(self, action: str) -> Iterator[None]:
        import transformers

        try:
            yield
        except Exception as error:  # It may raise anything.
            if isinstance(error, IsotrainError) or is_out_of_memory(error):
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
            raise InputError(
                f"The code of {self.owner} can't {action} ({reason}). Check that its files are "
                "whole, that the packages it needs are installed on every machine, and that it is "
                f"written for transformers {transformers.__version__}."
            ) from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._package()

    def _package(self) -> str:
        """Make the files a package. Its name follows from them, so it is the same on every host."""
        from transformers.utils.hub import HF_MODULES_CACHE

        name = PACKAGE_PREFIX + self.digest[:16]
        if name not in sys.modules:
            folder = Path(HF_MODULES_CACHE, name)
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                for file, text in self.files.items():
                    _write_whole(folder / file, text)
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            sys.modules[name] = importlib.util.module_from_spec(spec)
        return name


class _AutoMap(dict[str, Any]):
    """Copies and pickles of a config keep `code`, and its JSON is that of a plain dict."""

    code: Code


def code_of(loaded: Any) -> Code | None:
    """The code of a config, a tokenizer or a processor that was loaded with permission."""
    auto_map = getattr(loaded, "auto_map", None)
    return auto_map.code if isinstance(auto_map, _AutoMap) else None


def model_code_of(config: Any) -> Code | None:
    """The code that builds the model, unless transformers' own classes do."""
    code = code_of(config)
    return code if code and code.model_classes else None


def save_code(loaded: Any, settings: Path) -> None:
    """Make the saved `settings` of a config or a tokenizer name exactly the code that was run."""
    if code := code_of(loaded):
        code.save(settings.parent)
    elif settings.is_file():
        _edit(settings, {"auto_map": None})


def name_clash(owner: str, file: str) -> InputError:
    return InputError(
        f"The code for {owner} has two different files called {file}, and a model's folder can "
        "hold only one. Rename one of them, in a local copy."
    )


def _restore_older_tokenizer_names(settings: Path) -> None:
    """As in AutoTokenizer: the look-up makes tokenization_bert_fast and its like importable."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if name := json.loads(settings.read_bytes()).get("tokenizer_class"):
        tokenizer_class_from_name(name.removesuffix("Fast"))


def _edit(path: Path, changes: dict[str, Any]) -> None:
    """None removes a key. A file that needs no change keeps its bytes."""
    before = json.loads(path.read_bytes())
    after = {k: v for k, v in (before | changes).items() if v is not None or k not in changes}
    if after != before:
        path.write_text(json.dumps(after, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _write_whole(path: Path, text: bytes) -> None:
    """Other workers on this machine may be importing the file."""
    if not (path.is_file() and path.read_bytes() == text):
        aside = path.with_name(uuid.uuid4().hex)
        aside.write_bytes(text)
        aside.replace(path)


def _pickle_with(code: Code, loaded: Any) -> None:
    if type(loaded).__module__.startswith(PACKAGE_PREFIX):
        copyreg.pickle(type(loaded), partial(_reduce, code))


def _reduce(code: Code, loaded: Any) -> tuple[Any, ...]:
    """pickle finds a class by its module's name. `code` comes first, and makes that package."""
    build, arguments, *state = loaded.__reduce_ex__(4)
    return _rebuild, (code, build, arguments), *state


def _rebuild(code: Code, build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    loaded = build(*arguments)
    _pickle_with(code, loaded)  # A worker pickles it in turn, for its loader processes.
    return loaded
