"""HTML, terminal and table output for a run, generated from the run directory alone."""
