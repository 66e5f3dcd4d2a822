"""isotrain's speed beside its peers'. Run it with `make bench DATA=FOLDER`."""
