"""Clocks."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FEDPROJ = str(Path(sys.executable).with_name("fedproj"))
QUICK = Path(__file__).resolve().parents[1] / "quick.toml"


def measure_seconds(function: Callable[[], Any]) -> float:
    """Time one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_interleaved(candidates: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Let the rivals take turns, and return each one's mean. First calls count, and so any compiling."""
    turns = [[measure_seconds(function) for function in candidates.values()] for _ in range(repeats)]
    return dict(zip(candidates, map(statistics.fmean, zip(*turns, strict=True)), strict=True))


def collect_timed_lines(command: list[str], **options: Any) -> list[tuple[float, str]]:
    """Run a command to its successful end, and return its lines with the times at which they came."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        lines = [(time.time(), line.rstrip()) for line in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return lines
