"""Veridical audits machine 3D vision: where a model fails, by how much, and how sure that is."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that `veridical --help` starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
