"""Helpers that several probes share."""
