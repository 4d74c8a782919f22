"""Time `fedproj run` with any arguments, and print the peak memory of its server and clients.

python benchmarks/resources.py -c benchmarks/quick.toml
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

_ROLES = {"server": "flwr-simulation", "largest client": "ray::ClientAppActor"}


def main() -> int:
    """Sample resident memory twice a second until the run ends."""
    peaks, start_time = dict.fromkeys(_ROLES, 0), time.monotonic()
    run = subprocess.Popen([Path(sys.executable).with_name("fedproj"), "run", *sys.argv[1:]])
    while run.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(run.pid).children(recursive=True):
                command = " ".join(process.cmdline()[:2])
                for role in (role for role, mark in _ROLES.items() if mark in command):
                    peaks[role] = max(peaks[role], process.memory_info().rss)
        time.sleep(0.5)
    memory = ", ".join(f"{role} {peak / 1e9:.2f} GB" for role, peak in peaks.items())
    print(f"{time.monotonic() - start_time:.0f} s in all; {memory}")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
