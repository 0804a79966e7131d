"""Read image annotations: depth, labels, masks, poses and intrinsic matrices."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from veridical.core.arrays import Floats, Map, Mask
from veridical.core.camera import Camera
from veridical.core.errors import InputError, NotApplicable, Skip, describe_error
from veridical.core.plugins import import_extra
from veridical.data.io.files import File, read_text
from veridical.data.io.images import open_image

MAP_SUFFIXES = (".npy", ".npz", ".exr", ".pfm", ".tif", ".tiff", ".h5", ".hdf5", ".png")
METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "in": 0.0254} | dict.fromkeys(
    ["metre", "metres", "meter", "meters"], 1.0
)


def convert_to_depth(values: NDArray[Any], factor: float = 1) -> Map:
    """Return `values * factor` as float32, with NaN where it is not finite and positive."""
    depth = np.empty(values.shape, np.float32)
    np.multiply(values, factor, out=depth, dtype=np.float64)
    depth[(depth <= 0) | (depth == np.inf)] = np.nan
    return depth


def read_depth(file: File, metres_per_count: float) -> Map:
    """Read z depth (H, W) with the depth scale `metres_per_count`. Invalid pixels are NaN."""
    return convert_to_depth(read_measurements(file), metres_per_count)


def read_measurements(file: File) -> NDArray[Any]:
    """Read a map (H, W). Reject an 8-bit file, which is a visualisation of the values."""
    values = read_map(file)
    if values.dtype.itemsize == 1:
        raise InputError(f"{file} has 8 bits per pixel: it is a preview, not the raw values")
    return values


def read_map(file: File) -> NDArray[Any]:
    """Read a single-channel PNG, TIFF, npy, npz, PFM, EXR or HDF5 file as stored, (H, W)."""
    values = read_array(file).squeeze()
    if values.ndim != 2:
        raise InputError(f"{file} has shape {values.shape}, not (H, W); is it a colour preview?")
    return values


def read_array(file: File) -> NDArray[Any]:
    """Read the array in `file`, by its suffix. Of several arrays, read the depth."""
    with wrap_read_errors(file), file.open("rb") as stream:
        match file.suffix.lower():
            case ".npy":
                return np.lib.format.read_array(stream, allow_pickle=False)
            case ".npz":
                return _select_array(file, np.lib.npyio.NpzFile(stream), preferred=("depth",))
            case ".exr":
                with import_extra("OpenEXR", extra="exr").File(
                    stream, separate_channels=True
                ) as exr:
                    channels = {name: channel.pixels for name, channel in exr.channels().items()}
                    # Renderers write depth to Z, or else repeat it in R, G and B.
                    return _select_array(file, channels, preferred=("Z", "R"))
            case ".h5" | ".hdf5":
                with import_extra("h5py", extra="hdf5").File(stream, "r") as hdf5:
                    return _select_array(file, hdf5, preferred=("depth",))
        # Includes PFM. OpenCV would divide by the header's scale, which is wrong for Middlebury.
        with open_image(stream) as image:
            return np.asarray(image)


def read_ids(file: File) -> NDArray[np.int32]:
    """Read class or instance ids, or palette indices, (H, W). Negative ids become 0."""
    ids = read_map(file).astype(np.int32)
    return np.maximum(ids, 0, out=ids)


def read_mask(file: File) -> Mask:
    """Read a mask (H, W) of the non-zero pixels. Black and transparent pixels count as zero."""
    if file.suffix.lower() == ".npy":
        return np.asarray(read_map(file) != 0)
    with wrap_read_errors(file), file.open("rb") as stream:
        return decode_mask(stream)


def decode_mask(stream: IO[bytes]) -> Mask:
    """Decode an image as a mask (H, W), applying its EXIF orientation."""
    with open_image(stream) as image:
        threshold = 64 if image.format == "JPEG" else 0  # JPEG has artefacts around edges.
        ImageOps.exif_transpose(image, in_place=True)
        if len(image.getbands()) == 1 and image.mode != "P":
            return np.asarray(np.abs(np.asarray(image)) > threshold)
        rgba = np.asarray(image.convert("RGBA"))
    return np.asarray((rgba[..., :3].max(axis=2) > threshold) & (rgba[..., 3] > 0))


def read_ignore_mask(*validity_masks: File) -> Mask:
    """Return the pixels (H, W) that are zero in any of `validity_masks`."""
    return np.asarray(~np.logical_and.reduce([read_mask(file) for file in validity_masks]))


def read_pose(file: File) -> Floats:
    """Read a camera-to-world matrix, (4, 4)."""
    pose = read_matrix(file, side=4)
    if not np.isfinite(pose).all():
        raise NotApplicable("has no valid pose, typically because tracking was lost")
    if not np.allclose(pose[3], [0, 0, 0, 1], atol=1e-4):
        raise InputError(f"{file}: a pose's last row must be 0 0 0 1; is it transposed?")
    return pose


def read_camera(file: File) -> Camera:
    """Read a 3x3 intrinsic matrix in pixels."""
    matrix = read_matrix(file, side=3)
    if matrix[2].tolist() != [0, 0, 1]:
        raise InputError(f"{file}: an intrinsic matrix's last row must be 0 0 1; is it transposed?")
    if not (np.isfinite(matrix).all() and matrix.diagonal().min() > 0):
        raise InputError(f"{file}: intrinsics must be finite, with positive focal lengths")
    return Camera.from_matrix(matrix)


def read_numbers(file: File) -> Floats:
    """Read a numeric table (rows, columns) from printed arrays or a spreadsheet export."""
    text = re.sub(r'["\[\]]', " ", read_text(file))
    # A single comma in a cell is a decimal comma, because every row has more than two numbers.
    text = re.sub(r"(?i)(?<![^\s;])([-+]?\d+),(\d+(?:e[-+]?\d+)?)(?![^\s;])", r"\1.\2", text)
    lines = re.sub("[,;]", " ", text).splitlines()
    starts_with_number = re.compile(r"(?i)\s*[-+]?(\.?\d|nan\b|inf\b)").match
    if not (rows := [*dropwhile(lambda line: not starts_with_number(line), lines)]):
        raise InputError(f"{file} contains no numeric rows")
    with wrap_read_errors(file):
        return np.loadtxt(rows, ndmin=2)


def read_label_names(file: File) -> tuple[str, ...]:
    """Read class names by id. Each line is a name (ids count from 0), or an id and a name."""
    lines = [line.strip().strip('",;').strip() for line in read_text(file).rstrip().splitlines()]
    if not any(lines):
        raise InputError(f"{file} contains no label names")
    matches = [re.fullmatch(r'(\d{1,5})[\s",;:]+([^\s",;:].*)', line) for line in lines if line]
    if len(matches) == 1 or not all(matches[1:]):  # The first line may be a header.
        return tuple(lines)
    names = {int(match[1]): match[2] for match in matches if match}
    return tuple(names.get(label_id, f"class {label_id}") for label_id in range(max(names) + 1))


def read_matrix(file: File, side: int) -> Floats:
    """Read a matrix (`side`, `side`) that is written on one or more lines."""
    numbers = read_numbers(file)
    if numbers.size != side * side:
        raise InputError(f"{file} contains {numbers.size} numbers, not a {side}x{side} matrix")
    return numbers.reshape(side, side)


@contextmanager
def wrap_read_errors(file: File) -> Iterator[None]:
    """Add the name of `file` to a `Skip`, and convert parser exceptions to `InputError`."""
    try:
        yield
    except Skip as reason:
        raise Skip(f"{file.name}: {reason}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Parsers raise many exception types on corrupt files.
        raise InputError(f"{file} cannot be read ({describe_error(error)})") from error


def _select_array(file: File, arrays: Any, preferred: tuple[str, ...]) -> NDArray[Any]:
    names = [name for name in preferred if name in arrays][:1] or list(arrays)
    if len(names) != 1:
        raise InputError(f"{file} contains {', '.join(names)}: name one array {preferred[0]}")
    return np.array(arrays[names[0]])
