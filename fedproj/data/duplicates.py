"""Finding re-encoded and resized copies of an image, without merging images that only look alike.

A k-d tree over the 4 x 4 signatures proposes pairs. A pair is accepted if its thumbnails differ little
and their gradients correlate. Gradients saturate at a few grey levels, so that texture and sensor noise,
which a copy shares and a similar image does not, weigh as much as strong edges.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from fedproj.data.inspection import SIGNATURE_SIDE, THUMBNAIL_SIDE, ImageInfo

_NEIGHBOR_COUNT, _BATCH_SIZE = 6, 256
_MAX_BRIGHTNESS_RMS, _MAX_COLOR_RMS, _GRADIENT_SCALE = 4, 7, 4  # in grey levels


class _Thresholds(NamedTuple):
    min_correlation: float
    max_relative_rms: float
    """The RMS difference, as a share of the standard deviation of the pixels."""


# By (is either image small, do their sizes differ). Small images are compared at half the resolution.
_THRESHOLDS = {
    (False, False): _Thresholds(0.87, 0.08),
    (False, True): _Thresholds(0.87, 0.20),
    (True, False): _Thresholds(0.84, 0.15),
    (True, True): _Thresholds(0.80, 0.28),
}


def find_copies(
    infos: Sequence[ImageInfo], read_thumbnail: Callable[[int], bytes]
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of copies among images whose digests all differ."""
    signatures = np.frombuffer(b"".join(info.signature for info in infos), np.uint8).reshape(
        len(infos), SIGNATURE_SIDE**2, 3
    )
    tree = KDTree(signatures.mean(axis=2))
    radius = _MAX_BRIGHTNESS_RMS * SIGNATURE_SIDE
    sides = np.array([info.short_side for info in infos])
    for start in range(0, len(infos), _BATCH_SIZE):
        points = tree.data[start : start + _BATCH_SIZE]
        neighbors = tree.query(points, _NEIGHBOR_COUNT + 1, eps=1, distance_upper_bound=radius)[1]
        first, second = np.nonzero(neighbors < len(infos))
        pairs = np.unique(np.sort([first + start, neighbors[first, second]], axis=0), axis=1)
        difference = np.subtract(*signatures[pairs].astype(np.float32))
        pairs = pairs[:, (_compute_rms(difference) <= _MAX_COLOR_RMS) & (pairs[0] != pairs[1])]
        if pairs.size:
            thumbnails = np.frombuffer(b"".join(map(read_thumbnail, pairs.ravel().tolist())), np.uint8)
            is_copy = _compare_thumbnails(
                thumbnails.reshape(2, -1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32), sides[pairs]
            )
            yield from map(tuple, pairs[:, is_copy].T.tolist())


def _compare_thumbnails(thumbnails: NDArray[np.float32], sides: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which pairs of thumbnails (2, N, S, S) with short sides (2, N) are copies."""
    is_copy = np.zeros(sides.shape[1], bool)
    for (is_small, is_resized), thresholds in _THRESHOLDS.items():
        rows = ((sides.min(axis=0) < 2 * THUMBNAIL_SIDE) == is_small) & ((sides[0] != sides[1]) == is_resized)
        pixels = thumbnails[:, rows]
        if is_small:
            pixels = (pixels[..., ::2] + pixels[..., 1::2]) / 2
            pixels = (pixels[..., ::2, :] + pixels[..., 1::2, :]) / 2
        relative_rms = _compute_rms(pixels[0] - pixels[1]) / (pixels.std(axis=(2, 3)).max(axis=0) + 1)
        gradients = [np.diff(pixels, axis=2), np.diff(pixels, axis=3).swapaxes(2, 3)]
        first, second = np.tanh(np.concatenate(gradients, axis=2) / _GRADIENT_SCALE)
        correlation = (first * second).mean(axis=(1, 2)) / (_compute_rms(first) * _compute_rms(second) + 1e-9)
        is_copy[rows] = (correlation >= thresholds.min_correlation) & (
            relative_rms <= thresholds.max_relative_rms
        )
    return is_copy


def _compute_rms(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(np.square(values).mean(axis=(1, 2)))
