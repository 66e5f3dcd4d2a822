"""The training loop and its parts. Nothing here knows about tasks, file formats or launchers."""
