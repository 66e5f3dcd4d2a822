"""What isotrain writes in the cache folder, and how each kind is told from a user's own files."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from isotrain.data import memory
from isotrain.errors import counted
from isotrain.system.scratch import IN_USE

_KEY = "[0-9a-f]{32}"
_TEMPORARY = r"tmp\w{8}"
_TOKEN_FILES = r"summary\.json|checksum|weights|_inputs|\w+\.(values|offsets)|\.[0-9a-f]{32}"
_SETTLED_SECONDS = 60


@dataclass(frozen=True)
class Kind:
    folder: str
    pattern: str
    """Matches the names of its entries in that folder."""
    subject: str
    """What an entry is of, unless `describe` or its lease says more."""
    is_ours: Callable[[Path], bool]
    describe: Callable[[Path], str] = lambda _: ""
    lock: Callable[[Path], Path | None] = lambda _: None
    """A lock that whoever writes the entry holds."""
    parts: Callable[[Path], list[Path]] = lambda entry: [entry]
    is_busy: Callable[[Path], bool] = lambda _: False
    """Whether it may be in use although nobody holds a lock."""
    is_note: bool = False
    """Notes are small and many, so they are listed together."""
    kept: bool = False
    """It may be the only copy, so it is never pruned."""


def _holds_only(folder: Path, pattern: str) -> bool:
    return all(re.fullmatch(pattern, each.name) and each.is_file() for each in folder.iterdir())


def _starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(128)) is not None

    return check


def _lock_beside(entry: Path) -> Path:
    return entry.with_suffix(".lock")


def _is_fresh(path: Path) -> bool:
    return time.time() - path.stat().st_mtime < _SETTLED_SECONDS


def _is_tokens(folder: Path) -> bool:
    is_marked = _lock_beside(folder).exists() or (folder / "checksum").exists()
    return is_marked and _holds_only(folder, _TOKEN_FILES)


def _describe_tokens(folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((folder / "summary.json").read_bytes())
        amounts = [counted(summary["rows_used"], "row")] if summary["rows_used"] else []
        amounts += [counted(summary["tokens"], "token")] if summary["tokens"] else []
        source = summary["source"] or "Counts for isotrain replay"
        return f"{source} ({', '.join(amounts)})" if amounts else source
    return ""


def _pages(folder: Path) -> list[Path]:
    pages = [page for page in folder.iterdir() if re.fullmatch(_KEY, page.name)]
    return [*filter(Path.is_file, [*pages, folder.parent / "partial", folder.parent / "bytes"])]


def _is_scratch(folder: Path) -> bool:
    return {each.name for each in folder.iterdir()} - {"files"} == {IN_USE}


KINDS = (
    Kind(
        "tokens",
        _KEY,
        "Unfinished tokens",
        _is_tokens,
        _describe_tokens,
        _lock_beside,
    ),
    Kind(
        "shared",
        _KEY,
        "A copy of a Ray driver's files",
        lambda folder: folder.is_dir() and _lock_beside(folder).exists(),
        lock=_lock_beside,
    ),
    Kind(
        "corpus",
        "pages",
        "Pages of remote corpora",
        lambda folder: folder.is_dir() and (folder.parent / "lock").is_file(),
        lock=lambda folder: folder.parent / "lock",
        parts=_pages,
    ),
    Kind(
        "scratch",
        _TEMPORARY,
        "A command's working files, such as downloads",
        _is_scratch,
        lock=lambda folder: folder / IN_USE,
        # Its owner makes `files` once it holds the lock.
        is_busy=lambda folder: not (folder / "files").exists() and _is_fresh(folder),
    ),
    Kind("logs", "prepare-[0-9a-f]{12}", "The logs of isotrain prepare", Path.is_dir),
    Kind(
        "readings",
        _KEY,
        "What was learnt from reading data",
        lambda file: memory.checked(file, file.read_bytes()) is not None,
        is_note=True,
    ),
    Kind(
        "readings",
        _TEMPORARY,
        "Half-written notes",
        lambda folder: any(folder.iterdir()) and _holds_only(folder, _KEY),
        is_busy=_is_fresh,
        is_note=True,
    ),
    Kind(
        "digests",
        _KEY,
        "Checksums of large files",
        lambda file: _starts_with(rb"[0-9a-f]{0,64}\Z")(file) and _lock_beside(file).exists(),
        lock=_lock_beside,
        is_note=True,
    ),
    Kind(
        "token-files",
        _KEY,
        "Checksums of flat token files",
        _starts_with(rb'\{"dtype":'),
        is_note=True,
    ),
    Kind(
        "token-files",
        rf"\.partial-{_KEY}",
        "Half-written notes",
        Path.is_file,
        is_busy=_is_fresh,
        is_note=True,
    ),
    Kind(
        "prepared",
        "[0-9a-f]{64}",
        "Which files a corpus was prepared from",
        _starts_with(rb"\Z"),
        is_note=True,
    ),
    Kind(
        "datasets",
        r".+%20.*\.json",
        "",
        _starts_with(rb'\{"files":'),
        lambda file: f"The list of files in {unquote(file.stem).removesuffix(' None')}",
        kept=True,
    ),
    Kind(
        "predictions",
        rf"{_KEY}\.jsonl",
        "The answers of an unfinished isotrain predict",
        Path.is_file,
        kept=True,
    ),
    Kind(
        "launches",
        r"\d{8}-\d{6}-[0-9a-f]{6}",
        "The output of isotrain.launch",
        Path.is_dir,
        kept=True,
    ),
)
