"""Every strategy for two tasks of two rounds, in one process, on a small and a large directory."""

import argparse
import functools
import tempfile
from pathlib import Path

import torch

from benchmarks.accuracy import run_in_process
from benchmarks.speed.samples import write_image_directory
from benchmarks.speed.timing import measure_seconds
from fedproj.plugins import BUILT_IN_APP, list_plugins

_SIZES = (40, 400)


def main(options: argparse.Namespace) -> None:
    """Print the seconds for each."""
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as name:
        directories = [write_image_directory(Path(name, str(size)), size, 320, 240) for size in _SIZES]
        function = [{"dataset": str(each), "clients": 3, "tasks": 2, "rounds": 2} for each in directories]
        run_in_process(function[0] | {"rounds": 0})  # the imports and the backbone are loaded once for all
        for strategy in list_plugins([BUILT_IN_APP / "strategies"]):
            times = [
                measure_seconds(functools.partial(run_in_process, each | {"strategy": strategy}))
                for each in function
            ]
            print(f"{strategy}:", *(f"{t:.1f} s for {n} images;" for t, n in zip(times, _SIZES, strict=True)))
