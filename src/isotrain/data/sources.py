"""Turn any source of data that a user can give into a `Table`."""

import os
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

from isotrain.config.reading import Reading
from isotrain.credentials import lacks_credential, public, remember
from isotrain.data.readers import hub, objects, splits
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.files import open_files
from isotrain.data.readers.folders import FileChoice
from isotrain.data.readers.formats import format_of, is_image_name
from isotrain.data.readers.image_files import ImageChoice, ImageFiles, images_are_the_data
from isotrain.data.readers.purpose import Purpose
from isotrain.data.storage import kind_of, list_files
from isotrain.data.table import Table
from isotrain.errors import InputError, did_you_mean

_HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*", re.ASCII)
# A hub name may contain dots, as in "set-v1.1", but a file extension starts with a letter.
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
_FOR_IMAGES = (None, "class-folders")
"""The values of --data-format under which files may be images."""


def open_table(
    source: object,
    reading: Reading | None = None,
    *,
    split: str | None = None,
    expected: Sequence[str] = (),
    purpose: Purpose | None = None,
) -> Table:
    """Open a path, pattern, URL, hub name, list, frame or dataset, and check that it can be read.

    `split` selects one split of a source that has several. `expected` lists the column names that
    the caller will ask for, which helps to find the header.
    """
    reading, purpose = reading or Reading(), purpose or Purpose()
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_location(source, reading, split, expected, purpose)
    if is_a(source, "datasets", "Dataset", "DatasetDict"):
        return hub.from_splits(source, split, "the dataset", purpose)
    items = source if isinstance(source, list | tuple) else ()
    if items and all(isinstance(item, os.PathLike) for item in items):
        paths = [os.fspath(item) for item in items]
        table = _open_all(paths, reading, split, expected, purpose)
        table.notes = splits.notes_on_list(paths, split) + table.notes
        return table
    splits.refuse_split(split, f"The {type(source).__name__}", purpose)
    if isinstance(source, list | tuple):
        return objects.ListTable(source)
    if is_a(source, "pandas", "DataFrame"):
        return objects.FrameTable(source)
    if is_a(source, "ray.data", "Dataset"):
        return objects.RayTable(source)
    advice = " For a dict of columns, pass pandas.DataFrame(data)." * isinstance(source, Mapping)
    raise InputError(
        f"Can't read data from a {type(source).__name__}. Give a path, a list of texts or of "
        f"dicts, a pandas DataFrame, a datasets.Dataset or a Ray Dataset.{advice}"
    )


def is_a(source: object, module: str, *classes: str) -> bool:
    """`isinstance` without a slow import: no object comes from a library that isn't imported."""
    library = sys.modules.get(module)
    return bool(library) and any(isinstance(source, getattr(library, name)) for name in classes)


def _open_location(
    source: str | os.PathLike[str],
    reading: Reading,
    split: str | None,
    expected: Sequence[str],
    purpose: Purpose,
) -> Table:
    name = os.fspath(source)
    with _storage_errors(name):
        filesystem, path = _resolve(name)
        kind = kind_of(filesystem, path)
        inside = filesystem.ls(path, detail=False) if kind == "directory" else []
    open_listed = partial(
        _open_all, reading=reading, split=None, expected=expected, purpose=purpose, name=name
    )
    if kind == "directory":
        if hub.is_saved_dataset(set(map(posixpath.basename, inside))):
            return hub.open_saved_dataset(name if "://" in name else path, name, split, purpose)
        if "://" not in name and (reading.dataset_config or hub.has_dataset_card(Path(path))):
            return hub.open_dataset(path, reading.dataset_config, split, purpose, open_listed)
    elif kind is None and isinstance(source, str) and _may_be_on_the_hub(name):
        return hub.open_dataset(name, reading.dataset_config, split, purpose, open_listed)
    return _open_all([name], reading, split, expected, purpose)


def _open_all(
    locations: list[str],
    reading: Reading,
    split: str | None,
    expected: Sequence[str],
    purpose: Purpose,
    name: str | None = None,
) -> Table:
    files: list[DataFile] = []
    labels: dict[str, str] = {}
    notes: list[str] = []
    chosen: FileChoice | ImageChoice
    for location in locations:
        with _storage_errors(location):
            found, kind = _find_files(location)
        if kind == "file":
            splits.refuse_split(split, location, purpose)
            files += found.values()
            continue
        if reading.data_format in _FOR_IMAGES and images_are_the_data(found, purpose):
            chosen = ImageChoice(found, location, split, purpose, pattern=kind is None)
        else:
            chosen = FileChoice(found, location, reading, split, purpose, pattern=kind is None)
        files += chosen.files
        labels |= chosen.labels
        notes += chosen.notes
    name = name or (locations[0] if len(locations) == 1 else f"{locations[0]} and the other files")
    table: Table
    if reading.data_format in _FOR_IMAGES and all(is_image_name(file.path) for file in files):
        if not purpose.images():  # Or a text model would read the files' names.
            raise InputError(
                f"{name} holds images, and the model doesn't read them. Give text data, or an "
                "image model such as microsoft/resnet-50."
            )
        table = ImageFiles(files, labels, name)
    else:
        table = open_files(files, labels, name, reading, expected, purpose)
    table.notes = notes + table.notes
    return table


def _find_files(name: str) -> tuple[dict[str, DataFile], str | None]:
    """Return the files by their paths below `name`, and its kind, which is None for a pattern."""
    filesystem, path = _resolve(name)
    kind = kind_of(filesystem, path)
    if kind == "file":
        return {"": DataFile(filesystem, path, name)}, kind
    if kind == "directory":
        root = posixpath.join(path, "")
        inside = list_files(filesystem, root, "**", follow_links="://" not in name)
        return {f: DataFile(filesystem, root + f, posixpath.join(name, f)) for f in inside}, kind
    if kind is not None or name == "-":
        raise InputError(
            f"{name} is a pipe or a device, but data is read more than once. Save it to a file."
        )
    if not (wildcard := re.search(r"[*?]", name) or re.search(r"\[", name)):
        raise InputError(f"{name}: no such file or folder.{_suggestion(name)}")
    if not (files := _match_pattern(filesystem, name, wildcard.start())):
        raise InputError(f"{name}: no such file, and no file matches it as a pattern.")
    return files, None


def _match_pattern(filesystem: Any, name: str, first_wildcard: int) -> dict[str, DataFile]:
    prefix = name[: name.rfind("/", 0, first_wildcard) + 1]
    # Brackets in the name of a folder that exists are not a pattern.
    while "[" in prefix and kind_of(filesystem, _resolve(prefix)[1]) != "directory":
        prefix = name[: name.rfind("/", 0, prefix.rindex("[")) + 1]
    root, pattern = _resolve(prefix or ".")[1].rstrip("/") + "/", name.removeprefix(prefix)
    try:
        matches = re.compile(fsspec.utils.glob_translate(pattern)).match
    except ValueError as error:
        raise InputError(f"{name} is not a valid pattern: {error}") from None
    if kind_of(filesystem, root) is None:
        return {}
    found = filter(matches, list_files(filesystem, root, pattern, follow_links=False))
    return {
        file: DataFile(filesystem, root + file, prefix + file)
        for file in found
        # A missing file, such as a broken link, is kept so that opening it fails.
        if kind_of(filesystem, root + file) in ("file", None)
    }


def _resolve(name: str) -> tuple[Any, str]:
    if not name:
        raise InputError("The data path is an empty string. Give a file, a folder or a URL.")
    if "://" not in name:
        return fsspec.filesystem("file"), Path(name).expanduser().absolute().as_posix()
    if lacks_credential(name):
        raise InputError(
            f"{name} lacks its credential, which a run never stores. Give the whole URL, with "
            "a valid credential in place of ***."
        )
    remember(name)
    filesystem, path = fsspec.core.url_to_fs(name)
    return filesystem, path


@contextmanager
def _storage_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each object store's client has its own exception classes.
        raise InputError(f"Can't open {public(name)[:200]}: {error}") from None


def _may_be_on_the_hub(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name) or format_of(name) or _EXTENSION.search(name):
        return False
    owner, _, rest = name.partition("/")
    # A name close to that of a local file or folder is a typo, not a hub dataset.
    return not (rest and Path(owner).is_dir()) and not _suggestion(name, same_stem=True)


def _suggestion(name: str, *, same_stem: bool = False) -> str:
    """Suggest a correction for the first component of a local path that doesn't exist."""
    if "://" in name:
        return ""
    missing = Path(name).expanduser()
    while not missing.parent.exists():
        missing = missing.parent
    try:
        beside = [entry.name for entry in missing.parent.iterdir()]
    except OSError:
        return ""
    if stems := [entry for entry in beside if entry.startswith(missing.name + ".")]:
        return f" Did you mean {min(stems)!r}?"
    return "" if same_stem else did_you_mean(missing.name, beside)
