"""The run folder: manifest, metrics, checkpoints and their storage."""
