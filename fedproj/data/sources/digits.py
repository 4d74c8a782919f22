"""The embedded default: 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI)."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fedproj.data.options import SourceOptions
from fedproj.data.sources import Entry, Listing, Source


class DigitsSource(Source):
    """scikit-learn's copy of the digits. A key is a row number."""

    identity, can_grow = "digits", False

    def __init__(self) -> None:
        self._digits = load_digits()

    def list_entries(self, options: SourceOptions) -> Listing:
        return Listing([Entry(str(row), str(label)) for row, label in enumerate(self._digits.target)])

    def open_image(self, key: str) -> Image.Image:
        return Image.fromarray((self._digits.images[int(key)] * 255 / 16).round().astype(np.uint8))
