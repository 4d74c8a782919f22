"""The other features, each on a small and a large input."""

import argparse
import contextlib
import io
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import client_app
from benchmarks.speed import synthetic_site
from benchmarks.speed.samples import write_image_directory
from benchmarks.speed.timing import FEDPROJ, measure_seconds
from fedproj.federation.local_grid import LocalGrid
from fedproj.federation.server.main import serve_run
from fedproj.methods.synthesis import SynthesisConfig, Synthesizer
from fedproj.model.backbone import load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.model.heads import ANCHOR_WIDTH
from fedproj.privacy import masking
from fedproj.settings import Settings
from fedproj.storage import read_json, write_json
from fedproj.tensors import create_generator

_SIZE = 112


def main(options: argparse.Namespace) -> None:
    """Print a line for each feature and size."""
    torch.set_num_threads(options.threads)
    _print_timing("fedproj --help", _create_command("--help"))
    _print_timing("a refused setting", _create_command("run", "rounds=-1", status=1))
    for classes in (4, 40):
        _time_synthesis(classes)
    for sites, numbers in ((3, 100_000), (100, 5_000_000)):
        _time_secure_sum(sites, numbers)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for count in (100, 10_000):
            run = _time_evaluation_and_resume(
                write_image_directory(home / f"data-{count}", count), home / f"run-{count}"
            )
        for count in (10, 10_000):
            directory = write_image_directory(home / f"predict-{count}", count, 320, 240)
            _print_timing(f"fedproj predict on {count:,} images", _create_command("predict", run, directory))
        for count in (1, 50):
            copies = [_copy_run(run, number) for number in range(count)]
            _print_timing(
                f"fedproj report on {count} runs",
                _create_command("report", *copies, "-o", home / "page.html"),
            )


def _print_timing(name: str, function: Callable[[], Any], count: int = 1) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        taken = measure_seconds(function) / count
    print(f"{name}: {taken:.2f} s" if taken >= 0.1 else f"{name}: {1000 * taken:.2f} ms", flush=True)


def _create_command(*words: object, status: int = 0) -> Callable[[], None]:
    def run() -> None:
        done = subprocess.run([FEDPROJ, *map(str, words)], capture_output=True, check=False)
        if done.returncode != status:
            raise RuntimeError(done.stderr.decode())

    return run


def _time_synthesis(classes: int) -> None:
    settings = Settings()
    backbone = load_backbone(settings.backbone, _SIZE, choose_hardware("cpu"))
    teacher = synthetic_site.create_random_weights(backbone, settings)
    teacher["head.weight"] = teacher["head.weight"][:classes]
    anchors = torch.randn(classes, ANCHOR_WIDTH)
    synthesizer = Synthesizer(
        backbone, settings, SynthesisConfig(), teacher, teacher, anchors, create_generator(0)
    )
    _print_timing(f"synthesis for {classes} classes", synthesizer.synthesize_images)


def _time_secure_sum(sites: int, numbers: int) -> None:
    names, sums = [str(number) for number in range(sites)], {"sums": torch.randn(numbers)}
    peers = {
        peer: masking.derive_public_key(masking.create_secret())
        for peer in masking.list_neighbours(names, "0")
    }

    def mask() -> None:
        masker, seed = masking.Masker("0", masking.create_secret(), peers, "nonce"), masking.create_secret()
        masker.mask_tensors(sums, sites, seed)

    _print_timing(f"a site's part in a secure sum of {numbers:,} numbers over {sites} sites", mask)


def _time_evaluation_and_resume(data: Path, out: Path) -> Path:
    """Time a run that only evaluates, and then the same command on its unfinished copy."""
    settings = {"strategy": "fedvpt-deep", "rounds": 0, "tasks": 2, "test-share": 0.9}

    def run() -> None:
        serve_run(LocalGrid(client_app.app, 3), settings | {"dataset": str(data), "out": str(out)})

    _print_timing(f"a run on {data.name} that only lists and evaluates", run)
    write_json(out / "results.json", read_json(out / "results.json") | {"status": "running"})
    _print_timing(f"resuming on {data.name}, with nothing left to learn", run)
    return out


def _copy_run(run: Path, number: int) -> Path:
    """Copy a run as one of five seeds of some setting."""
    copy = Path(shutil.copytree(run, run.with_name(f"copy-{number}"), dirs_exist_ok=True))
    results = read_json(copy / "results.json")
    results["settings"] |= {"seed": number % 5, "lr": 1 + number // 5}
    write_json(copy / "results.json", results)
    return copy
