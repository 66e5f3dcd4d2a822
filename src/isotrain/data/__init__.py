"""Files and datasets become rows, and rows become a memory-mapped token cache."""
