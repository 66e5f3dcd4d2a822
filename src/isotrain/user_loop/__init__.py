"""`isotrain.launch`: a user's own function on every worker."""
