"""Start N copies of a function: in this process, as local processes, under torchrun or on Ray."""
