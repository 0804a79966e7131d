"""Decode image files to upright 8-bit RGB."""

import importlib
import importlib.util
import io
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps, _imaging

from veridical.core.arrays import Image
from veridical.core.errors import InputError, Skip, describe_error
from veridical.core.hashing import Readable
from veridical.data.io.files import File, FileTree, get_natural_sort_key, sanitize_filename
from veridical.data.sample import Dataset, Source, Unit

MAX_PIXEL_COUNT = 250_000_000
"""Above the 200 megapixels of the largest phone cameras."""
MIN_SIDE_PIXELS = 16

FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "HEIF": (".heic", ".heif", ".hif"),
    "AVIF": (".avif",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pnm"),
    "JPEG2000": (".jp2",),
}
SUFFIXES = frozenset(suffix for suffixes in FORMATS.values() for suffix in suffixes)


def _check_pixel_count(size: tuple[int, int], **_: object) -> None:
    if size[0] * size[1] > MAX_PIXEL_COUNT:
        raise Skip(f"over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels")


def _is_heif(prefix: bytes) -> bool:
    return prefix[4:8] == b"ftyp" and pi_heif.get_file_mimetype(prefix).startswith("image/hei")


def _import_private_pillow(package: str = "_veridical_pillow") -> Any:
    """Import Pillow again as `package`, and return its configured `Image` module.

    Pillow's pixel limit and format registry are module globals with no per-file override. The
    JPEG, TIFF, WebP and AVIF plugins read the limit themselves, so calling them directly does not
    avoid it. A second instance has separate globals, which leaves the host's `PIL` unchanged.
    """
    spec = importlib.util.spec_from_file_location(package, PIL.__file__)
    assert spec and spec.loader  # noqa: PT018
    sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.modules[f"{package}._imaging"] = _imaging  # Share the C extension.
    spec.loader.exec_module(sys.modules[package])
    module: Any = importlib.import_module(f"{package}.Image")
    # Pillow's check only warns up to twice its limit, and the AVIF decoder allows half of it.
    module.MAX_IMAGE_PIXELS = 2 * MAX_PIXEL_COUNT
    module._decompression_bomb_check = _check_pixel_count
    module.register_open("HEIF", pi_heif.HeifImageFile, _is_heif)
    module.init()  # Now, because lazy plugin registration is not thread-safe.
    return module


_private_pillow = _import_private_pillow()


def open_image(stream: IO[bytes]) -> PIL.Image.Image:
    """Read an image header. Raise `Skip`, without decoding, above `MAX_PIXEL_COUNT`.

    The result has the interface of `PIL.Image.Image`, but is not an instance of the host's class.
    """
    try:
        image: PIL.Image.Image = _private_pillow.open(stream, formats=list(FORMATS))
    except _private_pillow.UnidentifiedImageError:
        raise Skip("corrupt, or not an image") from None
    _check_pixel_count(image.size)  # In case a Pillow release renames its private check.
    return image


def read_image(file: Readable) -> Image:
    """Read uint8 RGB (H, W, 3), with EXIF orientation applied and alpha composited over white.

    Raises:
        Skip: The file is missing, corrupt, too large or too small.
    """
    try:
        with file.open("rb") as stream, open_image(stream) as image:
            if min(image.size) < MIN_SIDE_PIXELS:
                raise Skip(f"only {image.width}x{image.height} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_convert_to_rgb(image))
    except FileNotFoundError:
        raise Skip("its image file is missing") from None
    except (Skip, MemoryError):
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt files.
        raise Skip(f"cannot be read ({describe_error(error)})") from error


def _convert_to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode == "F":
        raise Skip("has floating-point pixels, whose range is unknown")
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white instead of scaling it.
        image = PIL.Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb_profile = ImageCms.createProfile("sRGB")
        cmyk_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(cmyk_profile, srgb_profile, "CMYK", "RGB").apply(image)
    elif image.has_transparency_data:
        background = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def has_exif_flip(file: File) -> bool:
    """Return whether EXIF flips `file` or rotates it by 180°, which a shape check cannot detect."""
    with file.open("rb") as stream, open_image(stream) as image:
        return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in {2, 3, 4}


def make_image_unit(file: File, name: str) -> Unit:
    """Return a unit for an image that has no annotations."""
    return Unit(sanitize_filename(name), Source(file, read_image))


def read_image_directory(root: Path) -> Dataset:
    """Return a dataset of all images under the directory, or in the tar archive, `root`."""
    files = {path.partition("/")[2]: file for path, file in FileTree(root, "images").items()}
    names = sorted(files, key=get_natural_sort_key)
    image_files = {name: files[name] for name in names if files[name].suffix.lower() in SUFFIXES}
    if not image_files:
        raise InputError(f"{root} contains no images (such as .jpg, .png, .heic or .webp files)")
    return Dataset(
        tuple(make_image_unit(file, name) for name, file in image_files.items()),
        ignored=tuple(sanitize_filename(name) for name in names if name not in image_files),
    )
