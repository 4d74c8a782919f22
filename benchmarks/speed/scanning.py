"""Scanning and decoding beside torchvision's ImageFolder, and how their time and memory grow."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
import torch
from torchvision import datasets, transforms

from benchmarks.speed.samples import draw_image, write_image_directory
from benchmarks.speed.timing import FEDPROJ, measure_seconds, time_interleaved
from fedproj.cores import count_usable_cores
from fedproj.data.dataset import Dataset
from fedproj.data.options import Preprocessing, SourceOptions, SplitOptions
from fedproj.data.sources import open_source
from fedproj.data.store import ImageStore

_IMAGE_SIZE, _BATCH_SIZE = 112, 32
_DIRECTORIES = ((20_000, 64, 48), (4_000, 500, 375), (200, 3000, 2000))  # images, width, height
_LIMIT_SIDES = {"jpg": 12_247, "png": 12_247, "tif": 11_180}  # just under the pixel or the byte limit
# A process inherits its parent's peak memory, so a small one starts the command that is measured.
_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def main(options: argparse.Namespace) -> None:
    """Print the ratios, and then the seconds and the peak memory of `fedproj check`."""
    torch.set_num_threads(count_usable_cores())
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{name}/cache"):
        home = Path(name)
        for count, width, height in _DIRECTORIES:
            print(f"{count:,} JPEG files of {width} x {height}: ", end="", flush=True)
            _compare_with_image_folder(
                write_image_directory(home / str(width), count, width, height), options.repeats
            )
        for count in (10_000, 100_000):
            _measure_check(f"{count:,} files", write_image_directory(home / "many", count))
        for suffix in _LIMIT_SIDES:
            _measure_check(f"one {suffix} file at the limit", _write_largest_image(home / suffix, suffix))


def _compare_with_image_folder(root: Path, repeats: int) -> None:
    def scan() -> Dataset:
        return Dataset(open_source(str(root)), SourceOptions(), SplitOptions())

    keys = [row.key for row in scan().manifest.rows]

    def decode() -> None:
        store = ImageStore(open_source(str(root)), _IMAGE_SIZE, Preprocessing())
        store.prefetch_images(keys)
        for start in range(0, len(keys), _BATCH_SIZE):
            store.read_images(keys[start : start + _BATCH_SIZE])

    candidates = {
        "ImageFolder": functools.partial(_read_image_folder, root),
        "scan": lambda: (_clear_cache(), scan()),
        "rescan": scan,
        "decode": decode,
    }
    means = time_interleaved(candidates, repeats)
    print(", ".join(f"{name} {mean:.2f} s" for name, mean in means.items()), end="; ")
    print(f"the rescan takes {means['rescan'] / means['scan']:.1%} of the scan", flush=True)


def _read_image_folder(root: Path) -> None:
    resize = transforms.Resize((_IMAGE_SIZE, _IMAGE_SIZE), transforms.InterpolationMode.BICUBIC)
    images = datasets.ImageFolder(root, transforms.Compose([resize, transforms.PILToTensor()]))
    # Forking is the fastest way for it to start its workers.
    for _ in torch.utils.data.DataLoader(
        images, _BATCH_SIZE, num_workers=count_usable_cores(), multiprocessing_context="fork"
    ):
        pass


def _clear_cache() -> None:
    for entry in Path(os.environ["XDG_CACHE_HOME"], "fedproj").iterdir():
        shutil.rmtree(entry)


def _write_largest_image(root: Path, suffix: str) -> Path:
    write_image_directory(root, 20)
    image, path = (
        draw_image(0, 640, 480).resize((_LIMIT_SIDES[suffix],) * 2),
        root / f"class-0/largest.{suffix}",
    )
    if suffix == "tif":
        tifffile.imwrite(path, np.asarray(image) * np.uint16(16), photometric="rgb")
    else:
        image.save(path, compress_level=1)
    return root


def _measure_check(name: str, root: Path) -> None:
    def check() -> None:
        command = [sys.executable, "-c", _PEAK_MEMORY, FEDPROJ, "check", str(root)]
        peaks.append(int(subprocess.run(command, cwd=root.parent, capture_output=True, check=True).stdout))

    peaks: list[int] = []
    _clear_cache()
    first, second = measure_seconds(check), measure_seconds(check)
    print(
        f"fedproj check on {name}: {first:.1f} s, {second:.1f} s again, {max(peaks) * 1024 / 1e6:.0f} MB",
        flush=True,
    )
