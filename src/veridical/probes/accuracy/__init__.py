"""Accuracy against ground-truth depth, under a protocol that fixes every scoring choice."""
