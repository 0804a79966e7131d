"""Readers of public datasets, registered as `veridical.datasets` entry points."""
