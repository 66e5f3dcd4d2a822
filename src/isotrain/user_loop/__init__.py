"""`isotrain.launch`: run a user's own function on every worker."""
