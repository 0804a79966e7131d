"""Procedural scenes with exact ground truth. Lengths are in metres; the world's y axis is up."""
