"""Turn any source of data that a user can give into a `Table`."""

import os
import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from isotrain.config.reading import Reading
from isotrain.data.locations import find_files, resolve, storage_errors, suggestion
from isotrain.data.readers import hub, objects, splits
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.files import open_files
from isotrain.data.readers.folders import FileChoice
from isotrain.data.readers.formats import format_of, is_image_name
from isotrain.data.readers.image_files import ImageChoice, ImageFiles, images_are_the_data
from isotrain.data.readers.purpose import Purpose
from isotrain.data.storage import kind_of
from isotrain.data.table import Table
from isotrain.errors import InputError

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
    if paths := _list_of_paths(source):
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


def locations_of(source: object, reading: Reading) -> list[str] | None:
    """The paths, patterns or URLs of a source that is plain files, or None for any other."""
    if not isinstance(source, str | os.PathLike):
        return _list_of_paths(source) or None
    return [os.fspath(source)] if _layout(source, reading) == "files" else None


class Choice(NamedTuple):
    name: str
    files: list[DataFile]
    labels: dict[str, str]
    """The class of each file, by name, if the files are from folders of classes."""
    notes: list[str]


def choose_files(
    locations: list[str], reading: Reading, split: str | None, purpose: Purpose
) -> Choice:
    name = locations[0] if len(locations) == 1 else f"{locations[0]} and the other files"
    choice = Choice(name, [], {}, [])
    chosen: FileChoice | ImageChoice
    for location in locations:
        found, kind = find_files(location, purpose.spool)
        if kind == "file":
            splits.refuse_split(split, location, purpose)
            choice.files.extend(found.values())
            continue
        if reading.data_format in _FOR_IMAGES and images_are_the_data(found, purpose):
            chosen = ImageChoice(found, location, split, purpose, pattern=kind is None)
        else:
            chosen = FileChoice(found, location, reading, split, purpose, pattern=kind is None)
        choice.files.extend(chosen.files)
        choice.labels.update(chosen.labels)
        choice.notes.extend(chosen.notes)
    return choice


def are_images(files: Sequence[DataFile], reading: Reading) -> bool:
    return reading.data_format in _FOR_IMAGES and all(is_image_name(file.path) for file in files)


def _list_of_paths(source: object) -> list[str]:
    items = source if isinstance(source, list | tuple) else ()
    are_paths = all(isinstance(item, os.PathLike) for item in items)
    return [os.fspath(item) for item in items] if are_paths else []


def _layout(
    source: str | os.PathLike[str], reading: Reading
) -> Literal["files", "saved", "dataset"]:
    """Tell plain files from a folder that `save_to_disk` wrote, and from what `datasets` loads."""
    name = os.fspath(source)
    with storage_errors(name):
        filesystem, path = resolve(name)
        kind = kind_of(filesystem, path)
        inside = filesystem.ls(path, detail=False) if kind == "directory" else []
    if kind == "directory":
        if hub.is_saved_dataset(set(map(posixpath.basename, inside))):
            return "saved"
        if "://" not in name and (reading.dataset_config or hub.has_dataset_card(Path(path))):
            return "dataset"
    on_hub = kind is None and isinstance(source, str) and _may_be_on_the_hub(name)
    return "dataset" if on_hub else "files"


def _open_location(
    source: str | os.PathLike[str],
    reading: Reading,
    split: str | None,
    expected: Sequence[str],
    purpose: Purpose,
) -> Table:
    name, layout = os.fspath(source), _layout(source, reading)
    if layout == "files":
        return _open_all([name], reading, split, expected, purpose)
    path = name if "://" in name else resolve(name)[1]
    if layout == "saved":
        return hub.open_saved_dataset(path, name, split, purpose)
    open_listed = partial(
        _open_all, reading=reading, split=None, expected=expected, purpose=purpose, name=name
    )
    location = path if Path(path).is_dir() else name
    return hub.open_dataset(location, reading.dataset_config, split, purpose, open_listed)


def _open_all(
    locations: list[str],
    reading: Reading,
    split: str | None,
    expected: Sequence[str],
    purpose: Purpose,
    name: str | None = None,
) -> Table:
    usual_name, files, labels, notes = choose_files(locations, reading, split, purpose)
    name = name or usual_name
    table: Table
    if are_images(files, reading):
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


def _may_be_on_the_hub(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name) or format_of(name) or _EXTENSION.search(name):
        return False
    owner, _, rest = name.partition("/")
    # A name close to that of a local file or folder is a typo, not a hub dataset.
    return not (rest and Path(owner).is_dir()) and not suggestion(name, same_stem=True)
