"""Attributes exceptions and invalid maps to the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from veridical.core.arrays import Map
from veridical.core.errors import InputError, ModelFailure, Skip, describe_error


@contextmanager
def wrap_model_errors() -> Iterator[None]:
    """Convert any unexpected exception from the model's code to a `ModelFailure`."""
    try:
        yield
    except (InputError, ModelFailure, Skip):
        raise
    except (Exception, SystemExit) as error:
        raise ModelFailure(f"raised {describe_error(error)}") from error


def validate_map(value: object, frame_count: int = 1) -> Map:
    """Convert `value` to float32 (h, w), or to (T, h, w) if `frame_count` is T > 1."""
    array = np.asarray(value)
    is_numeric = array.dtype.kind in "fiub"
    if is_numeric and array.size == 1:
        array = array.reshape(1, 1)  # A scalar is reported later as a constant output.
    elif array.ndim > 2:
        array = array.squeeze()
    leading_shape = (frame_count,) if frame_count > 1 else ()
    if not (is_numeric and array.size and array.ndim >= 2 and array.shape[:-2] == leading_shape):
        actual = f"an array of shape {array.shape}" if array.ndim else type(value).__name__
        expected = f"({frame_count}, h, w)" if leading_shape else "(h, w)"
        raise InputError(f"the model returned {actual}, not one number for each pixel, {expected}")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def find_output_error(values: Map, *, may_be_constant: bool = False) -> str | None:
    """Return a `ModelFailure` message if `values` are non-finite or constant, else None."""
    minimum, maximum = float(values.min()), float(values.max())
    if not np.isfinite(maximum - minimum):
        return "returned NaN or infinity"
    # Resampling a constant leaves rounding noise, which min-max normalization would amplify.
    if not may_be_constant and maximum - minimum <= 2e-6 * max(abs(minimum), abs(maximum)):
        return "returned a constant"
    return None
