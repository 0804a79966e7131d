import io
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from fakes import make_scene_image
from PIL import Image

from veridical import InputError, Skip
from veridical.data.io.images import open_image, read_image
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.selection import fingerprint_units, select_units

IMAGE = make_scene_image(0, (48, 64))
FILES = Path(__file__).parents[1] / "files"


def list_unit_names(data, **options):
    options = DataOptions.parse(options, prefix="data.")
    selection = fingerprint_units(select_units(open_dataset(data, options), options, None), ())
    return [selected.unit.name for selected in selection]


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, IMAGE[:, ::-1]), (3, IMAGE[::-1, ::-1]), (6, np.rot90(IMAGE)), (8, np.rot90(IMAGE, -1))],
)
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_exif_orientation_is_applied(orientation, stored, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    Image.fromarray(stored).save(f"a.{suffix}", exif=exif, **quality.get(suffix, {}))
    np.testing.assert_allclose(read_image(Path(f"a.{suffix}")), IMAGE, atol=4)


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [("a.png", "RGBA", 0), ("a.tif", "CMYK", 0), ("a.jpg", "CMYK", 3), ("a.avif", "RGB", 3)],
)
def test_color_modes_convert_to_rgb(name, mode, tolerance):
    Image.fromarray(IMAGE).convert(mode).save(name, **({"quality": 100} if tolerance else {}))
    assert np.abs(read_image(Path(name)) - IMAGE.astype(int)).mean() <= tolerance


def test_palette_image_converts_to_rgb():
    (image := Image.fromarray(IMAGE).quantize(256)).save("a.png")
    palette = np.reshape(image.getpalette(), (-1, 3))
    assert np.array_equal(read_image(Path("a.png")), palette[np.asarray(image)])


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
def test_8_and_16_bit_gray_is_repeated_in_three_channels(suffix, factor):
    cv2.imwrite(f"a.{suffix}", IMAGE[..., 0] * factor)
    assert (read_image(Path(f"a.{suffix}")) == IMAGE[..., :1]).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_color_is_scaled_to_8_bits(suffix):
    cv2.imwrite(f"a.{suffix}", IMAGE[..., ::-1] * np.uint16(257))
    assert (read_image(Path(f"a.{suffix}")) == IMAGE).all()


def test_transparent_pixels_become_white():
    Image.fromarray(np.dstack([IMAGE, np.zeros((48, 64), np.uint8)])).save("a.png")
    assert (read_image(Path("a.png")) == 255).all()


def test_heic_orientation_is_applied_once():
    # `IMAGE`, stored rotated with orientation 6 by pillow-heif.
    assert np.abs(read_image(FILES / "rotated.heic") - IMAGE.astype(int)).mean() < 3


@pytest.mark.parametrize("byte_count", [0, 10, 300, 900])
def test_truncated_image_is_skipped(byte_count):
    Image.fromarray(make_scene_image(0)).save("a.jpg")
    Path("a.jpg").write_bytes(Path("a.jpg").read_bytes()[:byte_count])
    with pytest.raises(Skip, match=r"corrupt|cannot be read"):
        read_image(Path("a.jpg"))


def write_with_header_size(suffix, side):
    """Write a small image whose header declares `side` x `side` pixels."""
    Image.fromarray(IMAGE).save(path := Path(f"a.{suffix}"))
    content = bytearray(path.read_bytes())
    if suffix == "png":
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif suffix == "jpg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    elif suffix == "tif":  # ImageWidth and ImageLength are the first two IFD entries.
        struct.pack_into("<I", content, 18, side)
        struct.pack_into("<I", content, 30, side)
    else:  # Lossy WebP.
        struct.pack_into("<HH", content, 26, side, side)
    path.write_bytes(content)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "side"),
    [("png", 16_000), ("png", 100_000), ("jpg", 16_000), ("tif", 16_000), ("webp", 16_000)],
)
def test_image_over_pixel_limit_is_rejected_from_header(suffix, side):
    with pytest.raises(Skip, match="over the limit of 250 megapixels"):
        read_image(write_with_header_size(suffix, side))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_000, 15_800], ids=["pillow_warns", "pillow_raises"])
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_image_under_pixel_limit_opens_without_warning(suffix, side):
    with write_with_header_size(suffix, side).open("rb") as stream, open_image(stream) as image:
        assert image.size == (side, side)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "gif", "bmp", "jp2"])
def test_decoding_ignores_and_preserves_host_pixel_limit(suffix, monkeypatch):
    Image.fromarray(IMAGE).save(path := Path(f"a.{suffix}"))
    expected = np.asarray(Image.open(io.BytesIO(path.read_bytes())).convert("RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(read_image(path), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


HOST_STATE_SCRIPT = """
import os, pathlib, sys, warnings
import cv2, numpy, pydantic, PIL.Image  # These have import side effects of their own.

def get_state():
    return {
        "pixel limit": (PIL.Image.MAX_IMAGE_PIXELS, PIL.Image._decompression_bomb_check),
        "formats": (dict(PIL.Image.OPEN), dict(PIL.Image.EXTENSION)),
        "warning filters": [entry for entry in warnings.filters if "PIL" in repr(entry)],
        "environment": {name for name in os.environ if name.startswith("OPENCV")},
    }

PIL.Image.init()
before = get_state()
import veridical.data.io.video
from veridical.data.io.images import read_image
assert read_image(pathlib.Path(sys.argv[1])).shape == (48, 64, 3)
assert get_state() == before
"""


def test_import_and_heic_decoding_leave_host_state_unchanged(monkeypatch):
    monkeypatch.delenv("OPENCV_FFMPEG_LOGLEVEL", raising=False)
    subprocess.run([sys.executable, "-c", HOST_STATE_SCRIPT, FILES / "rotated.heic"], check=True)


def test_directory_lists_only_images_in_natural_order(tmp_path):
    image_names = ["IMG 2.JPG", "IMG 10.JPEG", "sub/été à l'eau.WebP"]
    other_names = [".DS_Store", "._IMG 2.JPG", "__MACOSX/a.jpg", "notes.txt", "Thumbs.db"]
    for name in [*image_names, *other_names, "old/run.json", "old/exhibits/a.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_unit_names(tmp_path) == image_names
    assert open_dataset(tmp_path, DataOptions()).ignored == ("notes.txt",)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_non_utf8_filename_is_escaped(tmp_path):
    Image.fromarray(IMAGE).save(os.fsdecode(b"caf\xe9.png"))
    assert list_unit_names(tmp_path)[0].encode() == b"caf\\udce9.png"


def test_limit_selects_evenly_within_frame_range(photos):
    options = DataOptions(frames="2:10")
    selection = fingerprint_units(select_units(open_dataset(photos, options), options, 2), ())
    indices = {selected.unit.name: selected.index for selected in selection}
    assert list(indices.items()) == [("04.png", 4), ("08.png", 8)]


def test_duplicate_images_share_a_cluster(few_photos):
    (few_photos / "copy.png").write_bytes((few_photos / "01.png").read_bytes())
    selection = fingerprint_units(
        select_units(open_dataset(few_photos, DataOptions()), DataOptions(), None), ()
    )
    clusters = [selected.cluster for selected in selection]
    assert clusters == ["00.png", "01.png", "02.png", "01.png"]


@pytest.mark.parametrize("option", [{"fov_degrees": 90}, {"focal_pixels": 320}])
def test_camera_options_set_centered_intrinsics(few_photos, option):
    dataset = open_dataset(few_photos, DataOptions(**option))
    camera = dataset.units[0].load().camera
    assert (camera.fx, camera.cx, camera.cy) == pytest.approx((320, 319.5, 239.5))


def test_video_is_sampled_at_interval_and_grouped_into_segments():
    writer = cv2.VideoWriter("clip.MP4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 48))
    for frame in range(50):
        writer.write(np.full((48, 64, 3), (0, 0, 5 * frame), np.uint8))
    writer.release()
    units = open_dataset("clip.MP4", DataOptions(interval_seconds=1.5, scene_seconds=3)).units
    assert [unit.name for unit in units] == ["frame 0", "frame 15", "frame 30", "frame 45"]
    assert [unit.scene for unit in units] == ["stretch 0"] * 2 + ["stretch 1"] * 2
    red_means = [unit.load().image[..., 0].mean() for unit in units]
    assert red_means == pytest.approx([0, 75, 150, 225], abs=4)


def test_corrupt_video_error_names_the_file():
    Path("clip.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"clip\.mp4 is corrupt"):
        list_unit_names("clip.mp4")


def test_builtin_motorcycle_has_metric_depth():
    dataset = open_dataset("sample", DataOptions())
    depth = dataset.units[0].load({"depth"}).depth
    assert sum(not unit.rendered for unit in dataset.units) == 10
    assert dataset.provides("metres")
    assert 2.0 < np.nanmin(depth) < np.nanmax(depth) < 5.2
