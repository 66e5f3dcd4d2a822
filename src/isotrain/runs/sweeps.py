"""sweep.json: what a sweep knows beyond its trials' own run folders."""

from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ValidationError

from isotrain.credentials import public
from isotrain.errors import InputError
from isotrain.results import SweepResult
from isotrain.runs.record import RECORD, read_output_folder
from isotrain.runs.storage import Folder

SWEEP = "sweep.json"
_FORMAT_VERSION = 1


class Ending(BaseModel):
    """Why a trial is not to be trained on."""

    fingerprint: str
    """The run's. It no longer applies to a run with other settings in the same folder."""
    round: int = 0
    reason: str = ""


class SweepRecord(BaseModel):
    format_version: int = _FORMAT_VERSION
    trials: dict[str, dict[str, Any]] = {}
    """The settings of each trial in the latest grid, by the name of its folder."""
    stopped_early: dict[str, Ending] = {}
    diverged: dict[str, Ending] = {}
    """The same settings would diverge again. A trial that failed otherwise gets another try."""
    result: dict[str, Any] | None = None
    """What --json prints. It is None until the latest grid is done."""

    def save(self, folder: Folder) -> None:
        folder.write_json(SWEEP, self.model_dump())


def read_sweep(folder: Folder) -> SweepRecord:
    """The sweep in `folder`, or a new one if it is free. Refuses a folder with anything else."""
    if not folder.has(SWEEP):
        if folder.has(RECORD):
            raise InputError(f"{folder} holds a single run. Give the sweep a new --output-dir.")
        read_output_folder(folder)
        return SweepRecord()
    try:
        record = SweepRecord.model_validate_json(folder.read(SWEEP))
    except ValidationError:
        record = None
    if record is None or not record.trials or record.format_version > _FORMAT_VERSION:
        raise InputError(
            f"{folder / SWEEP} is damaged, or was not written by this version of isotrain. "
            "Restore it, or use another --output-dir."
        )
    return record


def best_trial(folder: Folder) -> Folder:
    result = read_sweep(folder).result
    if result is None or result["best"] is None:
        why = "has not finished" if result is None else "has no trial that finished with a score"
        raise InputError(
            f"The sweep in {folder} {why}, so it has no best run. Name one of its trials, which "
            "`isotrain status` lists."
        )
    return folder / Folder(result["best"]).name  # The sweep may have been moved.


def as_json(result: SweepResult) -> dict[str, Any]:
    """The result, with no credential in its locations."""

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: public(value) if isinstance(value, str) else value for name, value in pairs}

    return asdict(result, dict_factory=fields)
