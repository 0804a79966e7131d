"""The human study: a web page for ordinal depth trials, and the analysis of its responses."""
