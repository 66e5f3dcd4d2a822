"""Remove the credentials that an earlier release stored in a run's folder."""

import json

from isotrain.credentials import public, redact, remember
from isotrain.runs.record import ADAPTER, LOGS, RECORD
from isotrain.runs.storage import Folder


def scrub(run: Folder) -> None:
    """Do nothing unless run.json holds a credential. It is cleaned last, so a retry finds it."""
    if not run.has(RECORD):
        return
    record = json.loads(run.read(RECORD))
    recipe = record["recipe"]
    cleaned = {name: public(v) if isinstance(v, str) else v for name, v in recipe.items()}
    if cleaned == recipe:
        return
    remember(recipe)
    logs = run / LOGS
    # A run at a URL has a folder of logs for each start.
    log_folders = [logs, *(logs / name for name in logs.names() if not logs.has(name))]
    files = [(folder, name) for folder in log_folders for name in folder.names()]
    files += [(run, "report.html"), (run / ADAPTER, "adapter_config.json")]
    for folder, name in (file for file in files if file[0].has(file[1])):
        text = folder.read(name).decode(errors="surrogateescape")
        if (clean := redact(text)) != text:
            folder.write(name, clean.encode(errors="surrogateescape"))
    run.write_json(RECORD, record | {"recipe": cleaned})
