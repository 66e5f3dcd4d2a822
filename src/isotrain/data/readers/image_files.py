"""Read image files as a table. If they are in one folder for each class, that is their label."""

import hashlib
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from isotrain.credentials import public
from isotrain.data.columns import list_names
from isotrain.data.readers.base import DataFile, in_groups
from isotrain.data.readers.class_folders import find_classes
from isotrain.data.readers.folders import has_train, in_natural_order, name_files, note_on_split
from isotrain.data.readers.formats import is_image_name, is_table_name
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import files_of_split
from isotrain.data.table import Rows, Table
from isotrain.errors import counted

_MADE_BY_WINDOWS = ("thumbs.db", "desktop.ini")


class ImagePath(str):
    """A cell that reads as its file's name, and knows where that file is."""

    file: DataFile

    @classmethod
    def of(cls, file: DataFile) -> "ImagePath":
        path = cls(public(file.name))
        path.file = file
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class ImageFiles(Table):
    """The cells are the files' names. `views.Roles` reads and hashes what the files hold."""

    def __init__(self, files: Sequence[DataFile], labels: Mapping[str, str], name: str) -> None:
        self.name, self.columns, self.notes = name, ["image"], []
        self._files, self._labels = files, labels
        if labels:
            self.columns.append("label")
            self.notes.append(
                f"{name}: read {counted(len(files), 'image')}, with the name of its folder as each "
                f"one's label: {list_names(sorted(set(labels.values())))}."
            )

    def batches(self, size: int) -> Iterator[Rows]:
        for files in in_groups(self._files, size):
            names = [file.name for file in files]
            labels = {"label": list(map(self._labels.get, names))} if self._labels else {}
            yield Rows({"image": list(map(ImagePath.of, files)), **labels}, names)

    def fingerprint(self) -> str:
        labels = [self._labels.get(file.name) for file in self._files]
        return hashlib.sha256(ascii(labels).encode()).hexdigest()


def images_are_the_data(paths: Collection[str], purpose: Purpose) -> bool:
    """They are not if the model reads text, or if a table beside them lists them."""
    images = list(filter(is_image_name, paths))
    if len(images) in (0, len(paths)):
        return bool(images)
    if not purpose.images():
        return False
    tables = list(filter(is_table_name, paths))
    if not tables or purpose.predicting:
        return True
    listed = has_train(tables) or any(posixpath.basename(t).startswith("metadata.") for t in tables)
    return not listed and len(set(find_classes(images).values())) > 1


class ImageChoice:
    """Like `FileChoice`, for images."""

    def __init__(
        self,
        found: Mapping[str, DataFile],
        name: str,
        split: str | None,
        purpose: Purpose,
        *,
        pattern: bool,
    ) -> None:
        images = in_natural_order(filter(is_image_name, found))
        # Only folders mark splits, because a photograph may well be called train.jpg or test.jpg.
        folder_of = {path: posixpath.join(posixpath.dirname(path), "*") for path in images}
        folders, split, self.notes = files_of_split(
            list(dict.fromkeys(folder_of.values())),
            split,
            name,
            purpose,
            classes={folder_of[path]: label for path, label in find_classes(images).items()},
            pattern=pattern,
            alone=True,
        )
        chosen = set(folders)
        paths = [path for path in images if folder_of[path] in chosen]
        others = set(images) - set(paths)
        classes = find_classes(paths)
        if not purpose.predicting:
            paths = list(classes) or paths
        elif set(classes.values()).isdisjoint(purpose.classes):
            classes = {}
        self.files = [found[path] for path in paths]
        self.labels = {found[path].name: label for path, label in classes.items()}

        unread = set(found) - set(paths) - others
        if skipped := [path for path in unread if not path.lower().endswith(_MADE_BY_WINDOWS)]:
            self.notes.append(
                f"{name}: skipped {counted(len(skipped), 'file')}: {name_files(skipped, images)}."
            )
        if others:
            self.notes.append(note_on_split(name, split, paths, others, purpose))
