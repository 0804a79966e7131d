"""Region-pair tracks: the same two objects observed in several views."""
