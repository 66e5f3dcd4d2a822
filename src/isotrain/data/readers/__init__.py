"""One reader for each kind of source. `isotrain.data.sources` chooses between them."""
