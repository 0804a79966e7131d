"""Estimates, confidence intervals and tests for clustered data, as pure array functions."""
