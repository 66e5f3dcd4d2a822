"""Read files and datasets as rows, cache their tokens, and write predictions."""
