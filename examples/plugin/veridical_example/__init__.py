"""A model, a dataset and a probe for Veridical. pyproject.toml names them."""
