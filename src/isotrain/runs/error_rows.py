"""errors.json: the first rows of the latest `evaluate --errors`, for the report to show."""

from pydantic import BaseModel, ValidationError

from isotrain.runs.record import RunRecord
from isotrain.runs.storage import Folder

_FILE = "errors.json"


class ErrorRows(BaseModel):
    fingerprint: str
    """The run's. A run that saved nothing may be replaced by another in the same folder."""
    step: int
    summary: str
    """A sentence that says which data was scored, and how many of its rows were listed."""
    columns: list[str]
    rows: list[list[str]]
    """Excerpts, worst first."""

    def save(self, run: Folder) -> None:
        run.write_json(_FILE, self.model_dump())


def read_errors(run: Folder, record: RunRecord) -> ErrorRows | None:
    if not run.has(_FILE):
        return None
    try:
        found = ErrorRows.model_validate_json(run.read(_FILE))
    except ValidationError:
        return None
    return found if found.fingerprint == record.fingerprint else None
