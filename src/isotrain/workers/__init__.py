"""Start worker processes, and let them talk to each other."""
