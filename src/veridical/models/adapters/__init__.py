"""One adapter for each source of models."""
