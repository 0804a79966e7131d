"""Controlled image perturbations, as pure functions on arrays."""
