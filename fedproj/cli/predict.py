"""`fedproj predict`: a label for each image, as CSV."""

import dataclasses
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import fedproj
from fedproj.data.locate import is_archive
from fedproj.data.sources.directory import DirectorySource
from fedproj.errors import FedprojError
from fedproj.events import escape_text
from fedproj.imports import accelerate_imports
from fedproj.results.spreadsheet import format_csv_line, is_formula
from fedproj.settings import Settings

if TYPE_CHECKING:
    from fedproj.model.saved import Classifier, Prediction

_CHUNK_SIZE, _MAX_WORKERS = 64, 8


def print_predictions(
    run: Path,
    inputs: Sequence[Path],
    site: str | None,
    device: str,
    backbone: Path | None,
    settings: Settings,
) -> int:
    """Print path, label and confidence. Name each image that cannot be read, and then return 1."""
    images = [image for each in inputs for image in _list_images(each, settings)]
    with accelerate_imports():
        model = fedproj.load(run, site, device=device, backbone=backbone)
    if channels := settings.get_channels():
        model.preprocessing = dataclasses.replace(model.preprocessing, channels=channels)
    _print_row("path", "label", "confidence")
    status = 0
    for (path, _), outcome in zip(
        images, _predict_in_threads(model, [file for _, file in images]), strict=True
    ):
        if isinstance(outcome, FedprojError):
            print(escape_text(f"Unreadable: {path}: {outcome}"), file=sys.stderr)
            status = 1
        else:
            # "./" keeps a name from being a formula and, unlike an apostrophe, leaves a true path.
            _print_row(f"./{path}" if is_formula(path) else path, outcome.label, f"{outcome.confidence:.4f}")
    return status


def _predict_in_threads(model: "Classifier", paths: list[str]) -> Iterator["Prediction | FedprojError"]:
    """On a CPU, cores do more with a batch each than with a share of every small product."""
    import torch

    chunks, threads = (
        [paths[start : start + _CHUNK_SIZE] for start in range(0, len(paths), _CHUNK_SIZE)],
        torch.get_num_threads(),
    )
    workers = min(len(chunks), threads, _MAX_WORKERS) if model.backbone.device.type == "cpu" else 1
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    try:
        yield from itertools.chain.from_iterable(pool.map(lambda chunk: [*model.predict(chunk)], chunks))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _list_images(given: Path, settings: Settings) -> list[tuple[str, str]]:
    """Return each image's path as it is printed, and its file, which for an archive is in the cache."""
    if not (given.is_dir() or is_archive(given)):
        return [(str(given), str(given))]
    source = DirectorySource(given.resolve())
    files = source.list_images(settings.get_source_options())
    if not files.images:
        raise FedprojError(f"there are no images in {given.resolve()}")
    if counts := Counter(files.skipped.values()) + Counter({"not an image": len(files.tables)}):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
        print(escape_text(f"Skipped in {given}: {reasons}"), file=sys.stderr)
    return [(f"{given}/{key}".removeprefix("./"), source.open_image(key)) for key in files.images]


def _print_row(*cells: str) -> None:
    sys.stdout.buffer.write(os.fsencode(format_csv_line(cells)))  # a name comes out as the bytes that it is
    sys.stdout.buffer.flush()
