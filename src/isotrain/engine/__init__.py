"""Plan, seeds, step and loop. Knows no task, file format or launcher."""
