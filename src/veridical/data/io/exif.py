"""Estimate camera intrinsics from the focal length in an image's EXIF metadata."""

import math

from PIL import ExifTags

from veridical.core.arrays import Size
from veridical.core.camera import Camera
from veridical.core.errors import Skip
from veridical.core.hashing import Readable
from veridical.data.io.images import open_image
from veridical.data.sample import MAX_FOV_DEGREES

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
"""Keyed by the value of `FocalPlaneResolutionUnit`."""
ASPECT_TOLERANCE = 0.02
"""The relative change of aspect ratio that rounding in a resize may cause."""
Tag = ExifTags.Base


def read_exif_camera(file: Readable, size: Size) -> Camera | None:
    """Return the camera of `file` resized to `size`, or None if EXIF does not determine it.

    The focal length is scaled by the diagonal, which does not depend on orientation. An image whose
    aspect ratio differs from the one in EXIF was cropped. Its focal length in pixels is known only
    if one side still has the recorded length.
    """
    try:
        with file.open("rb") as stream, open_image(stream) as image:
            exif, file_sides = image.getexif(), sorted(image.size)
            tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    except (Skip, SyntaxError):  # The file is a video, or its EXIF is corrupt.
        return None

    def get_number(tag: int) -> float:
        try:
            return float(tags[tag])
        except (KeyError, TypeError, ValueError):
            return math.nan

    exif_sides = sorted(
        get_number(tag) or math.nan for tag in (Tag.ExifImageWidth, Tag.ExifImageHeight)
    )
    exif_diagonal, crop_factor = math.hypot(*exif_sides), 1.0
    aspect_change = file_sides[0] / file_sides[1] * exif_sides[1] / exif_sides[0]
    if abs(aspect_change - 1) > ASPECT_TOLERANCE:  # False for NaN, where EXIF records no size.
        if set(file_sides).isdisjoint(exif_sides) or math.hypot(*file_sides) > exif_diagonal:
            return None
        crop_factor = exif_diagonal / math.hypot(*file_sides)
    # Without a 35 mm equivalent, use the physical focal length and the sensor's pixel pitch.
    unit_mm = MM_PER_RESOLUTION_UNIT.get(tags.get(Tag.FocalPlaneResolutionUnit, 2), math.nan)
    focal_pixels = get_number(Tag.FocalLength) * get_number(Tag.FocalPlaneXResolution) / unit_mm
    focal_35mm = get_number(Tag.FocalLengthIn35mmFilm)
    for relative_focal in (focal_35mm / FULL_FRAME_DIAGONAL_MM, focal_pixels / exif_diagonal):
        if 0 < relative_focal < math.inf:
            camera = Camera.from_focal(crop_factor * relative_focal * math.hypot(*size), size)
            if camera.get_field_of_view(size) <= MAX_FOV_DEGREES:
                return camera
    return None
