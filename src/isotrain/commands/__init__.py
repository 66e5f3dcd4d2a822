"""Each command from start to finish: what the driver does, and the job that workers run."""
