"""Every option, defined once for flags, YAML and Python."""
