"""Read datasets from the Hugging Face hub, and folders in the layouts of `datasets`."""

from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

from isotrain.data.readers.folders import choose_split, refuse_split
from isotrain.data.readers.objects import DatasetTable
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


def from_splits(splits: Any, split: str | None, name: str) -> Table:
    """Open a `datasets.Dataset`, or one split of a `DatasetDict`."""
    if not isinstance(splits, dict):
        refuse_split(split, name)
        return DatasetTable(splits, name)
    split = choose_split([str(key) for key in splits], split, name)
    return _noted(DatasetTable(splits[split], f"{name} ({split})"), name, split, splits)


def open_saved_dataset(location: str, name: str, split: str | None) -> Table:
    import datasets

    try:
        saved = datasets.load_from_disk(location)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Can't load the saved dataset {name}: {error}") from None
    return from_splits(saved, split, name)


def open_dataset(
    location: str, config: str | None, split: str | None, open_files: Callable[[list[str]], Table]
) -> Table:
    """Load a hub dataset or a dataset folder. If it is made of CSV files, use `open_files`."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(location, config)
        files = {str(key): paths for key, paths in (builder.config.data_files or {}).items()}
        split = choose_split(files or builder.info.splits or ["train"], split, location)
        classes = "ClassLabel" in repr(builder.info.features)
        if builder.name != "csv" or classes or builder.config.column_names:
            dataset = datasets.load_dataset(location, config, split=split)
            return _noted(DatasetTable(dataset, f"{location} ({split})"), location, split, files)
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
        raise InputError(f"{problem} ({' '.join(cause.split())[:400]}).{advice}") from None
    # `datasets` reads CSV through pandas, which turns the label NA into a blank and 01 into 1.
    return _noted(open_files([str(path) for path in files[split]]), location, split, files)


def _noted(table: Table, name: str, split: str, splits: Sized) -> Table:
    if len(splits) > 1:
        table.notes = [f"{name}: read the {split} split.", *table.notes]
    return table
