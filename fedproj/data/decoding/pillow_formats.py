"""The formats that Pillow decodes, converted to what a viewer shows."""

import functools
import io
import warnings
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from fedproj.data.decoding.raster import (
    DecodedImage,
    Raster,
    apply_orientation,
    check_size,
    choose_channels,
    merge_bands,
    plan_strips,
    reduce_values,
    remove_transparency,
)
from fedproj.data.options import Preprocessing

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_BYTES_PER_PIXEL = {"WEBP": 12, "AVIF": 9, "HEIF": 8}
"""The measured memory of the decoders that hold several copies of an image."""

# Pillow warns from 89 million pixels on; `check_size` applies our own limit before decoding.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about malformed EXIF data


def read_file(file: IO[bytes], header: bytes, min_side: int, preprocessing: Preprocessing) -> DecodedImage:
    """Decode a file's first frame."""
    formats = (*_FORMATS, _register_heif()) if header[4:8] == b"ftyp" else _FORMATS
    image = Image.open(file, formats=formats)
    pixel_count = image.width * image.height
    check_size(
        pixel_count, pixel_count * _estimate_bytes_per_pixel(image) if preprocessing.version > 1 else 0
    )
    size = image.size
    if image.format in ("JPEG", "MPO"):
        image.draft(None, (min_side, min_side))
    return convert_image(image, size, preprocessing)


def convert_image(image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing) -> DecodedImage:
    """Return an upright sRGB image or, for a grey image of more than 8 bits, its values."""
    image.load()
    orientation = _read_orientation(image)
    if image.mode.startswith(("I", "F")):
        if preprocessing.version == 1:
            values = np.atleast_3d(np.asarray(image, np.float32))
        else:
            values = reduce_values(
                lambda top, bottom: np.asarray(image.crop((0, top, image.width, bottom))), *image.size
            )
        return DecodedImage(Raster(values, (0,), orientation=orientation), size)
    is_grey, profile = (
        Image.getmodebase(image.mode) == "L" and image.mode != "P",
        image.info.get("icc_profile"),
    )
    if preprocessing.version > 1:
        image = _reduce_large_image(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if is_grey and profile and preprocessing.version > 1:
        image = _convert_mode(image, "L")
    elif image.mode not in ("CMYK", "LAB"):
        image = _convert_mode(image, "RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    image = remove_transparency(_convert_mode(image, "RGB"), alpha, always_white=preprocessing.version == 1)
    if preprocessing.channels and not is_grey:
        channels = choose_channels(3, preprocessing.channels, is_color=True)
        image = merge_bands([image.getchannel(index) for index in channels])
    return DecodedImage(apply_orientation(image, orientation), size)


def _estimate_bytes_per_pixel(image: Image.Image) -> int:
    band_count = len(image.getbands())
    if image.format == "JPEG2000":
        return 4 + 5 * band_count
    return 2 * band_count if image.info.get("progressive") else _BYTES_PER_PIXEL.get(image.format or "", 4)


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` would copy it


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # malformed EXIF data raises many types, and a viewer still shows the pixels
        return 1


def _reduce_large_image(image: Image.Image) -> Image.Image:
    """Reduce strip by strip, since each conversion of the whole image would copy it."""
    factor, strips = plan_strips(*image.size)
    if factor == 1:
        return image
    mode = "RGBA" if image.has_transparency_data else image.mode if image.mode in ("CMYK", "LAB") else "RGB"
    reduced = Image.new(mode, (-(-image.width // factor), -(-image.height // factor)))
    for top, bottom in strips:
        strip = _convert_mode(image.crop((0, top, image.width, bottom)), mode)
        reduced.paste(strip.reduce(factor), (0, top // factor))
    return reduced


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers also ignore a profile that is malformed or is for another mode


@functools.cache
def _register_heif() -> str:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "HEIF"
