"""A run's output directory on the server: its selection, its lock and its checkpoint."""

import contextlib
import itertools
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from pydantic import ValidationError

from fedproj.errors import FedprojError, get_first_line
from fedproj.events import logger
from fedproj.federation.server.run_state import RunState
from fedproj.results.files import CHECKPOINT_FILE, RESULTS_FILE, SITES_DIRECTORY, get_fold_directory
from fedproj.results.parent_run import read_finished_results
from fedproj.results.run_results import RunResults
from fedproj.settings import Settings, Trait
from fedproj.settings.resolution import drop_auto_values
from fedproj.storage import read_json, write_json
from fedproj.tensors import StateDict, load_tensors, save_tensors

_LOCK_FILE = ".fedproj-lock"


class OutputDirectory:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is anything to resume or continue."""
        return (self.path / CHECKPOINT_FILE).exists()

    @property
    def is_finished(self) -> bool:
        """Whether the run has completed."""
        return read_finished_results(self.path) is not None

    def remove_orphaned_state(self) -> None:
        """Remove what simulated sites wrote for a run that never reached a checkpoint."""
        if not self.has_checkpoint:
            shutil.rmtree(self.path / SITES_DIRECTORY, ignore_errors=True)

    def load_checkpoint(self) -> tuple[RunState, StateDict]:
        """Read the checkpoint."""
        tensors, metadata = load_tensors(self.path / CHECKPOINT_FILE)
        return RunState.model_validate(metadata), tensors

    def save_checkpoint(self, state: RunState, tensors: StateDict) -> None:
        """Replace the checkpoint."""
        save_tensors(self.path / CHECKPOINT_FILE, tensors, state.model_dump(mode="json"))

    def write_results(self, results: RunResults) -> None:
        """Replace `results.json`."""
        write_json(self.path / RESULTS_FILE, results.model_dump(mode="json"))

    def read_results(self) -> RunResults:
        """Read `results.json`."""
        return RunResults.model_validate(read_json(self.path / RESULTS_FILE))

    def record_failure(self, error: Exception, settings: dict[str, Any]) -> None:
        """Mark the results as failed, with the figures of the last checkpoint if there is one."""
        with contextlib.suppress(FedprojError):  # the disk may be what failed
            results = (
                self.load_checkpoint()[0].results if self.has_checkpoint else RunResults(settings=settings)
            )
            results.status, results.error = "failed", get_first_line(error)
            self.write_results(results)


@contextlib.contextmanager
def claim_directory(settings: Settings, used_keys: Collection[str]) -> Iterator[OutputDirectory]:
    """Hold the run's directory, and record a failure in its `results.json`."""
    free_keys = {*Settings.list_keys(Trait.INCIDENTAL), "clients"}  # these may change when a run is resumed
    table = {
        key: value for key, value in settings.to_table().items() if key in used_keys and key not in free_keys
    }
    with _lock_first_free(
        settings.out, settings.strategy, lambda directory: _find_conflict(directory, table)
    ) as directory:
        directory.remove_orphaned_state()
        try:
            yield directory
        except Exception as error:
            directory.record_failure(error, settings.to_table())
            if directory.has_checkpoint:
                logger.info(f"The last checkpoint is intact. The same command resumes {directory.path}")
            raise


@contextlib.contextmanager
def record_invalid_settings(run_config: Mapping[str, Any]) -> Iterator[None]:
    """Record a failure to read `run_config`, unless its directory holds another run."""
    try:
        yield
    except Exception as error:
        given = drop_auto_values(run_config)
        out, strategy = str(given.get("out", "")), str(given.get("strategy", Settings().strategy))
        out, strategy = out and str(Path(out).expanduser().resolve()), re.sub(r"[^\w-]", "-", strategy)[:100]
        table = {
            key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in run_config.items()
        }
        with contextlib.suppress(FedprojError), _lock_first_free(out, strategy, _find_conflict) as directory:
            directory.record_failure(error, table)
        raise


@contextlib.contextmanager
def _lock_first_free(
    out: str, strategy: str, find_conflict: Callable[[OutputDirectory], str | None]
) -> Iterator[OutputDirectory]:
    for path in _list_candidates(out, strategy):
        directory, lock = OutputDirectory(path), filelock.FileLock(path / _LOCK_FILE, blocking=False)
        try:
            if not (conflict := find_conflict(directory)):
                lock.acquire()
                break
        except filelock.Timeout:
            conflict = "is in use by another run"
        except OSError as error:
            raise FedprojError(f"cannot write to {path}: {error.strerror}") from error
    else:
        raise FedprojError(f"{path} {conflict}: choose another out")
    try:
        yield directory
    finally:
        lock.release()
        if (
            path / RESULTS_FILE
        ).exists() or directory.has_checkpoint:  # else it marks the directory as a run's
            (path / _LOCK_FILE).unlink(missing_ok=True)


def _list_candidates(out: str, strategy: str) -> Iterator[Path]:
    if out:
        yield Path(out)
        return
    first = Path("runs", strategy).resolve()
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


def _find_conflict(directory: OutputDirectory, table: dict[str, Any] | None = None) -> str | None:
    """Say why a run with the settings `table` cannot use `directory`. Resuming needs a `table`."""
    try:
        results = directory.read_results()
    except (FedprojError, ValidationError):
        results = None
    if results and results.status == "completed":
        return "holds a finished run"
    if directory.has_checkpoint:
        stored = directory.load_checkpoint()[0].requested_settings
    elif results and get_fold_directory(directory.path, 0).exists():
        stored = results.settings
    else:
        # A lock file alone marks what a run left when it was killed before its first checkpoint.
        is_ours = (results and not results.tasks) or (directory.path / _LOCK_FILE).exists()
        is_free = is_ours or not directory.path.exists() or not any(directory.path.iterdir())
        return None if is_free else "holds files that are not a run"
    if table is None:
        return "holds an unfinished run"
    for key, value in table.items():
        if ({"folds": 0} | stored).get(key, value) != value:
            return f"holds a different run, with {key}={stored.get(key, 0)!r} instead of {value!r}"
    return None
