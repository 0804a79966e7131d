"""The `predict` command, and the inference session that `measure` shares."""
