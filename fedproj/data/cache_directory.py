"""The user's cache of scans and extracted archives. Deleting it loses nothing but time."""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from fedproj.data.inspection import compute_digest

MAX_IDLE_DAYS = 30


@contextlib.contextmanager
def lock_cache_entry(identity: str) -> Iterator[Path]:
    """Yield the directory for `identity`, which only this user can read, while no other process has it."""
    root = _create_cache_root(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    directory = root / compute_digest(identity)
    directory.mkdir(parents=True, exist_ok=True)
    os.utime(directory)
    with filelock.FileLock(directory / "lock"):
        yield directory


@functools.cache
def _create_cache_root(cache_home: str) -> Path:
    """Create the cache and remove its idle entries. Under a read-only home, it lasts for this process."""
    root = Path(cache_home).expanduser() / "fedproj"
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry in root.iterdir():
            if time.time() - entry.stat().st_mtime > MAX_IDLE_DAYS * 86_400:
                shutil.rmtree(entry, ignore_errors=True)
    return root if os.access(root, os.W_OK) else Path(_create_temporary_root().name)


@functools.cache
def _create_temporary_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fedproj")
