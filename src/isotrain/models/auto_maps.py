"""Read which code a model's settings name in `auto_map`. Nothing here imports that code."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isotrain.errors import InputError
from isotrain.models.remote_code import NEEDS_CODE, PACKAGE_PREFIX, Code, name_clash

CONFIG, TOKENIZER, IMAGE_PROCESSOR = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
)
SETTINGS_FILES = (
    *(CONFIG, TOKENIZER, IMAGE_PROCESSOR),
    *("processor_config.json", "video_preprocessor_config.json"),
)
_REFERENCE = re.compile(r"(?:(?P<repository>.+)--)?(?P<local>(?P<module>[\w-]+)\.\w+)")

Repositories = Callable[[str], tuple[Path, str | None]]
"""Gives the folder that has a repository's code, and its commit if it is on the hub."""


class UntrustedCodeError(InputError):
    """What was asked for needs a model's code, and the user has not permitted that."""


def untrusted(owner: str, folder: Path, file: str) -> UntrustedCodeError:
    places: dict[str, None] = {}

    def note(reference: str) -> None:
        if found := _REFERENCE.fullmatch(reference):
            elsewhere = f" in {found['repository']}" if found["repository"] else ""
            places[f"{found['module']}.py{elsewhere}"] = None

    _mapped(note, auto_map_of(folder, file))
    return UntrustedCodeError(
        f"{owner} needs Python code that comes with it: its {file} names "
        f"{', '.join(places) or 'some'}. Such code can do anything that you can, so read it "
        "first. To run it, add --trust-remote-code. Every command needs that flag again."
    )


def require_no_code(owner: str, folder: Path, file: str) -> None:
    """Raise if transformers' own classes are known not to serve for what `file` describes."""
    settings = _settings(folder, file)
    if settings.get(NEEDS_CODE) or (
        "AutoConfig" in auto_map_of(folder, file) and not _is_known(settings.get("model_type"))
    ):
        raise untrusted(owner, folder, file)


def auto_map_of(folder: Path, file: str) -> dict[str, Any]:
    auto_map = _settings(folder, file).get("auto_map")
    if isinstance(auto_map, list) and file == TOKENIZER:  # Its older form.
        return {"AutoTokenizer": auto_map}
    return auto_map if isinstance(auto_map, dict) else {}


def names_code(folder: Path) -> bool:
    return any(auto_map_of(folder, file) for file in SETTINGS_FILES)


def read_code(owner: str, folder: Path, others: Repositories) -> dict[str, Code]:
    """For each settings file that has an auto_map, the modules that it names and their imports."""
    return {
        file: _read(owner, folder, file, others)
        for file in SETTINGS_FILES
        if auto_map_of(folder, file)
    }


def _read(owner: str, folder: Path, file: str, others: Repositories) -> Code:
    from transformers.dynamic_module_utils import get_relative_imports

    files: dict[str, bytes] = {}
    revisions: dict[str, str] = {}
    seen: set[Path] = set()

    def add(path: Path) -> None:
        if path in seen or not path.is_file():  # A missing module is reported if it is needed.
            return
        seen.add(path)
        try:
            text, imported = path.read_bytes(), get_relative_imports(path)
        except (OSError, ValueError) as error:
            raise InputError(f"Can't read {path} ({error}). Fetch or save it again.") from None
        if files.setdefault(path.name, text) != text:
            raise name_clash(owner, path.name)
        for module in filter(str.isidentifier, imported):
            add(path.with_name(f"{module}.py"))

    def made_local(reference: str) -> str:
        if not (found := _REFERENCE.fullmatch(reference)):
            raise InputError(
                f"The auto_map in the {file} of {owner} has {reference!r}. Write it as "
                "module.Class, or as repository--module.Class."
            )
        place = folder
        if repository := found["repository"]:
            place, commit = others(repository)
            revisions.update({repository: commit} if commit else {})
        add(place / f"{found['module']}.py")
        return found["local"]

    auto_map = _mapped(made_local, auto_map_of(folder, file))
    return Code(owner, file, auto_map, files, revisions)


def _mapped(change: Callable[[str], Any], value: Any) -> Any:
    """An entry is a reference, or a list or a dict of them for different backends."""
    if isinstance(value, dict):
        return {key: _mapped(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_mapped(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def _settings(folder: Path, file: str) -> dict[str, Any]:
    try:
        settings = json.loads((folder / file).read_bytes())
    except (OSError, ValueError):  # Whatever loads the file reports that.
        return {}
    return settings if isinstance(settings, dict) else {}


def _is_known(model_type: object) -> bool:
    """A type that remote code registered earlier in this process doesn't count."""
    from transformers import CONFIG_MAPPING

    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return False
    module: str = CONFIG_MAPPING[model_type].__module__
    return not module.startswith((PACKAGE_PREFIX, "transformers_modules"))
