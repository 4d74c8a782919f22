"""What one decoding pass records about an image: its identity, intensities and thumbnail."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedproj.data.decoding import ImageInput, read_image
from fedproj.data.decoding.raster import Raster, render_image
from fedproj.data.options import Preprocessing

THUMBNAIL_SIDE, SIGNATURE_SIDE = 32, 4
_INTENSITY_QUANTILES = (0.001, 0.999)  # a few defective pixels must not set the scale
_MAX_SAMPLED_SIDE = 256


class ImageInfo(NamedTuple):
    """The facts about an image that do not depend on `image-size`, `resize` or `intensity-range`."""

    digest: str
    """A hash of the decoded pixels, which a move or a metadata edit does not change."""
    short_side: int
    signature: bytes
    """The mean RGB values of a 4 x 4 grid."""
    low: float | None = None
    high: float | None = None
    """The range of the values, if the file does not define black and white itself."""
    patient: str = ""
    """A hash of DICOM's PatientID."""


def inspect_image(source: ImageInput, channels: tuple[int, ...]) -> tuple[ImageInfo, bytes]:
    """Return an image's facts and its grey thumbnail of `THUMBNAIL_SIDE` pixels a side."""
    decoded = read_image(source, 4 * THUMBNAIL_SIDE, Preprocessing(channels=channels))
    content, low, high, own_range = decoded.content, None, None, None
    if isinstance(content, Raster) and not content.fixed_range:
        step = 1 + min(content.values.shape[:2]) // _MAX_SAMPLED_SIDE
        sampled = content.select_bands()[::step, ::step]
        if (finite := sampled[np.isfinite(sampled)]).size:
            low, high = map(float, np.quantile(finite, _INTENSITY_QUANTILES, method="nearest"))
            if high == low:  # a sparse image
                low, high = float(finite.min()), float(finite.max())
            own_range = (low, high) if high > low else None
    image = render_image(decoded, own_range)
    pixels = content.values.tobytes() if isinstance(content, Raster) else image.tobytes()
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    info = ImageInfo(
        digest=compute_digest(repr(decoded.size).encode() + pixels),
        short_side=min(decoded.size),
        signature=thumbnail.reduce(THUMBNAIL_SIDE // SIGNATURE_SIDE).tobytes(),
        low=low,
        high=high,
        patient=decoded.patient_id and compute_digest(decoded.patient_id),
    )
    return info, thumbnail.convert("L").tobytes()


def compute_digest(content: bytes | str) -> str:
    """Return 80 bits of a SHA-256 hash, in hexadecimal."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:20]
