"""Whole commands on the quick benchmark, start-up included, beside a peer's if one is given."""

import argparse
import functools
import subprocess
import tempfile
from pathlib import Path

from benchmarks.speed.timing import FEDPROJ, QUICK, collect_timed_lines, time_interleaved

_RUNS = ("strategy=moments rounds=1", "strategy=moments", "strategy=fedvpt-deep", "strategy=tppr")


def main(options: argparse.Namespace) -> None:
    """Print each run's wall time, and its share of the peer's."""
    candidates = {name: functools.partial(_run_fedproj, name, options.data) for name in _RUNS}
    if options.peer:
        candidates["peer"] = functools.partial(_run_peer, options.peer)
    means = time_interleaved(candidates, options.repeats)
    for name, mean in means.items():
        ratio = f", {means['peer'] / mean:.2f} times as fast as the peer" if options.peer else ""
        print(f"{name}: {mean:.1f} s{ratio * (name != 'peer')}")


def _run_fedproj(settings: str, data: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        lines = collect_timed_lines(
            [FEDPROJ, "run", "-c", str(QUICK), *settings.split(), f"out={out}"], cwd=data
        )
    print(f"  {settings}:", *(line for _, line in lines if line.startswith("Final")), flush=True)


def _run_peer(command: str) -> None:
    output = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
    print("  peer:", output.strip().rpartition("\n")[2], flush=True)
