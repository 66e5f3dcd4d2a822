"""A temporary mirror of the current folder, so that what a script writes there is thrown away."""

import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

_MAX_ENTRIES = 5_000
_SMALL = 2**20
_MAX_COPIED = 2**27


def mirror(folder: Path, root: Path) -> Path:
    """Rebuild `folder` under `root`, from copies of small files and links to all the rest.

    Its parent folders are filled with links too, so that a path such as ../data still works.
    """
    mirrored = root.joinpath(*folder.parts[1:])
    mirrored.mkdir(parents=True)
    for original, copy in zip(folder.parents, mirrored.parents, strict=False):
        for entry in _entries(original):
            with suppress(FileExistsError):
                (copy / entry.name).symlink_to(entry)

    pending, entries, copied = deque([(folder, mirrored)]), 0, 0
    while pending:
        original, copy = pending.popleft()
        inside = _entries(original)
        entries += len(inside)
        if entries > _MAX_ENTRIES and original != folder:
            entries -= len(inside)
            copy.rmdir()
            copy.symlink_to(original)
            continue
        for entry in inside:
            target = copy / entry.name
            with suppress(OSError):
                if entry.is_dir() and not _linked_whole(entry, root):
                    target.mkdir()
                    pending.append((entry, target))
                elif entry.is_file() and copied < _MAX_COPIED and entry.stat().st_size <= _SMALL:
                    copied += entry.stat().st_size
                    shutil.copy2(entry, target)
                else:
                    target.symlink_to(entry)
    return mirrored


def remove_created(listing: Path) -> None:
    """Remove what the script created outside the mirror, or the next pass would resume from it."""
    names = listing.read_text().split("\0") if listing.exists() else []
    for path in map(Path, filter(None, names)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _linked_whole(folder: Path, root: Path) -> bool:
    return folder.is_symlink() or folder.name.startswith(".") or root.is_relative_to(folder)
