"""Settings that are fitted to a step's weights on held-out rows, such as a label's threshold."""

import json
import re
from typing import Any

from isotrain.errors import InputError
from isotrain.runs.storage import Folder

_FOLDER = "calibration"


def save_calibration(run: Folder, fingerprint: str, step: int, fitted: dict[str, Any]) -> None:
    (run / _FOLDER).write_json(f"step-{step}-{fingerprint[:16]}.json", fitted)


def read_calibration(run: Folder, fingerprint: str, step: int) -> dict[str, Any]:
    """What was fitted at `step`, or last before it. It is empty if nothing has been yet."""
    folder, pattern = run / _FOLDER, rf"step-(\d+)-{fingerprint[:16]}\.json"
    found = {int(m[1]): name for name in folder.names() if (m := re.fullmatch(pattern, name))}
    if (latest := max((each for each in found if each <= step), default=None)) is None:
        return {}
    try:
        return dict(json.loads(folder.read(found[latest])))
    except (ValueError, TypeError):
        raise InputError(
            f"{folder / found[latest]} is damaged. Restore it, or remove it to use the settings "
            "of an earlier step."
        ) from None
