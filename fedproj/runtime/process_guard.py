"""A process that runs a command, and ends it and all its descendants when its own input closes.

The input is a pipe from the launcher, so it closes however the launcher ends, by `kill -9` too.
"""

import contextlib
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import psutil


@contextlib.contextmanager
def run_guarded(
    command: Sequence[str], environment: Mapping[str, str], output: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command for as long as the block lasts. Ctrl-C does not reach it."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, *command],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # Popen's own exit gives up waiting after Ctrl-C.
        process.communicate()


def _supervise_command(command: Sequence[str]) -> None:
    this_process, child = psutil.Process(), subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # Flower and Ray detach their children, which become orphans if a parent dies. So keep a list.
    descendants: set[psutil.Process] = set()
    while child.poll() is None and not select.select([sys.stdin], [], [], 1)[0]:
        descendants = {each for each in descendants if each.is_running()} | {
            *this_process.children(recursive=True)
        }
    # Stop them all first, so that none can start another in between.
    stopped: set[psutil.Process] = set()
    while running := (descendants | {*this_process.children(recursive=True)}) - stopped:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        stopped |= running
    for process in stopped:
        with contextlib.suppress(psutil.Error):
            process.kill()
    while any(map(is_alive, stopped)):
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    """Say whether a process is running and not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    _supervise_command(sys.argv[1:])
