"""Distance measurement in a single image, as a Python function and a local web page."""
