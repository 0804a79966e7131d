"""The experiments of "Geometric Collapse", which share their stimuli and forward passes."""
