"""Corrections for false edges, in the image or in the prediction, as pure functions on arrays."""
