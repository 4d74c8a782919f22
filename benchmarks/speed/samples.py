"""Seeded image files for timings. Nothing was tuned on them."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10


def draw_image(seed: int, width: int, height: int) -> Image.Image:
    """Return smooth shapes with a sensor's noise, which compress about as a photograph does."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(30, 220, (6, 8, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(shapes) + random.integers(0, 14, (height, width, 1), np.uint8))


def write_image_directory(directory: Path, count: int, width: int = 64, height: int = 48) -> Path:
    """Write distinct JPEG files into class directories. Files that exist are kept."""
    for number in range(count):
        if not (path := directory / f"class-{number % CLASSES}" / f"{number}.jpg").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draw_image(number, width, height).save(path, quality=92)
    return directory
