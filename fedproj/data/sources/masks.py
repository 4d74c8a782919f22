"""Finding the masks and overlays that data sets keep beside their images."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedproj.data.decoding import read_image
from fedproj.data.decoding.raster import Raster, UnreadableImageError
from fedproj.data.options import Preprocessing

_WORDS = (
    r"masks?|overlays?|seg(?:s|mented|mentations?)?|labels?|gts?|ground[ _-]?truths?|annot(?:ated|ations?)?"
    r"|superpixels|contours?|trimaps?"
)
_HAS_WORD = re.compile(rf"(?:^|[^a-z])(?:{_WORDS})(?:$|[^a-z])")
_WORD_PREFIX = re.compile(rf"(?:{_WORDS})[ _.-]")
_WORD_SUFFIX = re.compile(rf"[ _.-]?(?:{_WORDS})(?:[ _.-]?\d+)?$")
_LAST_TOKEN = re.compile(r"[ _.-]+[a-z][a-z0-9]*$")
_IMAGE_AFFIX = re.compile(r"^(?:image|img)[ _.-]|[ _.-](?:image|img|orig(?:inal)?|raw|rgb|sat)$")
_IMAGE_DIRECTORY = re.compile(r"(?:^|[^a-z])(?:images?|imgs?|originals?|raw|rgb)(?:$|[^a-z])")
_PROBE_COUNT, _PROBE_SIDE, _MAX_MASK_LEVELS = 5, 128, 24

type _Pair = tuple[str, str]
"""A possible mask, and the image that it would belong to."""


def find_masks(root: Path, paths: Sequence[str]) -> list[str]:
    """Return the files that are masks or overlays of others.

    A name such as `7_mask.png` beside `7.png` decides by itself. Any other naming pattern counts if its
    files have few grey levels and their images have many, which is probed on a few pairs.
    """
    directories: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        directory, _, name = path.rpartition("/")
        directories[directory][(name.rpartition(".")[0] or name).lower()].append(path)
    patterns: dict[str, list[_Pair]] = defaultdict(list)
    for pattern, pair in (*_pair_by_name(directories), *_pair_by_directory(directories)):
        patterns[pattern].append(pair)
    masks = [mask for mask, _ in patterns.pop("", [])]
    for pairs in patterns.values():
        probed = pairs[:: max(1, len(pairs) // _PROBE_COUNT)][:_PROBE_COUNT]
        votes = [_has_few_levels(root / mask) and not _has_few_levels(root / image) for mask, image in probed]
        if 2 * sum(votes) > len(votes):
            masks += [mask for mask, _ in pairs]
    return masks


def _pair_by_name(directories: dict[str, dict[str, list[str]]]) -> Iterator[tuple[str, _Pair]]:
    """Yield (pattern, pair) within each directory. An empty pattern needs no probe."""
    for stems in directories.values():
        find_image = _build_image_finder(stems)
        for stem, paths in stems.items():
            if len(paths) > 1:  # 001.bmp and 001.png
                yield from ((f"{a[-4:]} of {b[-4:]}".lower(), (a, b)) for a in paths for b in paths if a != b)
            if stem.isdigit():
                continue
            if (base := _strip_mask_word(stem)) != stem and (image := find_image(base)):
                yield from (("", (path, image)) for path in paths)
            elif (token := _LAST_TOKEN.search(stem)) and (images := stems.get(stem[: token.start()])):
                yield from ((token[0], (path, images[0])) for path in paths)


def _pair_by_directory(directories: dict[str, dict[str, list[str]]]) -> Iterator[tuple[str, _Pair]]:
    """Yield (pattern, pair) for directories such as `masks/`, whose files are named after another's."""
    mask_directories = [directory for directory in directories if _HAS_WORD.search(directory.lower())]
    if not mask_directories:
        return
    others = {
        stem: paths
        for d, stems in directories.items()
        if d not in mask_directories
        for stem, paths in stems.items()
    }
    find_image = _build_image_finder(others)
    for directory in mask_directories:
        stems = directories[directory]
        pairs = [
            (path, image)
            for stem, paths in stems.items()
            if (
                image := find_image(stem)
                or find_image(_strip_mask_word(stem))
                or find_image(_LAST_TOKEN.sub("", stem))
            )
            for path in paths
        ]
        if 2 * len(pairs) > len(stems):
            # A class may be called "mask", so its name alone decides only beside a directory of images.
            image = pairs[0][1]
            is_beside_images = _IMAGE_DIRECTORY.search(image.lower().rpartition("/")[0])
            is_below_images = _IMAGE_DIRECTORY.search(directory.lower())
            is_certain = (is_beside_images or "overlay" in directory.lower()) and not is_below_images
            yield from (
                ("" if is_certain else directory, (path, image)) for paths in stems.values() for path in paths
            )


def _build_image_finder(stems: dict[str, list[str]]) -> Callable[[str], str | None]:
    """Return a function from a stem to its image, such as `7.png`, `7_image.png` or `img_7.png`."""
    stripped: dict[str, list[str]] = {}

    def find_image(stem: str) -> str | None:
        if stem not in stems and not stripped:
            stripped.update((_IMAGE_AFFIX.sub("", name), paths) for name, paths in stems.items())
        return next(iter(stems.get(stem) or stripped.get(stem, [])), None)

    return find_image


def _strip_mask_word(stem: str) -> str:
    return stem[prefix.end() :] if (prefix := _WORD_PREFIX.match(stem)) else _WORD_SUFFIX.sub("", stem)


def _has_few_levels(path: Path) -> bool:
    """The second test accepts a binary mask that was saved as JPEG."""
    try:
        content = read_image(path, 8 * _PROBE_SIDE, Preprocessing()).content
    except UnreadableImageError:
        return False
    image = Image.fromarray(content.values[..., 0]) if isinstance(content, Raster) else content.convert("L")
    levels = np.asarray(image.resize((_PROBE_SIDE, _PROBE_SIDE), Image.Resampling.NEAREST))
    is_extreme = np.minimum(levels, 255 - levels) < 16
    return len(np.unique(levels)) <= _MAX_MASK_LEVELS or (
        levels.dtype == np.uint8 and is_extreme.mean() > 0.97
    )
