"""Camera geometry and resampling, as pure functions on arrays."""
