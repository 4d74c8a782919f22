"""Decoded images, kept for as long as a process serves one run.

A photograph takes many times longer to decode than to learn from. The pixels go into an unnamed temporary
file, which the system keeps in memory while it can and removes however the process ends.
"""

import contextlib
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedproj.data.changes import MISSING, MODIFIED, DataChangedError, read_file_state
from fedproj.data.decoding import ImageInput, decode_image
from fedproj.data.decoding.raster import UnreadableImageError
from fedproj.data.options import Preprocessing
from fedproj.data.parallel import count_worker_threads, map_in_processes, map_in_threads
from fedproj.data.site_manifest import FileState
from fedproj.data.sources import Source

MAX_STORED_BYTES = 16 * 2**30
_MAX_SHARE_OF_FREE_SPACE = 1 / 4


class ImageStore:
    """Decodes each image once. It evicts nothing, since epochs would cycle through any smaller cache."""

    def __init__(self, source: Source, size: int, preprocessing: Preprocessing) -> None:
        self.expected: dict[str, FileState] = {}
        """The recorded state of each image. Reading one that differs raises `DataChangedError`."""
        self._source, self._size, self._preprocessing = source, size, preprocessing
        self._decode = functools.partial(_decode_or_return_none, size=size, preprocessing=preprocessing)
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[str, int] = {}
        self._image_bytes = 3 * size**2
        disk = os.fstatvfs(self._file.fileno())
        max_bytes = min(MAX_STORED_BYTES, _MAX_SHARE_OF_FREE_SPACE * disk.f_bavail * disk.f_frsize)
        self._capacity = int(max_bytes // self._image_bytes)

    def prefetch_images(self, keys: Sequence[str]) -> None:
        """Decode the images that fit, on all of this process's cores."""
        if (worker_count := count_worker_threads()) > 1:
            missing = [key for key in keys if key not in self._offsets][: self._capacity - len(self._offsets)]
            decoded = map_in_processes(
                self._decode, map(self._source.open_image, missing), len(missing), worker_count
            )
            with contextlib.closing(decoded):
                for key, pixels in zip(missing, decoded, strict=True):
                    self._add_image(key, pixels)

    def read_images(self, keys: Sequence[str]) -> NDArray[np.uint8]:
        """Return the images (B, size, size, 3)."""
        batch = np.empty((len(keys), self._size, self._size, 3), np.uint8)
        map_in_threads(lambda index: self._read_image(keys[index], batch[index]), range(len(keys)))
        return batch

    def _read_image(self, key: str, output: NDArray[np.uint8]) -> None:
        if (offset := self._offsets.get(key)) is None:
            output[...] = self._add_image(key, self._decode(self._source.open_image(key)))
        else:
            os.preadv(self._file.fileno(), [output.data], offset)

    def _add_image(self, key: str, pixels: NDArray[np.uint8] | None) -> NDArray[np.uint8]:
        if pixels is None or self._is_modified(key):
            raise DataChangedError.from_changes({key: MISSING if pixels is None else MODIFIED})
        with self._lock, contextlib.suppress(OSError):  # without space, the image is decoded again
            offset = len(self._offsets) * self._image_bytes
            has_space = key not in self._offsets and len(self._offsets) < self._capacity
            if has_space and os.pwrite(self._file.fileno(), pixels.data, offset) == self._image_bytes:
                self._offsets[key] = offset
        return pixels

    def _is_modified(self, key: str) -> bool:
        if (expected := self.expected.get(key)) is None:
            return False
        state = read_file_state(self._source, key, expected, self._preprocessing.channels)
        return state is None or state.digest != expected.digest


def _decode_or_return_none(
    image: ImageInput, size: int, preprocessing: Preprocessing
) -> NDArray[np.uint8] | None:
    try:
        return decode_image(image, size, preprocessing)
    except UnreadableImageError:
        return None
