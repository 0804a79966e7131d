"""Plans an audit, runs its units through the probes and models, and writes the run."""
