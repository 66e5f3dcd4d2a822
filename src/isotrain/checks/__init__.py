"""Check that the layout of the workers doesn't change the model: compare, verify and audit."""
