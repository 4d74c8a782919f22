"""Measure how many distinct images are taken for copies, and how many true copies are found.

    python benchmarks/duplicates.py digits glyphs office-caltech10/dslr

The first figure is an upper bound on false merges, since a data set may hold true copies.
"""

import io
import random
import sys
from collections.abc import Callable

from PIL import Image

from fedproj.data.dataset import Dataset
from fedproj.data.duplicates import find_copies
from fedproj.data.inspection import inspect_image
from fedproj.data.options import SourceOptions, SplitOptions
from fedproj.data.sources import open_source
from fedproj.settings import Settings

_COPY_COUNT, _MAX_IMAGE_COUNT = 200, 5000


def _encode_jpeg(image: Image.Image, quality: int) -> io.BytesIO:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file


def _scale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)))


_COPIERS: dict[str, Callable[[Image.Image], Image.Image | io.BytesIO]] = {
    "JPEG 75": lambda image: _encode_jpeg(image, 75),
    "JPEG 40": lambda image: _encode_jpeg(image, 40),
    "doubled": lambda image: _scale_image(image, 2),
    "halved": lambda image: _scale_image(image, 0.5),
    "three quarters, JPEG 75": lambda image: _encode_jpeg(_scale_image(image, 0.75), 75),
}


def main(name: str) -> None:
    """Print the merges in a data set, and the share of each kind of copy that is found among its images."""
    source = open_source(Settings.resolved({"dataset": name}, {}).dataset)
    dataset = Dataset(source, SourceOptions(), SplitOptions())
    rows = list({row.info.digest: row for row in dataset.manifest.rows}.values())
    merged_count = len(rows) - len({row.copy_id for row in rows})
    print(
        f"{name}: {len(dataset.manifest.rows):,} images, {len(dataset.manifest.rows) - len(rows)} exact "
        f"copies, {merged_count} merged"
    )
    images = [
        source.open_image(row.key) for row in random.Random(0).sample(rows, min(len(rows), _MAX_IMAGE_COUNT))
    ]
    originals = [inspect_image(image, ()) for image in images]
    pictures = [
        (each if isinstance(each, Image.Image) else Image.open(each)).convert("RGB")
        for each in images[:_COPY_COUNT]
    ]
    for kind, copy_image in _COPIERS.items():
        infos, thumbnails = zip(
            *originals, *(inspect_image(copy_image(each), ()) for each in pictures), strict=True
        )
        pairs = set(find_copies(infos, thumbnails.__getitem__))
        found_count = sum((index, len(originals) + index) in pairs for index in range(len(pictures)))
        print(f"  {kind}: {found_count / len(pictures):.1%} found", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        main(argument)
