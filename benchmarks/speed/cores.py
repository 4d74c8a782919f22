"""How much of a quick run, after its start-up, goes to the model's arithmetic."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed.timing import FEDPROJ, QUICK, collect_timed_lines
from fedproj.cores import count_usable_cores
from fedproj.runtime.app_directory import write_app

_TICK = 0.001


def main(options: argparse.Namespace) -> None:
    """Run an app whose two halves import the stopwatch, and lay their logs over each other."""
    data, cores = options.data.resolve(), count_usable_cores()
    paths = [f"dataset={data / 'cifar40'}", f"class-order={data / 'cifar40-order.txt'}"]
    for strategy in ("tppr", "moments"):
        with tempfile.TemporaryDirectory() as name:
            app, logs = _write_instrumented_app(Path(name, "app")), Path(name, "logs")
            logs.mkdir()
            command = [FEDPROJ, "run", "-c", str(QUICK), f"strategy={strategy}", *paths]
            lines = collect_timed_lines(command, cwd=app, env=os.environ | {"STOPWATCH": str(logs)})
            spans = np.concatenate([np.loadtxt(log, ndmin=2) for log in logs.iterdir()])
        # Start-up ends with the first arithmetic, once the sites have been greeted.
        start = spans[:, 0].min()
        busy = np.zeros(round((spans[:, 1].max() - start) / _TICK))
        for start_time, end_time, threads in spans:
            busy[round((start_time - start) / _TICK) : round((end_time - start) / _TICK)] += threads
        print(
            f"{strategy}: {start - lines[0][0]:.1f} s of start-up, then {len(busy) * _TICK:.1f} s. "
            f"No process is in arithmetic for {(busy == 0).mean():.1%} of that; "
            f"arithmetic has {np.minimum(busy, cores).mean() / cores:.1%} of the {cores} cores",
            flush=True,
        )


def _write_instrumented_app(directory: Path) -> Path:
    write_app(directory)
    shutil.copyfile(Path(__file__).with_name("stopwatch.py"), directory / "clients" / "_stopwatch.py")
    for package in ("clients", "strategies"):
        (directory / package / "__init__.py").write_text("import clients._stopwatch\n")
    return directory
