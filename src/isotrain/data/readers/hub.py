"""Read datasets from the Hugging Face hub, and folders in the layouts of `datasets`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from isotrain.credentials import redact
from isotrain.data.columns import list_names
from isotrain.data.readers.folders import is_hidden, name_files
from isotrain.data.readers.objects import DatasetTable
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT, choose_split, refuse_split
from isotrain.data.table import Table
from isotrain.errors import InputError


def is_saved_dataset(names: set[str]) -> bool:
    """Whether a folder with these files was written by `save_to_disk`."""
    return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names


def has_dataset_card(folder: Path) -> bool:
    """Whether a README's front matter says how `datasets` should load the folder."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    before, *blocks = card.read_text("utf-8-sig", "replace").split("---", 2)
    keys = ("\nconfigs:", "\ndataset_info:")
    return not before.strip() and len(blocks) == 2 and any(key in blocks[0] for key in keys)


def from_splits(splits: Any, split: str | None, name: str, purpose: Purpose) -> Table:
    """Open a `datasets.Dataset`, or one split of a `DatasetDict`."""
    if not isinstance(splits, dict):
        refuse_split(split, name, purpose)
        return DatasetTable(splits, name)
    names = [str(key) for key in splits]
    chosen = choose_split(names, split, name, purpose)
    table = DatasetTable(splits[chosen], f"{name} ({chosen})")
    table.notes = _split_notes(name, chosen, split, names) + table.notes
    return table


def open_saved_dataset(location: str, name: str, split: str | None, purpose: Purpose) -> Table:
    import datasets

    try:
        saved = datasets.load_from_disk(location)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Can't load the saved dataset {name}: {error}") from None
    return from_splits(saved, split, name, purpose)


def open_dataset(
    location: str,
    config: str | None,
    wanted: str | None,
    purpose: Purpose,
    open_files: Callable[[list[str]], Table],
) -> Table:
    """Load a hub dataset or a dataset folder. If it is made of CSV files, use `open_files`."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(location, config)
        files = {str(key): paths for key, paths in (builder.config.data_files or {}).items()}
        splits = list(files or builder.info.splits or ["train"])
        split = choose_split(splits, wanted, location, purpose)
        table: Table | None = None
        classes = "ClassLabel" in repr(builder.info.features)
        if builder.name != "csv" or classes or builder.config.column_names:
            dataset = datasets.load_dataset(location, config, split=split)
            table = DatasetTable(dataset, f"{location} ({split})")
    except InputError:
        raise
    except Exception as error:  # The hub client, HTTP and `datasets` errors share no base class.
        cause = f"{error}: {error.__cause__}" if error.__cause__ else str(error)
        advice = " Choose one with --dataset-config." if "config" in cause.lower() else ""
        problem = (
            f"Can't load the dataset folder {location}"
            if Path(location).is_dir()
            else f"{location}: no such file or folder, and it can't be loaded as a hub dataset"
        )
        raise InputError(f"{problem} ({' '.join(redact(cause).split())[:400]}).{advice}") from None
    # `datasets` reads CSV through pandas, which turns the label NA into a blank and 01 into 1.
    table = table or open_files([str(path) for path in files[split]])
    notes = _split_notes(location, split, wanted, splits)
    table.notes = notes + _unlisted_notes(Path(location), files.get(split, [])) + table.notes
    return table


def _split_notes(name: str, split: str, wanted: str | None, splits: Collection[str]) -> list[str]:
    if others := [other for other in splits if other != split]:
        return [f"{name}: read the {split} split, and not {list_names(others)}."]
    unexpected = wanted in (None, HELD_OUT) and (split == "train") == (wanted == HELD_OUT)
    return [f"{name}: read the {split} split, which is its only one."] * unexpected


def _unlisted_notes(folder: Path, used: Collection[str]) -> list[str]:
    """Name the files of a local dataset folder that its card doesn't assign to the split."""
    if not used or not folder.is_dir():
        return []
    real = {Path(path).resolve() for path in used}
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    read = {name for name, path in files.items() if path.resolve() in real}
    unread = [name for name in files.keys() - read - {"README.md"} if not is_hidden(name)]
    return [f"{folder}: by its dataset card, skipped {name_files(unread, read)}."] * bool(unread)
