"""The run folder: run.json, metrics, checkpoints and their storage."""
