"""Types, errors, options and utilities that every other package uses."""
