"""The files that a worker loads a model from. Its folder may hold many more."""

from pathlib import Path

from isotrain.models.source import Source, is_small_file


def weight_files(folder: Path) -> list[Path]:
    return Source(str(folder), folder, None).weight_files()


def needed_files(folder: Path) -> list[Path]:
    small = [path for path in folder.glob("*") if path.is_file() and is_small_file(path.name)]
    return sorted([*small, *weight_files(folder)])
