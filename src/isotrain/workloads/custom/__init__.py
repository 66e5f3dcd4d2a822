"""`isotrain.train` for a model, a dataset and a loss that are the user's own code."""
