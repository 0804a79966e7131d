"""Runs probes on a Ray cluster. Only `connection` may be imported where Ray is not installed."""
