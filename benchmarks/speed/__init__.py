"""Compare isotrain's speed with other trainers'. Run it with `make bench`."""
