"""A picture of some images of each class, preprocessed as the model is given them."""

import numpy as np
from PIL import Image, ImageDraw

from fedproj.data.dataset import Dataset
from fedproj.data.decoding import decode_image
from fedproj.data.manifest import group_by_class
from fedproj.data.names import get_natural_sort_key
from fedproj.data.options import Preprocessing
from fedproj.data.parallel import map_in_threads

MAX_CLASS_COUNT, IMAGES_PER_CLASS = 50, 8
_MAX_TILE_SIDE, _CAPTION_HEIGHT, _MARGIN, _FONT_SIZE = 224, 22, 4, 14


def render_contact_sheet(dataset: Dataset, image_size: int, preprocessing: Preprocessing) -> Image.Image:
    """Return one captioned row for each of the first classes, with images spread evenly over the class."""
    classes = group_by_class(dataset.manifest.rows)
    shown, side = sorted(classes, key=get_natural_sort_key)[:MAX_CLASS_COUNT], min(image_size, _MAX_TILE_SIDE)
    row_height = _CAPTION_HEIGHT + side
    sheet = Image.new(
        "RGB", (IMAGES_PER_CLASS * (side + _MARGIN) + _MARGIN, len(shown) * row_height + _MARGIN), "lavender"
    )
    for row_index, name in enumerate(shown):
        rows, top = classes[name], row_index * row_height
        caption = f"{rows[0].label} ({len(rows):,})".encode(errors="replace").decode()
        ImageDraw.Draw(sheet).text((_MARGIN, top + _MARGIN), caption, "black", font_size=_FONT_SIZE)
        indices = np.unique(np.linspace(0, len(rows) - 1, IMAGES_PER_CLASS).round().astype(int))
        images = [dataset.source.open_image(rows[index].key) for index in indices]
        for column, pixels in enumerate(
            map_in_threads(lambda image: decode_image(image, side, preprocessing), images)
        ):
            sheet.paste(Image.fromarray(pixels), (_MARGIN + column * (side + _MARGIN), top + _CAPTION_HEIGHT))
    return sheet
