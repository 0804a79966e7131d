import math
from pathlib import Path

import numpy as np
import pytest
from corner import corner, decode_room_depth, encode_room_image, model, perfect
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

import veridical
from veridical.data.io.exif import read_exif_camera

Tag = ExifTags.Base
IMAGE = encode_room_image(corner(0)[0], 0)


def write_with_exif(path, pixels, orientation=1, **tags):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif).update({Tag[name]: value for name, value in tags.items()})
    Image.fromarray(pixels).save(path, exif=exif)
    return Path(path)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "tags",
    [
        {"FocalLengthIn35mmFilm": 36},
        {"FocalLength": IFDRational(24), "FocalPlaneXResolution": IFDRational(2500)}
        | {"FocalPlaneResolutionUnit": 3, "ExifImageWidth": 6000, "ExifImageHeight": 4000},
    ],
)
def test_exif_focal_length_of_rotated_or_downscaled_image(tags, orientation):
    file = write_with_exif("a.jpg", IMAGE[:40, :60], orientation, **tags)
    index = veridical.predict(perfect, file, "out", options={"predict.uncertainty": False})
    entry = index["photos"]["a.jpg"]
    assert (entry["width"], entry["focal_from"]) == (60 if orientation == 1 else 40, "exif")
    assert entry["camera"]["fx"] == pytest.approx(60)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((400, 600), 600),
        ((400, 400), 600),
        ((600, 300), 600),
        ((200, 300), 300),
        ((200, 200), None),
    ],
)
def test_exif_focal_length_of_cropped_image(size, expected):
    tags = {"FocalLengthIn35mmFilm": 36, "ExifImageWidth": 600, "ExifImageHeight": 400}
    camera = read_exif_camera(write_with_exif("a.jpg", np.zeros(size, np.uint8), **tags), size)
    assert (camera.fx if camera else None) == pytest.approx(expected)


def test_focal_length_precedence_is_option_exif_model_default():
    tagged = write_with_exif("a.jpg", IMAGE[::8, ::8], FocalLengthIn35mmFilm=26)
    untagged = write_with_exif("b.jpg", IMAGE[::8, ::8], FocalLengthIn35mmFilm=0)
    assert read_exif_camera(untagged, (60, 80)) is None
    estimator = model("estimator", lambda image: (decode_room_depth(image), 77))
    for depth_model, file, options, expected_source, expected_pixels in [
        (estimator, tagged, {"data.focal_pixels": 99}, "given", 99),
        (estimator, tagged, {}, "exif", 100 * 26 / math.hypot(36, 24)),
        (estimator, untagged, {}, "model", 77),
        (perfect, untagged, {}, "assumed", 40 / math.tan(math.pi / 6)),
    ]:
        result = veridical.measure(depth_model, file, (1, 1), (50, 50), options=options)
        assert result.focal_from == expected_source
        assert result.focal_pixels == pytest.approx(expected_pixels)
