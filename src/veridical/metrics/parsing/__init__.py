"""Extracts numbers and choices from the text of a vision-language model."""
