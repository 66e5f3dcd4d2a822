"""Corpora: token files that are too large to copy, and are read where they lie."""
