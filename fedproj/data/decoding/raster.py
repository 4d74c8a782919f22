"""Decoded images before they are scaled to 8 bits, and the limits on their size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedproj.errors import FedprojError

MAX_PIXELS = 150_000_000
MAX_DECODED_BYTES = 750_000_000
_MAX_UNREDUCED_PIXELS, _REDUCED_PIXELS, _STRIP_PIXELS = 16_000_000, 2_000_000, 500_000
_BRIGHT_LEVEL = 200
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(FedprojError):
    """An image cannot be used. The message gives the cause and never the file's name."""


class ChannelSelectionError(UnreadableImageError):
    """An image can be used only with another value of the `channels` setting."""


@dataclass(frozen=True)
class Raster:
    """Sample values (H, W, bands), of which `channels` selects at most three."""

    values: NDArray[np.float32]
    channels: tuple[int, ...]
    fixed_range: tuple[float, float] | None = None
    """The values shown as black and white if the file defines them, as 8-bit files do."""
    is_inverted: bool = False
    alpha: Image.Image | None = None
    orientation: int = 1

    def select_bands(self) -> NDArray[np.float32]:
        """Return the selected bands (H, W, 1 to 3)."""
        return self.values[..., list(self.channels)]


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image or a raster, with the file's (width, height) and DICOM's PatientID."""

    content: Image.Image | Raster
    size: tuple[int, int]
    patient_id: str = ""


def check_size(pixel_count: int, byte_count: int = 0) -> None:
    """Refuse an image by its header, before it is decoded."""
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
    if byte_count > MAX_DECODED_BYTES:
        raise UnreadableImageError(f"decoding it takes more than the limit of {MAX_DECODED_BYTES:,} bytes")


def choose_channels(
    band_count: int, channels: tuple[int, ...], *, is_color: bool, unit: str = "bands"
) -> tuple[int, ...]:
    """Return the bands to show. Without `channels`, only grey and colour images have an obvious choice."""
    if band_count == 1:
        return (0,)
    if not channels and is_color:
        return (0, 1, 2)
    if not channels or max(channels) >= band_count:
        raise ChannelSelectionError(
            f"it has {band_count} {unit}: set channels to at most three indices from 0 to "
            f"{band_count - 1}, such as channels={'0,1,2' if band_count > 2 else '0'}"
        )
    return channels


def plan_strips(width: int, height: int) -> tuple[int, list[tuple[int, int]]]:
    """Return the factor by which a large image is reduced, and the (top, bottom) rows of its strips."""
    if width * height <= _MAX_UNREDUCED_PIXELS:
        return 1, [(0, height)]
    factor = math.isqrt(width * height // _REDUCED_PIXELS)
    step = factor * max(1, _STRIP_PIXELS // (factor * width))
    return factor, [(top, min(top + step, height)) for top in range(0, height, step)]


def reduce_values(
    read_rows: Callable[[int, int], NDArray[Any]], width: int, height: int
) -> NDArray[np.float32]:
    """Return float32 values (H, W, bands). A large image is averaged strip by strip, to bound memory."""
    factor, strips = plan_strips(width, height)
    reduced = []
    for top, bottom in strips:
        rows = np.atleast_3d(read_rows(top, bottom))
        values = rows.astype(np.float32)
        for axis in (0, 1) if factor > 1 else ():
            starts = np.arange(0, values.shape[axis], factor)
            lengths = np.diff(starts, append=values.shape[axis]).astype(np.float32)
            values = np.add.reduceat(values, starts, axis) / np.expand_dims(lengths, (1 - axis, 2))
        reduced.append(values.round() if factor > 1 and rows.dtype.kind in "iu" else values)
    return np.concatenate(reduced)


def render_image(
    decoded: DecodedImage, intensity_range: tuple[float, float] | None, version: int = 2
) -> Image.Image:
    """Return an upright 8-bit RGB image."""
    raster = decoded.content
    if isinstance(raster, Image.Image):
        return raster
    values = raster.select_bands()
    black, white = raster.fixed_range or intensity_range or _get_own_range(values, version)
    values = (np.nan_to_num(values, nan=black, posinf=black, neginf=black) - black) * (255 / (white - black))
    levels = values.round().clip(0, 255).astype(np.uint8)
    if raster.is_inverted:
        levels = 255 - levels
    image = merge_bands([Image.fromarray(band) for band in np.moveaxis(levels, -1, 0)])
    return apply_orientation(remove_transparency(image, raster.alpha), raster.orientation)


def merge_bands(bands: list[Image.Image]) -> Image.Image:
    """Show one band as grey, and two or three as red, green and blue."""
    if len(bands) == 1:
        return bands[0].convert("RGB")
    return Image.merge("RGB", [*bands, Image.new("L", bands[0].size)][:3])


def remove_transparency(
    image: Image.Image, alpha: Image.Image | None, *, always_white: bool = False
) -> Image.Image:
    """Composite on white, or on black if the visible content is so bright that white would hide it."""
    if alpha is None or alpha.getextrema() == (255, 255):
        return image
    opacity = np.asarray(alpha, np.float32)
    is_bright = (np.asarray(image.convert("L")) * opacity).sum() > _BRIGHT_LEVEL * opacity.sum()
    background = "black" if is_bright and not always_white else "white"
    return Image.composite(image, Image.new("RGB", image.size, background), alpha)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Apply the value of an EXIF or TIFF orientation tag."""
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def _get_own_range(values: NDArray[np.float32], version: int) -> tuple[float, float]:
    """Scale one image by itself, for a model that was trained on no high-bit-depth image.

    White is 1 for floats up to 1, the maximum for other floats, and for integers the top of the smallest
    even bit depth that holds all values. Version 1 treats floats above 1 as integers.
    """
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    black = min(float(finite.min()), 0)
    if (span := float(finite.max()) - black) <= 1:
        return black, black + 1
    if version > 1 and (finite != finite.round()).any():
        return black, black + span
    bits = max(8, int(span).bit_length())
    return black, black + 2 ** (bits + bits % 2) - 1
