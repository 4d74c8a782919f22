"""TIFF and PNG files that Pillow would truncate: high bit depths, several bands and several pages."""

import logging
import math
import struct
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fedproj.data.decoding.raster import DecodedImage, Raster, check_size, choose_channels, reduce_values

_READ_BUFFER_BYTES = 2**22
_ARRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each malformed tag


def read_tiff(file: IO[bytes], channels: tuple[int, ...]) -> DecodedImage | None:
    """Decode a TIFF whose pages and samples count as bands. Return None if Pillow reads it correctly."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # Smaller series are thumbnails or pyramid levels.
        series = [each for each in tiff.series if each.keyframe.shape == page.shape]
        width, height, sample_count = page.imagewidth, page.imagelength, page.samplesperpixel
        page_count = sum(each.size for each in series) // page.size
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
        band_count = page_count * (sample_count - has_alpha)
        is_color = page_count == 1 and band_count == 3
        is_plain = band_count == 1 or (is_color and page.photometric == PHOTOMETRIC.RGB)
        if page_count == 1 and (
            page.photometric not in _ARRAY_PHOTOMETRICS or (is_plain and page.dtype in (np.uint8, np.bool_))
        ):
            return None
        unit = (
            "bands"
            if page_count == 1
            else "pages"
            if band_count == page_count
            else f"bands in {page_count} pages"
        )
        channels = choose_channels(band_count, channels, is_color=is_color, unit=unit)
        check_size(width * height, page_count * page.nbytes)
        arrays = [each.asarray(maxworkers=1, buffersize=_READ_BUFFER_BYTES) for each in series]
        # `shaped` is (planar samples, depth, height, width, interleaved samples).
        samples = (np.concatenate(arrays, axis=None) if len(arrays) > 1 else arrays[0]).reshape(
            -1, *page.shaped
        )
        samples = samples.transpose(3, 4, 0, 2, 1, 5)
        orientation = int(page.tags.valueof("Orientation", 1))
    values = reduce_values(
        lambda top, bottom: samples[top:bottom].reshape(bottom - top, width, -1), width, height
    )
    values = values.reshape(*values.shape[:2], -1, sample_count)
    raster = Raster(
        values[..., : sample_count - has_alpha].reshape(*values.shape[:2], -1),
        channels,
        fixed_range=(0, _get_maximum(samples.dtype)) if samples.dtype in (np.uint8, np.bool_) else None,
        is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        alpha=_convert_alpha(values[:, :, 0, -1], samples.dtype) if has_alpha else None,
        orientation=orientation,
    )
    return DecodedImage(raster, (width, height))


def read_color_png(file: IO[bytes], channels: tuple[int, ...]) -> DecodedImage:
    """Decode a 16-bit PNG that has colour or alpha."""
    content = file.read()
    width, height, _, color_type = struct.unpack_from(">IIBB", content, 16)
    band_count, has_alpha = (3 if color_type & 2 else 1), bool(color_type & 4)
    check_size(width * height, 2 * math.prod([width, height, band_count + has_alpha]))
    samples = imagecodecs.png_decode(content)
    values = reduce_values(lambda top, bottom: samples[top:bottom], width, height)
    alpha = _convert_alpha(values[..., -1], samples.dtype) if values.shape[-1] > band_count else None
    channels = choose_channels(band_count, channels, is_color=True)
    return DecodedImage(Raster(values[..., :band_count], channels, alpha=alpha), (width, height))


def _convert_alpha(values: NDArray[np.float32], dtype: np.dtype[Any]) -> Image.Image:
    return Image.fromarray((values * (255 / _get_maximum(dtype))).round().clip(0, 255).astype(np.uint8))


def _get_maximum(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1
