"""The format of a run directory, and the code that reads and writes it."""
