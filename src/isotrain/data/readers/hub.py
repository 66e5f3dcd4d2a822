"""Read datasets from the Hugging Face hub, and folders in the layouts of `datasets`."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from isotrain.credentials import redact
from isotrain.data.columns import list_names
from isotrain.data.readers.folders import is_hidden, name_files
from isotrain.data.readers.objects import DatasetTable
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT, choose_split, refuse_split
from isotrain.data.table import Table
from isotrain.errors import InputError
from isotrain.system.hub import why_unreachable
from isotrain.system.overrides import replaced
from isotrain.system.scratch import cache_root

_HUB_FILE = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.+)")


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

    offline = None if Path(location).is_dir() else why_unreachable(location, "dataset")
    try:
        with _from_cache() if offline else nullcontext():
            listing = _stored_listing(location, config) if offline else None
            listing = listing or _list(location, config, store=not offline)
            files, splits = listing.files, listing.splits
            split = choose_split(splits, wanted, location, purpose)
            table: Table | None = None
            if listing.plain_csv:
                paths = [_local_copy(path) for path in files[split]]
            else:
                dataset = datasets.load_dataset(location, config, split=split)
                table = DatasetTable(dataset, f"{location} ({split})")
    except InputError:
        raise
    except Exception as error:  # The hub client, HTTP and `datasets` errors share no base class.
        cause = f"{error}: {error.__cause__}" if error.__cause__ else str(error)
        advice = " Choose one with --dataset-config." if "config" in cause.lower() else ""
        cause = f"{offline}; {cause}" if offline else cause
        problem = (
            f"Can't load the dataset folder {location}"
            if Path(location).is_dir()
            else f"{location}: no such file or folder, and it can't be loaded as a hub dataset"
        )
        raise InputError(f"{problem} ({' '.join(redact(cause).split())[:400]}).{advice}") from None
    # `datasets` reads CSV through pandas, which turns the label NA into a blank and 01 into 1.
    table = table or open_files(paths)
    notes = _split_notes(location, split, wanted, splits)
    table.notes = notes + _unlisted_notes(Path(location), files.get(split, [])) + table.notes
    return table


class _Listing(BaseModel):
    """What a dataset is made of. It is kept for when the hub can't be reached."""

    files: dict[str, list[str]]
    splits: list[str]
    plain_csv: bool


def _list(location: str, config: str | None, *, store: bool) -> _Listing:
    import datasets

    builder = datasets.load_dataset_builder(location, config)
    files = {str(key): list(paths) for key, paths in (builder.config.data_files or {}).items()}
    classes = "ClassLabel" in repr(builder.info.features)
    listing = _Listing(
        files=files,
        splits=list(files or builder.info.splits or ["train"]),
        plain_csv=builder.name == "csv" and not classes and not builder.config.column_names,
    )
    if store and not Path(location).is_dir():
        with suppress(OSError):  # Only a later run without the hub would miss it.
            path = _listing_path(location, config)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(listing.model_dump_json(), "utf-8")
    return listing


def _stored_listing(location: str, config: str | None) -> _Listing | None:
    with suppress(OSError, ValidationError):
        return _Listing.model_validate_json(_listing_path(location, config).read_bytes())
    return None


def _listing_path(location: str, config: str | None) -> Path:
    return cache_root() / "datasets" / f"{quote(f'{location} {config}', safe='')}.json"


def _local_copy(path: str) -> str:
    """Fetch a file on the hub into the hub's cache. Its URL names a commit, so once is enough."""
    from huggingface_hub import hf_hub_download

    if not (found := _HUB_FILE.fullmatch(path)):
        return path
    name, commit, file = found.groups()
    return str(hf_hub_download(name, file, repo_type="dataset", revision=commit))


@contextmanager
def _from_cache() -> Iterator[None]:
    """`datasets` would retry for minutes before it turned to its cache."""
    import datasets
    from huggingface_hub import constants

    with (
        replaced(datasets.config, "HF_HUB_OFFLINE", True),
        replaced(constants, "HF_HUB_OFFLINE", True),
    ):
        yield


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
