"""Recognise copies: rows with the same input, whatever their label or answer."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.data.pictures import Picture
from isotrain.data.table import Rows, by_row
from isotrain.data.values import is_blank

Hashes = NDArray[np.uint64]

BLANK = 0
"""The hash of a row without input, which is a copy of no other row."""
_TARGET_ROLES = ("label", "completion", "verdict", "chosen", "rejected", "target")
_ANSWERING_ROLES = ("assistant", "gpt", "model", "bot")


def input_hashes(rows: Rows) -> Hashes:
    """Hash each row's input, ignoring case and surrounding white space. Columns are roles."""
    inputs = {role: values for role, values in rows.columns.items() if role not in _TARGET_ROLES}
    return np.fromiter(map(_hash, by_row(inputs)), np.uint64)


def row_hashes(rows: Rows) -> Hashes:
    """Hash each whole row, with its label or answer."""
    return np.fromiter((_hash({"row": repr(row)}) for row in by_row(rows.columns)), np.uint64)


def copied(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Which of `hashes` are among `others`. Memory grows with `hashes` only."""
    distinct, positions = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(distinct), bool)
    for start in range(0, len(others) if len(distinct) else 0, 1 << 16):
        part = others[start : start + (1 << 16)]
        nearest = np.searchsorted(distinct, part).clip(max=len(distinct) - 1)
        found[nearest[distinct[nearest] == part]] = True
    answer: NDArray[np.bool_] = found[positions] & (hashes != BLANK)
    return answer


def _hash(row: dict[str, Any]) -> int:
    if not (text := _plain(row)):
        return BLANK
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _plain(value: Any) -> str:
    if isinstance(value, str):
        return value.strip().casefold()
    if isinstance(value, Picture):
        return value.digest
    if isinstance(value, dict):
        # Blank fields are left out, because one file may lack a field that another leaves empty.
        fields = ((key, _plain(value[key])) for key in sorted(value, key=str))
        return "\0".join(f"{key}\0{text}" for key, text in fields if text)
    if isinstance(value, list):
        return " ".join(map(_plain, value[:-1] if value and _is_answer(value[-1]) else value))
    return "" if is_blank(value) else str(value)


def _is_answer(turn: object) -> bool:
    return isinstance(turn, dict) and (turn.get("role") or turn.get("from")) in _ANSWERING_ROLES
