"""Files that also run in a model's own environment: Python 3.9, no Veridical imports."""
