"""One package for each operator family."""
