"""Run a settings file for some seeds, in this process, and print accuracy, bytes and time.

    python benchmarks/accuracy.py benchmarks/quick.toml strategy=moments --seeds 0 1 2

It runs the same apps as `fedproj run -c`, without Flower's start-up.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from fedproj.federation.local_grid import LocalGrid
from fedproj.federation.server.main import serve_run
from fedproj.plugins import BUILT_IN_APP
from fedproj.settings.overrides import parse_assignments, read_settings_file
from fedproj.storage import read_json


def serve_quietly(settings: dict[str, Any]) -> Path:
    """Complete one run without its log, and return its directory."""
    from client_app import app

    with contextlib.redirect_stdout(io.StringIO()):
        return serve_run(LocalGrid(app, int(settings["clients"])), settings)


def run_in_process(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the results of one run."""
    with tempfile.TemporaryDirectory() as out:
        return read_json(serve_quietly({"out": out} | settings) / "results.json")


def main() -> None:
    """Print a line for each seed, and the mean and standard deviation of several."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    sys.path.insert(0, str(BUILT_IN_APP))
    torch.set_num_threads(options.threads)
    name, scores = " ".join([options.file.stem, *options.settings]), []
    for seed in options.seeds:
        start_time = time.process_time()
        results = run_in_process(
            read_settings_file(options.file, parse_assignments(options.settings)) | {"seed": seed}
        )
        scores.append(results["final_accuracy"])
        print(
            f"{name} seed={seed}: final {scores[-1]:.1f}, site mean {results['site_mean_accuracy']:.2f}, "
            f"forgetting {results['forgetting'] or 0:.1f}, up {results['upload_bytes'] / 1e6:.2f} MB, "
            f"down {results['download_bytes'] / 1e6:.2f} MB, {time.process_time() - start_time:.0f} CPU s",
            flush=True,
        )
    if len(scores) > 1:
        print(f"{name}: {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")


if __name__ == "__main__":
    main()
