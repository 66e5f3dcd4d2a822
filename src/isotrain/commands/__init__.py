"""Each command from end to end: the driver's half and the workers' half."""
