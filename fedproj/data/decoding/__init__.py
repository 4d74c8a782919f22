"""From an image file to the square of RGB bytes that a backbone is given."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedproj.data.decoding import pillow_formats
from fedproj.data.decoding.raster import (
    MAX_PIXELS,
    DecodedImage,
    UnreadableImageError,
    render_image,
)
from fedproj.data.options import Preprocessing
from fedproj.errors import get_first_line

type ImageInput = str | Path | IO[bytes] | Image.Image

HEADER_LENGTH = 132
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG", b"\xff\xd8\xff"
_PADDING_COLOR = (128, 128, 128)


def decode_image(source: ImageInput, size: int, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return the picture that a viewer shows, fitted to (size, size, 3)."""
    decoded = read_image(source, 2 * size if preprocessing.version == 1 else size, preprocessing)
    image, square = render_image(decoded, preprocessing.intensity_range, preprocessing.version), (size, size)
    if preprocessing.resize == "crop":
        return np.array(ImageOps.fit(image, square, Image.Resampling.BICUBIC))
    if preprocessing.resize == "stretch":
        return np.array(image.resize(square, Image.Resampling.BICUBIC, reducing_gap=3))
    width, height = (max(1, round(size * side / max(image.size))) for side in image.size)
    padded = Image.new("RGB", square, _PADDING_COLOR)
    resized = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    padded.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.array(padded)


def read_image(source: ImageInput, min_side: int, preprocessing: Preprocessing) -> DecodedImage:
    """Decode a file by its content. A JPEG may be decoded at a fraction of its size, down to `min_side`."""
    with _convert_decoder_errors():
        if isinstance(source, Image.Image):
            return pillow_formats.convert_image(source, source.size, preprocessing)
        if isinstance(source, str | Path):
            with open(source, "rb") as file:  # noqa: PTH123
                return _read_file(file, min_side, preprocessing)
        return _read_file(source, min_side, preprocessing)


def has_image_signature(header: bytes) -> bool:
    """Recognise DICOM, TIFF, PNG and JPEG by a file's first `HEADER_LENGTH` bytes."""
    return _is_dicom(header) or header.startswith((*_TIFF_SIGNATURES, _PNG_SIGNATURE, _JPEG_SIGNATURE))


def _is_dicom(header: bytes) -> bool:
    """The second test matches files without a preamble, which start with an element of group 8."""
    return header[128:] == b"DICM" or (header[:2] == b"\x08\0" and header[3:4] == b"\0")


def _read_file(file: IO[bytes], min_side: int, preprocessing: Preprocessing) -> DecodedImage:
    file.seek(0)
    header = file.read(HEADER_LENGTH)
    file.seek(0)
    # Each reader imports its library, which a data set without that format does not need.
    if _is_dicom(header):
        from fedproj.data.decoding.dicom import read_dicom

        return read_dicom(file, preprocessing)
    if preprocessing.version > 1:
        if header.startswith(_TIFF_SIGNATURES):
            from fedproj.data.decoding.high_bit_depth import read_tiff

            if decoded := read_tiff(file, preprocessing.channels):
                return decoded
            file.seek(0)
        elif header.startswith(_PNG_SIGNATURE) and header[24:25] == b"\x10" and header[25:26] != b"\0":
            from fedproj.data.decoding.high_bit_depth import read_color_png

            return read_color_png(file, preprocessing.channels)
    return pillow_formats.read_file(file, header, min_side, preprocessing)


@contextlib.contextmanager
def _convert_decoder_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError("empty, or not in a known image format") from error
    except Exception as error:  # each decoder raises its own exception types
        raise UnreadableImageError(getattr(error, "strerror", None) or get_first_line(error)) from error
