"""Atomic file writes, which survive a killed process and a full disk."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from fedproj.errors import FedprojError

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace a file in one step, once its new content is on the disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise FedprojError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, value: Any, indent: int | None = 2, mode: int = 0o666) -> None:
    """Write JSON."""
    write_atomically(path, (json.dumps(value, indent=indent, allow_nan=False) + "\n").encode(), mode)


def read_json(path: Path) -> Any:
    """Read a file that `write_json` wrote."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FedprojError(f"cannot read {path}: {error}") from error
